"""`accelerate_module`, and the replays of modules that `lanework train` uses too."""
