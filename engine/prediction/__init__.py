"""Predicts a step on a GPU from its shapes alone. Importing this package does not load torch."""
