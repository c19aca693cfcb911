"""`lanework profile`: one step of an unmodified training script, as a Step."""
