"""What one step gave and what it changed, from a given start."""

from collections.abc import Callable

from ..capture.step import Snapshot, Step
from ..tape.tape import Key, Tensors
from .distances import minus

Runner = Callable[[], Tensors]  # Takes one step, and gives its outputs.


def outcome_of(step: Step, run: Runner, before: Snapshot) -> Tensors:
    step.restore(before)
    return {key: tensor.clone() for key, tensor in run().items()} | changes_since(step, before)


def changes_since(step: Step, before: Snapshot) -> Tensors:
    changes: Tensors = {}
    for (kind, name), tensor in step.state().items():
        start = before.tensors.get(Key(kind, name))
        start = start if tensor.is_floating_point() and kind != "optimizer state" else None
        changes[Key("update" if kind == "parameter" else kind, name)] = (
            tensor.clone() if start is None else minus(tensor, start)
        )
    for number, generator in enumerate(before.random):
        changes[Key("random state", f"generator {number}")] = generator.get_state().to(step.device)
    return changes
