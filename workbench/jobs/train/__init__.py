"""Runs a script for `lanework train`: Python itself runs it, and Lanework joins in once it has imported torch."""
