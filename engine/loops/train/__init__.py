"""`lanework train`: runs an unmodified script to its end, with its modules and optimizers replayed."""
