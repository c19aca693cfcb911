"""Ground truth: what one real call did in each segment, to compare a replay from the same start with.

A tape that is checked only against itself passes whatever the recorder missed. Host calls are not repeated for this:
each segment starts from the state in which the real call's did.
"""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ..capture.segments import Segment
from ..capture.step import Snapshot
from ..checks.agreement import check_outcome
from ..checks.distances import minus
from ..runs.run import Check
from ..tape.effects import persistent_writes
from ..tape.tape import Key, Tensors, View
from .data_parallel import Muting
from .segment_step import SegmentStep

Gradients = Sequence[Tensor | None]
REFERENCE = "the real call"


class Observation:
    def __init__(self, whole: SegmentStep, segments: Sequence[Segment], muting: Muting) -> None:
        self._whole, self._segments, self.muting = whole, segments, muting
        self._starts: list[Snapshot | None] = []
        self._left_by_host: list[Gradients] = []  # An optimizer may change the gradients in place.
        self._real: Tensors = {}
        self.spent_s = 0.0

    def begin_segment(self, gradients: Gradients) -> None:
        started, index = time.perf_counter(), len(self._starts)
        runs = index < len(self._segments) and self._segments[index].tape.operations
        self._starts.append(self._whole.snapshot(torch.device("cpu")) if runs else None)
        self._left_by_host.append([None if gradient is None else gradient.clone() for gradient in gradients])
        self.spent_s += time.perf_counter() - started

    def end_segment(self, gradients: Gradients) -> None:
        started = time.perf_counter()
        self._real |= self._outcome_of(len(self._starts) - 1, gradients)
        self.spent_s += time.perf_counter() - started

    def end(self, outputs: Tensors) -> None:
        self.end_segment([])
        self._real |= {key: tensor.detach().clone() for key, tensor in outputs.items()}

    def check(self, lasting: dict[View, Tensor]) -> Check:
        """Of the segments as they were recorded, on one lane."""
        steps = [SegmentStep(segment.tape, self._whole.model) for segment in self._segments]

        def replay() -> Tensors:
            outcome, tensors = Tensors(), dict(lasting)
            for index, (segment, start) in enumerate(zip(self._segments, self._starts, strict=True)):
                if start:
                    self._whole.restore(start)
                    tensors |= {segment.provides[key]: tensor for key, tensor in steps[index].run().items()}
                gradients = [tensors[view] if view else None for view in segment.gradients or ()]
                outcome |= self._outcome_of(index, gradients)
                for gradient, left in zip(gradients, self._left_by_host[index + 1] if gradients else (), strict=True):
                    if gradient is not None and left is not None:
                        gradient.copy_(left)
            return outcome | {key: tensors[view].clone() for key, view in self._whole.record().outputs.items()}

        with self._whole.preserved():
            return check_outcome(self._real, replay, self._whole.precision, REFERENCE)

    @torch.no_grad()
    def _outcome_of(self, index: int, gradients: Gradients) -> Tensors:
        if index >= len(self._segments) or not (start := self._starts[index]):
            return {}
        segment, when = self._segments[index], f" before host call {index + 1}" * (index < len(self._segments) - 1)
        seen = zip(segment.gradient_names, gradients, strict=False)
        outcome = {Key("gradient", name + when): gradient.clone() for name, gradient in seen if gradient is not None}
        written = {tensor.untyped_storage().data_ptr() for tensor in persistent_writes(segment.tape)}
        for key, tensor in self._whole.state().items():
            if tensor.untyped_storage().data_ptr() in written:
                outcome[Key("buffer", key.name + when)] = minus(tensor, start.tensors[key].to(tensor.device))
        for number, generator in enumerate(start.random):
            outcome[Key("random state", f"generator {number}{when}")] = generator.get_state().to(self._whole.device)
        return outcome


def by_way_of(recorded: Check, checks: Sequence[Check]) -> Check:
    """A schedule against the real step: `checks` compare it with the recording, and `recorded` that with the step."""
    own = min(checks, key=lambda check: (check.passed, check.bit_identical, -check.tensors), default=recorded)
    if own.bit_identical or not own.passed:
        return recorded if own.passed else own
    closeness = "is bit-identical to" if recorded.bit_identical else "agrees within rounding with"
    return own.model_copy(update={"message": f"{own.message} The recording {closeness} {recorded.reference}."})
