"""Samples from files or from a user's Dataset, and the batches that are made of them."""
