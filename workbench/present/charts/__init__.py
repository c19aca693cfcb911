"""Builds figures from a Run. The pages, the lessons and the reports all use these."""
