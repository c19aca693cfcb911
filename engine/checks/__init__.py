"""Numerical checks: whether a replay computes what its reference does."""
