"""Turns a Run into text, tables, charts and HTML. The terminal, the pages and the reports all share this code."""
