"""Rewrites: functions from a Tape to a Tape that computes the same step, with a module for each."""
