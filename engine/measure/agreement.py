"""The numerical check: does a schedule's step do what eager PyTorch does from the same start?

Weights are never compared: beside them, a lost update is smaller than bf16's rounding. Each gradient
and each update is measured against its own norm instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..results import Check, Deviation
from ..runtime.executor import Executor
from ..runtime.plain import EagerExecutor
from ..settings import Precision
from ..workloads.samples import Batch
from ..workloads.trainer import Snapshot, Trainer

Key = tuple[Any, str]  # A Deviation's kind, and the tensor's name.
Outcome = dict[Key, Tensor]

TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2}
UPDATE_TOLERANCE = 1e-5
# A gradient that is zero but for rounding is measured against this share of a typical one.
_FLOOR = 1e-3
# Some kernels add in no fixed order. A tensor may differ by this many times what eager differs from
# itself, but by no more than this share of the whole gradient.
_NOISE_FACTOR, _NOISE_REPEATS, _NOISE_CEILING = 4.0, 6, 0.1
_SHOWN = 5


@dataclass(frozen=True)
class _Error:
    key: Key
    error: float
    allowed: float

    @property
    def excess(self) -> float:
        return self.error / self.allowed if math.isfinite(self.error) else math.inf


def check_against_eager(
    trainer: Trainer, executor: Executor, batches: Sequence[Batch], fragments: int, precision: Precision
) -> Check:
    """Compare one step a batch. The second starts where the first ended, so momentum is not zero."""
    eager = EagerExecutor(trainer, fragments)
    errors: list[_Error] = []
    for batch in batches:
        trainer.load(batch)
        before = trainer.snapshot()
        actual = _outcome(trainer, executor, before)
        expected = _outcome(trainer, eager, before)
        again = partial(_outcome, trainer, eager, before)
        passes = _compare_passes(_passes(actual), _passes(expected), again, TOLERANCE[precision])
        if any(error.error != 0 for error in passes):
            expected = _update_from(trainer, before, actual)
        errors += passes + _compare_updates(_updates(actual), _updates(expected))
    eager.close()

    errors.sort(key=lambda error: error.excess, reverse=True)
    passed, identical = errors[0].excess <= 1, errors[0].error == 0
    tensors = len({error.key for error in errors})
    worst = tuple(
        Deviation(kind=e.key[0], name=e.key[1], error=e.error if math.isfinite(e.error) else None, allowed=e.allowed)
        for e in errors[:_SHOWN]
        if e.error != 0
    )
    reference = "eager PyTorch" + (f" accumulating {fragments} fragments" if fragments > 1 else "")
    if identical:
        message = f"All {tensors:,} tensors are bit-identical to {reference}."
    elif passed:
        message = f"All {tensors:,} tensors agree with {reference} within rounding."
    else:
        message = _failure(worst[0], reference)
    return Check(
        passed=passed,
        message=message,
        reference=reference,
        bit_identical=identical,
        tensors=tensors,
        worst=worst,
    )


def fragment_error(trainer: Trainer, batch: Batch, fragments: int) -> float:
    """How far cutting the batch moves the whole gradient in eager PyTorch, relative to its norm."""
    trainer.load(batch)
    before = trainer.snapshot()
    whole, cut = (_gradients(_outcome(trainer, EagerExecutor(trainer, n), before)) for n in (1, fragments))
    trainer.optimizer.zero_grad()
    return math.hypot(*_distances(cut, whole).values()) / (math.hypot(*_norms(whole).values()) or 1.0)


def _failure(worst: Deviation, reference: str) -> str:
    subject = "The loss" if worst.kind == "loss" else f"The {worst.kind} of {worst.name}"
    if worst.error is None:
        return f"{subject} is missing, or is not a finite number, here or in {reference}."
    return f"{subject} differs from {reference} by {worst.error:.2g} of its norm; {worst.allowed:.2g} is allowed."


def _outcome(trainer: Trainer, executor: Executor, before: Snapshot) -> Outcome:
    trainer.restore(before)
    executor.step()
    loss, *gradients = executor.outputs()
    named = {("loss", "loss"): loss} | {("gradient", n): g for n, g in zip(trainer.parameters, gradients, strict=True)}
    outcome = {key: tensor.clone() for key, tensor in named.items() if tensor is not None}
    return outcome | _changes(trainer, before)


def _changes(trainer: Trainer, before: Snapshot) -> Outcome:
    changes: Outcome = {}
    for (kind, name), tensor in trainer.state().items():
        start = before.tensors.get((kind, name))
        subtract = start is not None and tensor.is_floating_point() and kind != "optimizer state"
        changes["update" if kind == "parameter" else kind, name] = _minus(tensor, start) if subtract else tensor.clone()
    return changes


def _minus(tensor: Tensor, start: Any) -> Tensor:
    """The change, which is zero where a value such as a mask's -inf stayed as it was."""
    return torch.where(tensor == start, 0, tensor - start)


