"""Predicts what each operation of a tape costs on an H200, from its operator and the layout of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..analysis.simulator import SimulatedStep
from ..planning.plan import Plan
from ..runs.run import OperationNode
from ..tape.tape import Operation, Tape
from ..tape.work import CONVOLUTIONS, bytes_moved, flops
from .reference_gpu import peaks_for

_LAUNCH_US = 2.0
_FULL_GPU_US = 5.0  # An operation with this much work fills the GPU.


@dataclass(frozen=True, slots=True)
class OperationCost:
    """The prediction for one operation that runs alone."""

    time_us: float
    fill: float  # The share of the GPU that its kernels fill, averaged over its time.
    kernels: float  # The expected number of kernels, which need not be whole.
    workspace_bytes: int  # Memory that it allocates and frees again, such as cuDNN's workspace.
    familiar: bool  # False if it is unlike any operation that the model was fitted on.


def predict_costs(tape: Tape) -> list[OperationCost]:
    """Return each operation's cost. Only the operations are read, so the tape needs no memory and no device."""
    return [_roofline_cost(operation) for operation in tape.operations]


def simulated_step(
    nodes: Sequence[OperationNode],
    costs: Sequence[OperationCost],
    plan: Plan,
    *,
    staged: bool,
    input_bytes: Sequence[int],
) -> SimulatedStep:
    """Return the simulator's input for a predicted step. `input_bytes` are the sizes of the batch's tensors."""
    bytes_per_us = peaks_for("fp32").bytes_per_us
    return SimulatedStep(
        operations=tuple(nodes),
        fills=tuple(cost.fill for cost in costs),
        kernels_per_us=tuple(cost.kernels / cost.time_us for cost in costs),
        plan=plan,
        staged=staged,
        lead_us=sum(_LAUNCH_US + 2 * size / bytes_per_us for size in input_bytes),
    )


def _roofline_cost(operation: Operation) -> OperationCost:
    is_16_bit = any(view.dtype in (torch.bfloat16, torch.float16) for view in operation.views())
    peaks = peaks_for("bf16" if is_16_bit else "fp32")
    flops_per_us = peaks.convolution_flops_per_us if operation.kind in CONVOLUTIONS else peaks.product_flops_per_us
    work_us = 2 * max(flops(operation) / flops_per_us, bytes_moved(operation) / peaks.bytes_per_us)
    fill = min(work_us / _FULL_GPU_US, 1.0)
    return OperationCost(time_us=_LAUNCH_US + work_us, fill=fill, kernels=1.0, workspace_bytes=0, familiar=True)
