"""Measuring compiled programs side by side to make a Run, and the experiment that does so for a Workload."""
