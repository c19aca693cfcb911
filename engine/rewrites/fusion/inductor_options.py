"""The options that Inductor compiles a graph with."""

from typing import Any

import torch
from torch import Tensor, fx

from ...device.torch_private import Operator, operator_name
from ...tape.tape import leaves
from ...tape.work import CONVOLUTIONS, MATRIX_PRODUCTS

_ALWAYS = {
    # A buffer that Inductor used twice would add a dependency between unrelated operations.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Only the Python wrapper launches its kernels where they can be recorded.
    "cpp_wrapper": False,
    "fx_wrapper": False,
    # A padded buffer must be copied to be viewed as a matrix. So pad only where vector loads need it.
    "padding_alignment_bytes": 16,
    "fallback_random": True,  # Dropout's masks stay the same as eager's.
}
# Inductor stores a value that has several readers once it takes more than 4 tensors to compute, however small they are.
# So it would keep each normalised image in fp32 for the backward pass, where torch.compile's partitioner recomputes it.
_RECOMPUTING = {"realize_reads_threshold": 10, "realize_acc_reads_threshold": 16, "realize_opcount_threshold": 70}
_IMAGE_NORMS = {"native_group_norm", "native_batch_norm", "cudnn_batch_norm"}
_MIN_NORMALISED_SHARE = 0.1  # A transformer with few of those would only recompute long chains of residual adds.


def options_for(graph: fx.Graph) -> dict[str, Any]:
    """Return the options for a graph in which Lanework's kernels have replaced what they can."""
    normalised = _result_elements(graph, _IMAGE_NORMS)
    multiplied = _result_elements(graph, CONVOLUTIONS | MATRIX_PRODUCTS)
    options: dict[str, Any] = dict(_ALWAYS)
    if normalised > _MIN_NORMALISED_SHARE * multiplied:
        options |= _RECOMPUTING
    if _has_channels_first_convolution(graph):
        # In torch 2.11 Inductor would make only its forward pass channels-last, and store its input in both formats.
        options["layout_optimization"] = False
    return options


def _has_channels_first_convolution(graph: fx.Graph) -> bool:
    convolutions = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    results = (node.meta["val"] for node in convolutions)
    return any(images.dim() == 4 and not images.is_contiguous(memory_format=torch.channels_last) for images in results)


def _result_elements(graph: fx.Graph, kinds: set[str]) -> int:
    """Count the elements of the first result of each node of these kinds."""
    nodes = (node for node in graph.nodes if isinstance(node.target, Operator) and operator_name(node.target) in kinds)
    firsts = (next(leaves(node.meta.get("val"), Tensor), None) for node in nodes)
    return sum(tensor.numel() for tensor in firsts if tensor is not None)
