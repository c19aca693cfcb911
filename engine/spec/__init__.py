"""Describes what to run: settings, schedule names and sweeps. Does not import torch."""
