"""Tells whether an operator shows a tensor's values to Python, through its result or its result's shape."""

from typing import Any

import torch
from torch import Tensor

from ..tape.tape import Operation, View, leaves
from .error_checks import is_known_to_be_pure

COPY_OPERATORS = {"_to_copy", "copy_"}

_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}


def describe_read(operation: Operation, result: Any, outputs: list[Tensor], device: torch.device) -> str | None:
    """Return how the operation shows a tensor's values to Python, or None if it does not."""
    tags = operation.tags
    if torch.Tag.data_dependent_output in tags:
        return "reads a tensor's value in Python (if, bool(), float() or .item())"
    if isinstance(result, int | float | complex) and not is_known_to_be_pure(operation, returns_tensors=False):
        return f"gets a number from {operation.name}"
    if operation.kind in COPY_OPERATORS and outputs[0].device != device:
        return "copies a tensor to the CPU"
    if torch.Tag.dynamic_output_shape in tags and buffers_read_by_python(operation):
        return f"makes a tensor whose shape depends on values ({operation.name})"
    return None


def buffers_read_by_python(operation: Operation) -> tuple[int, ...]:
    """Return the buffers whose values decide the result, or the result's shape, of a data-dependent operation."""
    if operation.kind in _INDEXING_OPERATORS:  # Only a mask decides a shape; integer indices do not.
        indices = leaves(operation.argument("indices"), View)
        return tuple(view.buffer for view in indices if view.dtype in (torch.bool, torch.uint8))
    if operation.argument("output_size") is not None:  # The caller gave the shape, as repeat_interleave allows.
        return ()
    return tuple(view.buffer for view in operation.views())
