"""The outcome of one step: digests of what it returned, and of how it changed the state."""

from collections.abc import Callable

from ..runtime.step import StepState
from ..tape.tape import Key, Tensors
from .digests import Digests, digest_of, digests_of

StepRunner = Callable[[], Tensors]  # Takes one step, and returns its outputs.


class StartingPoint:
    """A step's state as it is now, from which several runs of the step can be compared."""

    def __init__(self, step: StepState) -> None:
        self._step = step
        self._snapshot = step.snapshot()
        self._before = {
            key: digest_of(tensor)
            for key, tensor in step.state().items()
            if key.kind != "optimizer state" and tensor.is_floating_point()
        }

    def restore(self) -> None:
        self._snapshot.restore()

    def outcome_of(self, run: StepRunner, *, with_updates: bool = True) -> Digests:
        """Restore the state, take a step with `run`, and return its outputs together with its changes."""
        self.restore()
        return digests_of(run()) | self.changes(with_updates=with_updates)

    def changes(self, *, with_updates: bool = True) -> Digests:
        """Return how far each weight and floating-point buffer has moved, and the new value of all other state."""
        changes: Digests = {}
        for key, tensor in self._step.state().items():
            if not with_updates and key.kind in ("parameter", "optimizer state"):
                continue
            digest = digest_of(tensor)
            if key in self._before:
                digest = digest.change_since(self._before[key])
            changes[Key("update", key.name) if key.kind == "parameter" else key] = digest
        for number, generator in enumerate(self._snapshot.generator_states):
            changes[Key("random state", f"generator {number}")] = digest_of(generator.get_state())
        return changes
