"""Caffe's `.prototxt` networks. Only `modules` and `workload` import torch, so the page can draw a file."""
