"""Guards: the Python values that a captured step depends on, and how they are found and checked."""
