"""The outcome of one step: what it returned, and how it changed the state."""

from collections.abc import Callable

from ..runtime.snapshot import Snapshot
from ..runtime.step import StepState
from ..tape.tape import Key, Tensors
from .distances import difference

StepRunner = Callable[[], Tensors]  # Takes one step, and returns its outputs.


def outcome_of(step: StepState, run: StepRunner, start: Snapshot) -> Tensors:
    """Restore `start`, take a step with `run`, and return copies of its outputs together with its changes."""
    start.restore()
    outputs = {key: tensor.clone() for key, tensor in run().items()}
    return outputs | changes_since(step, start)


def changes_since(step: StepState, start: Snapshot) -> Tensors:
    """Return how far each weight and floating-point buffer has moved, and the new value of all other state."""
    changes: Tensors = {}
    for key, tensor in step.state().items():
        before = start.saved_value(tensor)
        if before is None or key.kind == "optimizer state" or not tensor.is_floating_point():
            change = tensor.clone()
        else:
            change = difference(tensor, before.to(tensor.device))
        changes[Key("update", key.name) if key.kind == "parameter" else key] = change
    for number, generator in enumerate(start.generator_states):
        changes[Key("random state", f"generator {number}")] = generator.get_state()
    return changes
