"""The zoo's networks. A builder takes a batch size and `tiny`, and returns a Task with random weights and data.

A tiny network has the same kinds of layers, but as few and as narrow as its library allows. The builders import their
libraries when they are called, because each takes seconds to load.
"""
