"""SGD and Adam with the casts of their gradients, and the casts of the weights, a bucket of tensors a kernel.

The weights are cast at the start of each step, and no bf16 copy is kept from the last update. Such a copy would save
reading them once, but would go stale unseen whenever anything else changed a weight, such as loading a checkpoint.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..device.torch_private import parameter_names
from ..tape.tape import Operation, View
from ..tape.work import FUSED_OPTIMIZERS
from .channels import MOST_VALUES, steady
from .flow import Flow, Position
from .rule import KernelRule, call, kernel
from .tiling import Tiling, tiling_for

_aten = torch.ops.aten
_SLOTS = 16  # Tensors in a launch.
_NARROW = (torch.bfloat16, torch.float16)
_UNCOVERED = ("maximize", "amsgrad", "is_first_step", "grad_scale", "found_inf")


@kernel("weights", "cast", "velocities")
def sgd_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    cast: list[Tensor | None],
    velocities: list[Tensor],
    rate: float | Tensor,
    settings: Mapping[str, Any],
) -> None:
    """A gradient that is not yet fp32 is also written to its place in `cast`, if it has one."""
    from . import updates_triton

    grid, arguments = _update_arguments(weights, gradients, cast, rate)
    decay = float(settings["weight_decay"])
    updates_triton.multi_tensor_sgd[grid](
        **arguments,
        velocities=_filled(velocities or weights),
        decay=decay,
        momentum=float(settings["momentum"]),
        dampening=float(settings["dampening"]),
        DECAYS=decay != 0,
        MOMENTUM=bool(velocities),
        NESTEROV=settings["nesterov"],
        LIVE=settings.get("live", False),
    )


@kernel("weights", "cast", "averages", "squares")
def adam_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    cast: list[Tensor | None],
    averages: list[Tensor],
    squares: list[Tensor],
    powers: Tensor,
    rate: float | Tensor,
    settings: Mapping[str, Any],
) -> None:
    from . import updates_triton

    grid, arguments = _update_arguments(weights, gradients, cast, rate)
    decay = float(settings["weight_decay"])
    updates_triton.multi_tensor_adam[grid](
        **arguments,
        averages=_filled(averages),
        squares=_filled(squares),
        powers1=powers[0],
        powers2=powers[1],
        decay=decay,
        beta1=float(settings["beta1"]),
        beta2=float(settings["beta2"]),
        epsilon=float(settings["eps"]),
        DECAYS=decay != 0,
        COUPLED=settings.get("coupled", False),
        FOREACH=settings.get("foreach", False),
        LIVE=settings.get("live", False),
    )


@kernel("powers")
def adam_powers(steps: list[Tensor], settings: Mapping[str, Any], powers: Tensor) -> None:
    """Each beta to the power of each step count. Triton's `pow` rounds otherwise, which 1 - power magnifies."""
    counts = torch.stack(steps)
    for name, row in zip(("beta1", "beta2"), powers, strict=True):
        torch.pow(counts.new_full((), settings[name]), counts, out=row)


@kernel("results")
def cast_all(sources: list[Tensor], results: list[Tensor]) -> None:
    from . import updates_triton

    grid, places = _places(sources, tiling_for("cast"))
    updates_triton.copy_bucket[grid](_filled(sources), _filled(results), **places)


def _update_arguments(
    weights: list[Tensor], gradients: list[Tensor], cast: list[Tensor | None], rate: float | Tensor
) -> tuple[tuple[int], dict[str, Any]]:
    grid, arguments = _places(weights, tiling_for("update"))
    unread = next((one for one in gradients if one.dtype in _NARROW), weights[0].new_empty(8, dtype=torch.bfloat16))
    tensors = list(zip(weights, gradients, cast, strict=True))
    stored = [weight if wide is None else wide for weight, _, wide in tensors]  # The weight only fills the place.
    arguments |= {
        "weights": _filled(weights),
        "exact": _filled([wide if one.dtype in _NARROW else one for one, wide in zip(gradients, stored, strict=True)]),
        "rounded": _filled([one if one.dtype in _NARROW else unread for one in gradients]),
        "casts": _filled([steady((one.dtype in _NARROW) + (wide is not None)) for _, one, wide in tensors]),
    }
    rates = {"rate_at": rate, "rate": 0.0} if isinstance(rate, Tensor) else {"rate_at": None, "rate": float(rate)}
    return grid, arguments | rates | {"enable_fp_fusion": False}


