"""The web server around the pages: access control, and the queue of runs that visitors have started."""
