"""Turn an operation graph into a Plan, and check that the Plan has no race. Does not import torch."""
