"""The web server around the pages: who may come in, and the runs that they have asked for."""
