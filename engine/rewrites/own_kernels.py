"""Rewrites that put in Lanework's kernels wherever a kernel rule finds its pattern. Elsewhere PyTorch's stay."""

from collections.abc import Iterable
from dataclasses import replace

from ..kernels import availability, registry
from ..kernels.chains.grouping import fuse_chains
from ..kernels.flow import Flow
from ..kernels.optimizers.gradient_copies import without_fp32_gradient_copies
from ..kernels.rule import KernelRule, apply_rules
from ..tape.tape import Tape
from .fusion.allocations import allocate_late
from .rewrite import rewrite


@rewrite(changes_rounding=True)
def use_own_pooling(tape: Tape) -> Tape:
    """Replace pooling. A call that a PyTorch bug affects stays, so that the step remains the user's own."""
    return _with_rules(registry.POOLING, tape, correct_bugs=False)


@rewrite(changes_rounding=True)
def use_own_kernels(tape: Tape) -> Tape:
    """Replace every supported layer, and generate kernels for the chains of small operations that are left.

    A PyTorch bug is corrected in all of its calls or in none, so that there is an eager step to check against.
    """
    tape = with_faster_library_calls(tape)
    rewritten = _with_rules(registry.LAYERS, tape, correct_bugs=True)
    if registry.pytorch_bugs_in(rewritten):
        rewritten = _with_rules(registry.LAYERS, tape, correct_bugs=False)
    if availability.supports_device(tape.device):
        rewritten = fuse_chains(_with_rules(registry.BEFORE_CHAINS, rewritten, correct_bugs=False))
        rewritten = _with_rules(registry.AFTER_CHAINS, rewritten, correct_bugs=False)
    return allocate_late.function(rewritten)


@rewrite(changes_rounding=True)
def use_own_updates(tape: Tape) -> Tape:
    """Replace PyTorch's fused optimizers, and the casts of the weights and gradients."""
    rewritten = _with_rules(registry.UPDATES, tape, correct_bugs=False)
    return without_fp32_gradient_copies(rewritten) if tape.drops_gradients else rewritten


@rewrite(changes_rounding=False)
def use_own_memsets(tape: Tape) -> Tape:
    """Mark the tape's memsets for replacement. cuDNN and cuBLAS launch them, so only the CUDA graph can be edited."""
    return replace(tape, own_memsets=availability.supports_device(tape.device))


def with_faster_library_calls(tape: Tape) -> Tape:
    """Return the tape with linear layers merged with their biases and siblings, products padded, and sorts narrowed."""
    return _with_rules(registry.LIBRARY_CALLS, tape, correct_bugs=False)


def _with_rules(rules: Iterable[KernelRule], tape: Tape, *, correct_bugs: bool) -> Tape:
    if not availability.supports_device(tape.device):
        return tape
    availability.require_triton(tape.device)
    flow = Flow(tape)
    apply_rules(rules, flow, correct_bugs=correct_bugs)
    return flow.as_tape()
