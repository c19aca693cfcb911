"""Record one real training step as a list of operations on buffers, and rewrite that list."""
