"""Runs a tape one operation at a time, and shows each input of a product, attention or selection to a callback."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..kernels.rule import OwnKernel
from ..planning.placement import one_lane
from ..runtime.buffers import Buffers
from ..tape.effects import accesses, operation_graph
from ..tape.selections import selected_from
from ..tape.tape import Key, Operation, Tape, Tensors, View
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .perturbation import can_overwrite

_ATTENTION_INPUTS = ("query", "key", "value", "grad_out", "grad_out_")
_OWN_PRODUCT_INPUTS = ("gradient", "source", "left", "right", *_ATTENTION_INPUTS)

# It gets the probe's key, tensor, view and position on the tape. The tensor has no dimensions of size 1, so that a
# 1-D convolution's input matches that of the 2-D one that replaces it.
OnProbe = Callable[[Key, Tensor, View, int], None]
AfterOperation = Callable[[Operation, Buffers], None]


def run_with_probes(tape: Tape, on_probe: OnProbe | None, after_operation: AfterOperation | None = None) -> Tensors:
    """Run the tape and return its outputs. `on_probe` may overwrite its tensor, and exact copies of that follow it."""
    buffers = Buffers(tape)
    probed: dict[int, set[View]] = defaultdict(set)  # By buffer, the views probed since it was last written.
    writers: dict[int, Operation] = {}  # By buffer, of those that exist.
    for launch in one_lane(operation_graph(tape)).launches:
        operation = tape.operations[launch.operation]
        buffers.free(launch.frees)
        for buffer in launch.frees:
            writers.pop(buffer, None)
        for number, view in enumerate(probed_inputs(operation)):
            if on_probe and view.buffer not in tape.persistent and view not in probed[view.buffer]:
                probed[view.buffer].add(view)
                key = Key("result", f"input {number} of operation {launch.operation}, {operation.label}")
                tensor = buffers.tensor(view)
                twins = [twin for twin in map(buffers.tensor, _siblings(view, writers)) if torch.equal(twin, tensor)]
                on_probe(key, tensor.squeeze(), view, launch.operation)
                for twin in twins:  # Or a ReLU's backward could read a copy that was not reset, and flip a few masks.
                    twin.copy_(tensor)
        buffers.run(operation)
        for access in accesses(operation, tape):
            if access.writes and access.buffer not in tape.persistent:
                probed.pop(access.buffer, None)
                writers[access.buffer] = operation
        if after_operation:
            after_operation(operation, buffers)
    return buffers.take_outputs()


def _siblings(view: View, writers: Mapping[int, Operation]) -> list[View]:
    """Return the tensors that may hold the same values in another layout: those of the kernel that wrote this one."""
    writer = writers[view.buffer]
    return [
        other
        for other in dict.fromkeys(filter(None, (*writer.views(), *writer.results)))
        if other.buffer != view.buffer and other.buffer in writers
        if (other.sizes, other.dtype) == (view.sizes, view.dtype) and can_overwrite(other)
    ]


def probed_inputs(operation: Operation) -> list[View]:
    """Return the inputs that get a probe. A bias gets none, as Inductor may move it into or out of the product."""
    if operation.kind in MATRIX_PRODUCTS:
        inputs = operation.args[-2:]
    elif operation.kind in CONVOLUTIONS:
        is_backward = "output_mask" in operation.named_arguments()
        inputs = operation.args[: 3 if is_backward else 2]
    elif isinstance(operation.operator, OwnKernel) and operation.operator.flops:
        inputs = tuple(map(operation.argument, _OWN_PRODUCT_INPUTS))
    elif "scaled_dot_product" in operation.kind:
        inputs = tuple(map(operation.argument, _ATTENTION_INPUTS))
    elif operation.kind == "_grouped_mm":
        inputs = operation.args[:2]
    else:  # In a near tie, one rounding error would send a token to another expert, or a gradient to another pixel.
        inputs = tuple(selected_from(operation))
    return [view for view in inputs if isinstance(view, View) and can_overwrite(view)]
