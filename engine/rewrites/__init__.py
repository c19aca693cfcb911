"""Tape-to-Tape changes, a file each."""
