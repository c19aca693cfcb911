"""Random numbers that a step draws on the host, which are drawn for real before each replay."""
