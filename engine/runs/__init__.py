"""A Run, its file, the data folder, and reading files that came from elsewhere. No torch."""
