"""What `profile` and `train` share: finding and timing the steps of a script that knows nothing about Lanework."""
