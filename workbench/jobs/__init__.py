"""Training in a worker process, and following it from the process that asked."""
