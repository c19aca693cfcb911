"""Captures a module's forward and backward passes from the real calls that a script makes."""
