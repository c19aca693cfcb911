"""Run in, figure out. The pages, the lessons and the report all draw from these."""
