"""The operators that apply SGD or Adam to one bucket of tensors, and cast 16-bit gradients as they read them.

A bucket's weights and state all have one dtype. If that is a 16-bit one, the gradients have it too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import add_to_all
from ..launching import times_16
from ..layouts import DTYPES_16_BIT
from ..rule import kernel
from ..tiling import tiling_for
from .multi_tensor import BlockTable, fill_slots

# How a kernel reads a gradient. updates_triton.py relies on these numbers.
_FP32 = 0
_16_BIT = 1
_16_BIT_STORING_FP32 = 2


@dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    """An update's hyperparameters, apart from the learning rate."""

    weight_decay: float = 0.0
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    coupled_decay: bool = False  # Adam's weight decay, which is added to the gradient, and not AdamW's.
    foreach_arithmetic: bool = False  # Round as PyTorch's default optimizers do, and not as its fused ones.
    # `lr` is a whole row of hyperparameters (see updates_triton.py), which may change between replays. Of the numbers
    # above, only `dampening` then counts, and whether `weight_decay` is zero.
    dynamic: bool = False


@kernel("weights", "cast", "momentum_buffers")
def sgd_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    cast: list[Tensor | None],
    momentum_buffers: list[Tensor],
    lr: float | Tensor,
    settings: UpdateSettings,
) -> None:
    """Apply one step of SGD. Each tensor in `cast` receives an fp32 copy of its 16-bit gradient."""
    from . import updates_triton

    programs, arguments = _shared_arguments(weights, gradients, cast, lr, settings)
    updates_triton.multi_tensor_sgd[(programs,)](
        **arguments,
        Momentum_ptrs=fill_slots(momentum_buffers or weights),  # Without momentum, they are not used.
        momentum=float(settings.momentum),
        dampening=float(settings.dampening),
        HAS_MOMENTUM=bool(momentum_buffers),
        NESTEROV=settings.nesterov,
        FOREACH=settings.foreach_arithmetic,
    )


@kernel("weights", "cast", "exp_avgs", "exp_avg_sqs")
def adam_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    cast: list[Tensor | None],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    corrections: Tensor,
    lr: float | Tensor,
    settings: UpdateSettings,
) -> None:
    """Apply one step of Adam or AdamW. Each tensor in `cast` receives an fp32 copy of its 16-bit gradient.

    `corrections` has a column for each weight: beta1 ** step and beta2 ** step or, with `foreach_arithmetic`,
    lr / (1 - beta1 ** step) and √(1 - beta2 ** step).
    """
    from . import updates_triton

    programs, arguments = _shared_arguments(weights, gradients, cast, lr, settings)
    updates_triton.multi_tensor_adam[(programs,)](
        **arguments,
        ExpAvg_ptrs=fill_slots(exp_avgs),
        ExpAvgSq_ptrs=fill_slots(exp_avg_sqs),
        Correction1_ptr=corrections[0],
        Correction2_ptr=corrections[1],
        beta1=float(settings.beta1),
        beta2=float(settings.beta2),
        eps=float(settings.eps),
        COUPLED_DECAY=settings.coupled_decay,
        FOREACH=settings.foreach_arithmetic,
    )


@kernel("powers")
def adam_powers(steps: list[Tensor], settings: UpdateSettings, powers: Tensor) -> None:
    """Compute beta ** step for both betas. Triton's `pow` rounds differently, which 1 - beta ** step would magnify."""
    counts = torch.stack(steps)
    for beta, row in zip((settings.beta1, settings.beta2), powers, strict=True):
        torch.pow(counts.new_full((), beta), counts, out=row)


@kernel("steps", "powers")
def count_steps(steps: list[Tensor], hyperparameters: Tensor, powers: Tensor) -> None:
    """Add one to each step, and compute beta ** step for both betas in a row of hyperparameters."""
    add_to_all(steps, 1)
    betas = hyperparameters[2:4, None]
    torch.pow(betas, torch.stack(steps), out=powers)


def _shared_arguments(
    weights: list[Tensor],
    gradients: list[Tensor],
    cast: list[Tensor | None],
    lr: float | Tensor,
    settings: UpdateSettings,
) -> tuple[int, dict[str, Any]]:
    """Return the number of programs, and the keyword arguments that both Triton kernels take.

    Each slot has a pointer to an fp32 gradient and one to a 16-bit gradient. Those that it does not use point to any
    tensor of the right dtype. With 16-bit weights, the kernels ignore the fp32 pointers and the modes.
    """
    unused_16_bit = next((gradient for gradient in gradients if gradient.dtype in DTYPES_16_BIT), None)
    if unused_16_bit is None:
        unused_16_bit = weights[0].new_empty(8, dtype=torch.bfloat16)
    gradients_32, gradients_16, modes = [], [], []
    for weight, gradient, fp32_copy in zip(weights, gradients, cast, strict=True):
        if gradient.dtype in DTYPES_16_BIT:
            gradients_32.append(weight if fp32_copy is None else fp32_copy)
            gradients_16.append(gradient)
            modes.append(_16_BIT if fp32_copy is None else _16_BIT_STORING_FP32)
        else:
            gradients_32.append(gradient)
            gradients_16.append(unused_16_bit)
            modes.append(_FP32)
    tiling = tiling_for("update")
    table = BlockTable.of(weights, tiling.elements)
    return table.programs, {
        "W_ptrs": fill_slots(weights),
        "Grad32_ptrs": fill_slots(gradients_32),
        "Grad16_ptrs": fill_slots(gradients_16),
        "grad_modes": fill_slots([times_16(mode) for mode in modes]),
        "first_blocks": table.first_blocks,
        "numels": table.numels,
        "Hyper_ptr": lr if isinstance(lr, Tensor) else None,
        "lr": 0.0 if isinstance(lr, Tensor) else float(lr),
        "weight_decay": float(settings.weight_decay),
        "HAS_DECAY": settings.weight_decay != 0,
        "DYNAMIC": settings.dynamic,
        "BLOCK_SIZE": tiling.elements,
        "num_warps": tiling.warps,
        "enable_fp_fusion": False,  # The kernels spell out each fused multiply-add that PyTorch's have.
    }
