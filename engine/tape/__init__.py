"""The Tape, what its operations read and write, and how to verify and print one."""