def _places(tensors: Sequence[Tensor], tiling: Tiling) -> tuple[tuple[int], dict[str, Any]]:
    """Slots that are left over start past the last block, so no program takes them."""
    starts = list(accumulate((math.ceil(tensor.numel() / tiling.values) for tensor in tensors), initial=0))
    counts = _filled([steady(tensor.numel()) for tensor in tensors])
    places = {"first_blocks": _filled(list(map(steady, starts)))[:_SLOTS], "counts": counts}
    return (starts[-1],), places | {"BLOCK": tiling.values, "num_warps": tiling.warps}


def _filled(some: Sequence[Any]) -> tuple[Any, ...]:
    return *some, *[some[-1]] * (_SLOTS - len(some))


def _buckets(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The first are small, since something waits for them with nothing to do meanwhile."""
    start, size = 0, 3
    while start < len(items):
        yield items[start : start + size]
        start, size = start + size, min(3 * size, _SLOTS)


def is_plain_cast(operation: Operation, narrowing: bool) -> bool:
    """Between fp32 and a 16-bit type, value by value in the order of memory."""
    if operation.operator != _aten._to_copy.default or not (result := operation.results[0]):
        return False
    source: View = operation.args[0]
    wide, narrow = (source, result) if narrowing else (result, source)
    alike = source.is_dense and source.laid_out_like(result) and source.sizes and 0 < source.count <= MOST_VALUES
    return bool(alike) and not source.negative and wide.dtype == torch.float32 and narrow.dtype in _NARROW


def _cast_weights(flow: Flow, at: Position) -> None:
    """From one cast of a weight, take all those that follow it until a weight changes."""

    def casts_weight(position: Position) -> bool:
        return is_plain_cast(flow[position], narrowing=True) and flow.is_persistent(flow[position].args[0])

    if not casts_weight(at):
        return
    narrow = flow[at].argument("dtype")
    later = [
        one for one in flow.positions() if one >= at and casts_weight(one) and flow[one].argument("dtype") == narrow
    ]
    for bucket in _buckets([one for one in later if flow.can_move([one], at)]):
        sources, results = [flow[one].args[0] for one in bucket], [flow[one].results[0] for one in bucket]
        flow.merge(bucket, bucket[0], call(cast_all, flow[bucket[0]].origin, results, sources=sources, results=results))


def _update(flow: Flow, at: Position) -> None:
    """Bucket the tensors by when their gradients are ready. Those that the kernel does not cover stay PyTorch's."""
    whole = flow[at]
    if any(map(whole.argument, _UNCOVERED)) or not (lists := _tensor_lists(whole)):
        return
    if whole.kind == "_fused_adam_" and whole.argument("weight_decay"):  # The kernel's decay is AdamW's.
        return
    rate = whole.argument("lr")
    if isinstance(rate, View) and (rate.dtype != torch.float32 or not flow.is_on_device(rate)):
        return
    settings = {name: value for name, value in whole.kwargs.items() if isinstance(value, bool | int | float)}
    covered = [index for index in range(len(whole.args[0])) if covers(flow, lists, index)]
    if not covered or not _gives_pytorchs_bits(whole.kind, tuple(sorted(settings.items())), flow.device):
        return
    gradients = lists["gradients"]
    covered.sort(key=lambda index: flow.last_writer(gradients[index], at) or (), reverse=True)
    operations: list[Operation] = []
    routine, steps, done = adam_update if "steps" in lists else sgd_update, lists.pop("steps", None), 0
    powers = steps and flow.new_view((2, len(covered)), (len(covered), 1), torch.float32)
    for own in in_buckets(flow, at, lists, covered):
        if powers:
            own["powers"], done = powers.narrow(1, done, len(own["weights"])), done + len(own["weights"])
        operations.insert(0, call(routine, whole.origin, own["cast"], **own, rate=rate, settings=settings))
    if steps and powers:
        counts = [steps[index] for index in covered]
        operations.insert(0, call(adam_powers, whole.origin, [powers], steps=counts, settings=settings, powers=powers))
    if others := sorted(set(range(len(gradients))).difference(covered)):
        operations.append(
            replace(whole, args=tuple([views[n] for n in others] if views else [] for views in whole.args))
        )
    flow.put(at, *operations)


def in_buckets(
    flow: Flow, at: Position, lists: Mapping[str, list[View]], order: Sequence[int], *, take_casts: bool = True
) -> list[dict[str, Any]]:
    """Each launch's tensors, for the update at `at`. The casts that the launches take in leave the flow."""
    gradients = lists["gradients"]
    casts = {index: cast for index in order if take_casts and (cast := _cast_of(flow, gradients[index], at))}
    narrow = next((flow[cast].args[0].dtype for cast in casts.values()), None)
    casts = {index: cast for index, cast in casts.items() if flow[cast].args[0].dtype == narrow}
    buckets = []
    for bucket in _buckets(order):
        own: dict[str, Any] = {name: [views[index] for index in bucket] for name, views in lists.items()}
        own["cast"] = [flow[casts[index]].results[0] if index in casts else None for index in bucket]
        own["gradients"] = [flow[casts[index]].args[0] if index in casts else gradients[index] for index in bucket]
        buckets.append(own)
    for cast in casts.values():
        flow.put(cast)
    return buckets


def _tensor_lists(update: Operation) -> dict[str, list[Any]] | None:
    """By the names of the kernel's parameters. SGD without momentum is left alone."""
    if update.kind == "_fused_sgd_":
        lists = dict(zip(("weights", "gradients", "velocities"), update.args, strict=True))
    else:
        weights, gradients, averages, squares, _, steps = update.args
        lists = {"weights": weights, "gradients": gradients, "averages": averages, "squares": squares, "steps": steps}
    return lists if all(lists.values()) else None


def covers(flow: Flow, lists: Mapping[str, list[View]], index: int) -> bool:
    weight = lists["weights"][index]
    alike = all(views[index].laid_out_like(weight) for name, views in lists.items() if name != "steps")
    plain = all(views[index].dtype == torch.float32 and flow.is_on_device(views[index]) for views in lists.values())
    one_step = not lists.get("steps") or not lists["steps"][index].sizes
    return alike and plain and one_step and weight.is_dense and 0 < weight.count <= MOST_VALUES


def _cast_of(flow: Flow, gradient: View, update: Position) -> Position | None:
    """The cast that made this gradient, if it can wait for the update. Clipping or an all-reduce needs it sooner."""
    at = flow.last_writer(gradient, update)
    if not (at and is_plain_cast(flow[at], narrowing=False) and flow.fills_buffer(gradient)):
        return None
    once = sum(view.buffer == gradient.buffer for view in flow[update].args[1]) == 1
    return at if once and flow.can_move([at], update) else None


@cache
def _gives_pytorchs_bits(kind: str, named: tuple[tuple[str, Any], ...], device: torch.device) -> bool:
    """An update is so small beside its weight that one rounding of the weight would show in it. So try both.

    PyTorch's arithmetic has changed between versions. Where this one's is other than the kernel's, PyTorch's stays.
    """
    settings, generator = {"lr": 0.01} | dict(named), torch.Generator(device).manual_seed(0)
    operator = getattr(_aten, kind).default
    options = {name: value for name, value in settings.items() if name in parameter_names(operator)}
    weights, gradients, first, second = torch.randn(4, 3, 10_000, generator=generator, device=device)
    theirs = torch.stack([weights, first, second.square()])
    ours, steps = theirs.clone(), [torch.full((), count, device=device) for count in (1.0, 7.0, 900.0)]
    (weights, first, second), own = map(list, theirs), [list(tensors) for tensors in ours]
    shared = own[0], list(gradients), [None] * len(steps)
    if kind == "_fused_sgd_":
        operator(weights, list(gradients), first, **options)
        sgd_update(*shared, own[1], settings["lr"], settings)
    else:
        operator(weights, list(gradients), first, second, [], steps, **options)
        adam_powers(steps, settings, powers := ours.new_empty(2, len(steps)))
        adam_update(*shared, own[1], own[2], powers, settings["lr"], settings)
    return torch.equal(ours, theirs)


RULES = (KernelRule(FUSED_OPTIMIZERS, _update), KernelRule({"_to_copy"}, _cast_weights))
