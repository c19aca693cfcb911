"""`lanework bench --suite zoo`: `accelerate` against torch.compile, on networks of many families."""
