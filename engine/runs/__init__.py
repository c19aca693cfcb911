"""The Run and its file, Lanework's data folder, and safe reading and writing of files. Does not import torch."""