def _gradients(outcome: Outcome) -> Outcome:
    return {key: tensor for key, tensor in outcome.items() if key[0] == "gradient"}


def _passes(outcome: Outcome) -> Outcome:
    return {key: tensor for key, tensor in outcome.items() if key[0] in ("loss", "gradient", "buffer")}


def _updates(outcome: Outcome) -> Outcome:
    return {key: tensor for key, tensor in outcome.items() if key[0] in ("update", "optimizer state")}


def _compare_passes(
    actual: Outcome, expected: Outcome, eager_again: Callable[[], Outcome], tolerance: float
) -> list[_Error]:
    """The loss, gradients and buffers. Eager's own noise is measured only if it is needed."""
    scales, distances = _scales(expected), _distances(actual, expected)
    ceiling = _NOISE_CEILING * math.hypot(*_norms(_gradients(expected)).values())
    noise = dict.fromkeys(distances, 0.0)

    def errors() -> list[_Error]:
        return [
            _Error(key, distance / scale, tolerance + min(_NOISE_FACTOR * noise[key], ceiling) / scale)
            for key, distance in distances.items()
            for scale in [scales.get(key, 1.0)]
        ]

    for _ in range(_NOISE_REPEATS):
        if all(error.excess <= 1 or math.isinf(error.excess) for error in errors()):
            break
        for key, distance in _distances(_passes(eager_again()), expected).items():
            noise[key] = max(noise.get(key, 0.0), distance if math.isfinite(distance) else 0.0)
    return errors()


def _update_from(trainer: Trainer, before: Snapshot, actual: Outcome) -> Outcome:
    """What eager's optimizer makes of the schedule's own gradients.

    Once gradients differ by rounding, eager's updates are no yardstick: Adam turns the noise in a
    zero gradient into a full step of either sign.
    """
    trainer.restore(before)
    for name, parameter in trainer.parameters.items():
        parameter.grad = actual.get(("gradient", name))
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    return _changes(trainer, before)


def _compare_updates(actual: Outcome, expected: Outcome) -> list[_Error]:
    norms, distances = _norms(expected), _distances(actual, expected)
    return [_Error(key, distance / (norms.get(key) or 1e-30), UPDATE_TOLERANCE) for key, distance in distances.items()]


def _norms(tensors: Outcome) -> dict[Key, float]:
    norms = [torch.linalg.vector_norm(t if t.is_complex() else t.double()) for t in tensors.values()]
    return dict(zip(tensors, torch.stack(norms).tolist() if norms else [], strict=True))


def _distances(actual: Outcome, expected: Outcome) -> dict[Key, float]:
    """A tensor that only one side has is infinitely far."""
    differences = {
        key: tensor - expected[key] if tensor.dtype != torch.bool else tensor != expected[key]
        for key, tensor in actual.items()
        if key in expected
    }
    return dict.fromkeys(actual.keys() ^ expected.keys(), math.inf) | _norms(differences)


def _scales(expected: Outcome) -> dict[Key, float]:
    """Each tensor's norm, but no less than a floor set by the other tensors of its kind."""
    norms = _norms(expected)
    typical = {}
    for kind in {key[0] for key in expected}:
        keys = [key for key, tensor in expected.items() if key[0] == kind and tensor.is_floating_point()]
        values = sum(expected[key].numel() for key in keys)
        typical[kind] = math.hypot(*(norms[key] for key in keys)) / math.sqrt(values or 1)
    floors = {key: _FLOOR * typical[key[0]] * math.sqrt(tensor.numel()) for key, tensor in expected.items()}
    return {
        key: max(norm, floors[key], 1e-30) if math.isfinite(norm + floors[key]) else 1.0 for key, norm in norms.items()
    }
