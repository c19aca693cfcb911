"""The entry points for a user's own training loop: `accelerate` and `profile`."""
