"""Put Lanework's kernels in wherever a kernel rule finds its pattern. Elsewhere PyTorch's stay."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..device.readiness import compute_capability
from ..kernels import registry
from ..kernels.flow import Flow
from ..kernels.narrow_gradients import with_narrow_gradients
from ..kernels.pooling import require_triton
from ..kernels.precompile import precompile
from ..kernels.rule import KernelRule, apply_rules
from ..tape.tape import Tape
from .fusion.allocations import allocate_late
from .rewrite import rewrite

_OLDEST_CARD = (8, 0)  # That Triton supports.


@rewrite(changes_rounding=True)
def use_own_pooling(tape: Tape) -> Tape:
    """Where PyTorch's own result is wrong, it stays: a right one would be another step than the user's."""
    return _applied(registry.POOLING, tape, correct_faults=False)


@rewrite(changes_rounding=True)
def use_own_kernels(tape: Tape) -> Tape:
    """A fault of PyTorch's is corrected in all its calls or in none, so that there is an eager to check against."""
    own = _applied(registry.LAYERS, tape, correct_faults=True)
    if registry.faults_in(own):
        own = _applied(registry.LAYERS, tape, correct_faults=False)
    return allocate_late.function(own)


@rewrite(changes_rounding=True)
def use_own_updates(tape: Tape) -> Tape:
    own = _applied(registry.UPDATES, tape, correct_faults=False)
    return with_narrow_gradients(own) if tape.drops_gradients else own


@rewrite(changes_rounding=False)
def use_own_memsets(tape: Tape) -> Tape:
    """They are launched inside cuDNN and cuBLAS, so only the captured graph can be edited."""
    return replace(tape, own_memsets=covers(tape.device))


def covers(device: torch.device) -> bool:
    return device.type == "cuda" and (compute_capability(device) or (0, 0)) >= _OLDEST_CARD


def _applied(rules: Iterable[KernelRule], tape: Tape, *, correct_faults: bool) -> Tape:
    if not covers(tape.device):
        return tape
    require_triton(tape.device)
    apply_rules(rules, flow := Flow(tape), correct_faults=correct_faults)
    precompile(own := flow.as_tape())
    return own
