"""This folder is a package so that its tests can share a browser, which closes after the last of them."""
