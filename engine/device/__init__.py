"""The card, the ranks of a data-parallel run, and every private torch API."""
