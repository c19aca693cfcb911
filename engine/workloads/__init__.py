"""What gets trained: where networks and data come from, and the training step itself."""
