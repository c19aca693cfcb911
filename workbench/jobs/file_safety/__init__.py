"""Keeps a profiled script from damaging the files that existed before it started.

    worker     watcher.py   sees each change just before it happens, and
               journal.py   saves the original to disk
    parent     guard.py     waits until the worker is dead, and
               restore.py   puts the originals back

The script works on the real files, so it reads back what it wrote. The journal is on disk, so it outlives the worker.
"""
