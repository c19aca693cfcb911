"""Compiled steps, checked, timed and traced side by side, to a Run."""
