"""Figures derived from measurements. Does not import torch, so that pages and reports can use it."""
