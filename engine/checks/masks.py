"""Finds the tensor from which each activation's backward pass takes its mask, so that a probe can reset that too."""

from typing import NamedTuple

import torch

from ..runtime.buffers import Buffers
from ..tape.effects import accesses
from ..tape.tape import Tape, View
from .perturbation import can_overwrite
from .probes import probed_inputs

# The activations whose derivative jumps at 0, by the tensor that their backward pass reads.
_SAVING_RESULT = {"relu", "relu_", "leaky_relu_", "elu_"}
_SAVING_INPUT = {"leaky_relu", "hardtanh", "hardtanh_", "elu", "_prelu_kernel"}


class MaskSource(NamedTuple):
    """The tensor from which an activation's backward pass takes its mask, and the result that a probe may see."""

    saved: View
    result: View

    def follow_result(self, buffers: Buffers) -> None:
        """Move the saved tensor across 0 wherever the result, which has been replaced, is on the other side."""
        saved, result = buffers.tensor(self.saved), buffers.tensor(self.result)
        saved.copy_(torch.where((saved > 0) == (result > 0), saved, result))


def last_unprobed_reads(tape: Tape) -> dict[int, int]:
    """Return, by buffer, the last position at which the backward pass reads it other than as a probed input."""
    positions: dict[int, int] = {}
    for position, operation in enumerate(tape.operations):
        if operation.origin.phase != "backward":
            continue
        if not probed_inputs(operation):
            positions |= {access.buffer: position for access in accesses(operation, tape) if not access.writes}
        elif operation.kind == "convolution_backward" and operation.argument("output_mask")[2]:  # It sums its gradient.
            positions[operation.args[0].buffer] = position
    return positions


def find_mask_sources(tape: Tape) -> dict[int, MaskSource]:
    """Return the mask sources by the buffer of each activation's result, and of each cast or copy of that."""
    clones: dict[View, View] = {}  # Autograd saves one before a ReLU6 that works in place.
    found: dict[int, MaskSource] = {}
    for operation in tape.operations:
        source, result = next(operation.views(), None), next(iter(operation.results), None)
        if source is None or result is None:
            continue
        saved = None
        if operation.kind in _SAVING_RESULT:
            saved = result
        elif operation.kind in _SAVING_INPUT:
            saved = source if operation.allocates else clones.get(source)
        elif operation.kind in ("clone", "_to_copy"):
            clones[source] = result
            if source.buffer in found and found[source.buffer].result == source:
                saved = found[source.buffer].saved
        if saved and saved.buffer not in tape.persistent and can_overwrite(saved):
            found[result.buffer] = MaskSource(saved, result)
    return found
