"""A user's own training loop as Steps: accelerate."""
