"""Captures a step function ahead of training, by calling it on sample batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice

from torch import Tensor

from ..activity import Activity, report
from ..device import ranks
from ..errors import GraphBreak, UnreplayableError
from ..runtime.snapshot import HOST
from .arguments import Arguments
from .capturer import MAX_VALUE_COMBINATIONS, CapturedCall, Capturer, too_many_values
from .step_function import StepFunction

SampleBatch = Sequence[Tensor]

_BATCHES_SURVEYED = 24
_BATCHES_KEPT = 4  # Timing uses the first two, and the numerical check the other two.
_MAX_CALLS = 64


def capture_on_batches(step: StepFunction, batches: Callable[[], Iterator[SampleBatch]]) -> CapturedCall:
    """Capture the step. It really trains, so call this within a snapshot. All ranks must call this together.

    If the step has value guards, the path that most of the first batches take is the one captured. Of random branches,
    it is likewise the likeliest combination. Raises UnreplayableError.
    """
    report(Activity.CAPTURING, "capturing the step")
    captured = _capture(step, batches())
    if ranks.max_over_ranks(bool(captured.call.reads.value_guards)):
        surveyed = [_on_host(batch) for batch in islice(batches(), _BATCHES_SURVEYED)]
        matching, most_common = _survey(captured, surveyed)
        while ranks.max_over_ranks(len(most_common) > len(matching)):
            device = captured.program.device
            captured = _capture(step, ([tensor.to(device) for tensor in batch] for batch in cycle(most_common)))
            matching, most_common = _survey(captured, most_common)
    else:
        matching = [_on_host(batch) for batch in islice(batches(), _BATCHES_KEPT)]
    captured.program.context.sample_batches = matching[:_BATCHES_KEPT]
    return captured


def _capture(step: StepFunction, batches: Iterable[SampleBatch]) -> CapturedCall:
    capturer = Capturer(step)
    captured = None
    reason = ""
    for batch in islice(batches, _MAX_CALLS):
        if captured:
            step.function(*batch)  # Another rank is still capturing, and needs this one's collectives.
        else:
            call = capturer.call(Arguments(tuple(batch), {}))
            if call.graph_breaks:
                raise UnreplayableError(call.graph_breaks)
            captured = call.observed.finish() if call.observed else None
            reason = call.reason
            if (recorded := capturer.latest_recording) and (draws := recorded.reads.draws) and draws.guards:
                draws.start_likeliest_path()
        if not ranks.max_over_ranks(captured is None):
            assert captured
            return captured
    raise UnreplayableError([GraphBreak(f"no three of {_MAX_CALLS} steps were alike, because {reason}")])


def _survey(captured: CapturedCall, batches: Sequence[SampleBatch]) -> tuple[list[SampleBatch], list[SampleBatch]]:
    """Group batches by how they fail the value guards. Return those that pass, and the largest group."""
    reads = captured.call.reads
    groups: dict[object, list[SampleBatch]] = defaultdict(list)
    for batch in batches:
        captured.program.load(batch)
        groups[reads.first_failed_guard()].append(batch)
    if len(groups) > MAX_VALUE_COMBINATIONS:
        raise UnreplayableError(too_many_values(reads.value_guards))
    return groups[None], max(groups.values(), key=len)


def _on_host(batch: SampleBatch) -> SampleBatch:
    return [tensor.to(HOST, copy=True) for tensor in batch]
