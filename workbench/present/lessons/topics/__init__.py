"""The lessons. Each module has a function `slides`."""
