"""Runs experiments in a worker process, and follows their progress from the process that started it."""
