"""Read samples from files or from a user's Dataset, and deliver them as batches."""
