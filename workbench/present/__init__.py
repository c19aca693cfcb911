"""A Run as people see it: words, tables, charts and HTML, shared by the terminal, the pages and the reports."""
