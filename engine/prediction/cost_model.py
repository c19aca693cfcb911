"""Predicts what each operation of a tape costs on an H200, from its operator and the layout of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..analysis.simulator import GpuUse, SimulatedStep
from ..planning.plan import Plan
from ..runs.run import OperationNode
from ..tape.tape import Tape
from .features import cost_inputs
from .fitted_model import FittedCostModel, shipped_model
from .library_calls import copied_bytes, library_calls
from .reference_gpu import peaks_for
from .signatures import OperationSignature

# After a run's check and training, each kernel of a graph takes this much longer than in the benchmark's processes.
_KERNEL_GAP_US = 0.18
_COPY_LAUNCH_US = 2.0
_VALUE_GUARD_US = 50.0  # The GPU is idle while the host computes a guard and reads its result.
_FITTED_DTYPES = {"float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "uint64", "bool"}


@dataclass(frozen=True, slots=True)
class OperationCost:
    """The prediction for one operation that runs alone."""

    time_us: float
    fill: float  # The share of the GPU that its kernels fill, averaged over its time.
    active_sms: float  # Likewise, the share of the SMs that hold at least one block.
    kernels: float  # The expected number of kernels, which need not be whole.
    workspace_bytes: int  # Memory that it allocates and frees again, such as cuDNN's workspace.
    familiar: bool  # False if it is unlike any operation that the model was fitted on.
    is_erratic: bool  # True for a 16-bit convolution whose channel counts are not multiples of 8.

    def describe(self, node: OperationNode) -> OperationNode:
        """Return the operation's node, with the fields that a measured Run takes from its timeline."""
        use = {"fill": round(self.fill, 3), "active_sms": round(self.active_sms, 3), "kernels": round(self.kernels, 2)}
        return node.model_copy(update=use)


def predict_costs(tape: Tape) -> list[OperationCost]:
    """Return each operation's cost. Only the operations are read, so the tape needs no memory and no device."""
    positions: dict[OperationSignature, int] = {}
    indices = [positions.setdefault(OperationSignature.of(operation), len(positions)) for operation in tape.operations]
    costs = signature_costs(list(positions), shipped_model())
    return [costs[index] for index in indices]


def signature_costs(signatures: Sequence[OperationSignature], model: FittedCostModel) -> list[OperationCost]:
    """Return each signature's cost, as the sum over the library calls that it makes."""
    calls = [[cost_inputs(call) for call in library_calls(signature)] for signature in signatures]
    predicted = model.predict([inputs for own in calls for inputs in own])
    costs = []
    start = 0
    for signature, own in zip(signatures, calls, strict=True):
        rows = slice(start, start + len(own))
        start = rows.stop
        has_fitted_dtypes = all(layout.dtype in _FITTED_DTYPES or layout.numel == 1 for _, layout in signature.tensors)
        kernels = float(predicted.kernels[rows].sum())
        cost = OperationCost(
            time_us=float(predicted.time_us[rows].sum()) + kernels * _KERNEL_GAP_US,
            fill=float(np.average(predicted.fill[rows], weights=predicted.time_us[rows])),
            active_sms=float(np.average(predicted.active_sms[rows], weights=predicted.time_us[rows])),
            kernels=kernels,
            workspace_bytes=int(predicted.workspace_bytes[rows].max()) + copied_bytes(signature),
            familiar=has_fitted_dtypes and all(inputs.classes[1] in model.header.classes for inputs in own),
            is_erratic=any(inputs.is_erratic for inputs in own),
        )
        costs.append(cost)
    return costs


def simulated_step(
    nodes: Sequence[OperationNode], plan: Plan, *, staged: bool, input_bytes: Sequence[int], value_guards: int
) -> SimulatedStep:
    """Return the simulator's input for a predicted step. `input_bytes` are the sizes of the batch's tensors."""
    bytes_per_us = peaks_for("fp32").bytes_per_us
    copies_us = sum(_COPY_LAUNCH_US + 2 * size / bytes_per_us for size in input_bytes)
    return SimulatedStep(
        operations=tuple(nodes),
        uses=tuple(GpuUse.of(node, bytes_per_us) for node in nodes),
        plan=plan,
        staged=staged,
        lead_us=copies_us + value_guards * _VALUE_GUARD_US,
    )
