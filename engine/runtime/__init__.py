"""Executes a Plan: as a CUDA graph over several streams, or on CPU threads or processes."""
