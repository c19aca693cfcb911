"""Devices and their streams, the ranks of a data-parallel run, patches, and every private torch API."""
