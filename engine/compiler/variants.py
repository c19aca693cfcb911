"""A replay for each answer, for a step whose Python reads values from its batch.

    batch ─▶ mask.all()? ─ no ──▶ the replay that is timed and traced, since most batches go this way
                         └ yes ─▶ another, compiled and checked when the first such batch comes

A variant is the step narrowed to batches with one answer. All else treats it as any other Step.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle, islice

import torch
from torch import Tensor

from ..capture.replayable import graph_breaks_in, premises_in
from ..capture.step import Step
from ..device.hardware import using_cores
from ..errors import GraphBreak, RunError, UnreplayableError
from ..runtime.asking import Questions
from ..runtime.executor import Executor
from ..tape.tape import Tensors
from .compiled_step import CompiledStep

MOST_VARIANTS = 16
_SURVEYED = 24
_TOO_MANY = (
    f"it reads a tensor's value in Python, which has more than {MOST_VARIANTS} answers in {_SURVEYED} batches. "
    "Each would need a replay of its own. Keep the choice in tensors, as torch.where(mask, a, b) does"
)


def narrowed(step: Step, batches: Sequence[Sequence[Tensor]]) -> Step:
    """The same weights and inputs, with these batches alone, which must all give the same answers."""
    kept = [[tensor.to("cpu", copy=True) for tensor in batch] for batch in batches]
    variant = copy.copy(step)
    variant.narrowed = True
    vars(variant)["batches"] = lambda: ([tensor.to(step.device) for tensor in batch] for batch in cycle(kept))
    return variant


def commonest_variant(step: Step, fragments: int) -> Step:
    """The step itself, if it reads nothing from its batch. The step really runs."""
    if step.narrowed or not step.reads_batch:
        return step
    groups: list[tuple[Questions, list[Sequence[Tensor]]]] = []
    for batch in islice(step.batches(), _SURVEYED):
        step.load(batch)
        group = next((batches for questions, batches in groups if questions.hold()), None)
        if group is None:
            recording = step.record_once(fragments)
            if any(
                graph_breaks_in(recording, asks_first=True)
            ):  # It cannot be replayed anyway, as recording it will say.
                return narrowed(step, [batch])
            value_guards = premises_in(recording)
            if len(groups) == MOST_VARIANTS:
                raise UnreplayableError(GraphBreak(_TOO_MANY, str(one.origin), one.lines) for one in value_guards)
            groups.append((Questions(value_guards), group := []))
        group.append([tensor.cpu() for tensor in batch])
    return narrowed(step, max((batches for _, batches in groups), key=len))


@dataclass
class _Variant:
    compiled: CompiledStep
    questions: Questions = field(init=False)
    steps: int = 0

    def __post_init__(self) -> None:
        self.questions = Questions(self.compiled.tape.value_guards)


class Replays(ExitStack):
    """Takes a step on any batch. Beside the first replay, only the latest other one holds memory."""

    def __init__(self, first: CompiledStep, executor: Executor, compile_again: Callable[[Step], CompiledStep]) -> None:
        super().__init__()
        self._variants, self._first, self._compile = [_Variant(first)], executor, compile_again
        self._other: tuple[_Variant, Executor] | None = None
        self._cores = torch.get_num_threads()
        self.real_steps = 0  # Taken without a replay, since there were too many answers.

    @property
    def steps_by_variant(self) -> list[int]:
        return [variant.steps for variant in self._variants]

    def run(self, before_starting: Callable[[], None] = lambda: None) -> Tensors:
        """`before_starting` must quieten any other thread that uses the GPU, as a graph may be captured next."""
        first = self._variants[0]
        variant = next(
            (one for one in self._variants if not one.compiled.tape.value_guards or one.questions.hold()), None
        )
        if variant is None and len(self._variants) == MOST_VARIANTS:
            self.real_steps += 1
            return first.compiled.step.run(first.compiled.fragments)
        if variant is first:
            executor = self._first
        elif self._other and self._other[0] is variant:
            executor = self._other[1]
        else:
            before_starting()
            with using_cores(self._cores):
                variant, executor = self._other = self._start(variant)
        assert variant is not None
        variant.steps += 1
        return executor.unasked.run()

    def _start(self, variant: _Variant | None) -> tuple[_Variant, Executor]:
        self._other = None
        self.close()
        if variant:
            return variant, self.enter_context(variant.compiled.start())
        whole = self._variants[0].compiled.step
        step = narrowed(whole, [whole.inputs])
        compiled = self._compile(step)
        executor = self.enter_context(compiled.start())
        if not (check := compiled.check(executor)).passed:
            raise RunError(
                f"The numerical check failed for a batch that takes another way through Python. {check.message}"
            )
        step.load(next(step.batches()))
        self._variants.append(_Variant(compiled))
        return self._variants[-1], executor
