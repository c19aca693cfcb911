"""Reads a Caffe `.prototxt` file, and builds its network in PyTorch.

    text ─▶ text_format ─▶ block ─▶ selection ─▶ rules ─▶ net ─▶ modules, workload
            parse          typed    the training   one      the    PyTorch
                           access   layers         layer    graph

Caffe calls a tensor a blob. A layer's inputs are its bottoms, and its outputs are its tops.
Only `modules`, `losses` and `workload` import torch, so a page can draw a file without it.
"""
