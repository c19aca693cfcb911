"""The cache that replays a module's forward and backward passes."""
