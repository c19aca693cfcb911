"""The panel of a trace's timeline that shows the host: each thread's nested operators, with its CUDA calls below."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest

from lanework.engine.analysis.traces.events import BEFORE_FIRST_STEP, DeviceEvent, HostEvent, TimeWindow, Trace
from lanework.engine.analysis.traces.gaps import DATA_LOADER_ANNOTATION
from lanework.engine.runs.run import Kernel

from .timeline import Panel

_MAX_OPERATORS = 30_000
_MAX_DEPTH = 4
_MAX_THREADS = 8


@dataclass(frozen=True)
class HostPanel:
    panel: Panel
    tracks: list[int]  # For each row, the first row of its thread.
    positions: dict[HostEvent, int]  # Where each event is among the panel's bars.


def host_panel(trace: Trace, drawn: Sequence[DeviceEvent], end_us: float) -> HostPanel | None:
    """Return what the host did until `end_us`, or None if the trace recorded nothing of that.

    It starts early enough to hold the launches of this step's `drawn` events, as the host may be ahead of the GPU.
    """
    own_launches = [event.launch for event in drawn if event.launch and not trace.launched_by_other_step(event)]
    window = TimeWindow(min([trace.window.start_us, *(launch.start_us for launch in own_launches)]), end_us)
    launches = [event.launch for event in drawn if event.launch]
    calls = _within(window, list(dict.fromkeys([*launches, *trace.blocking_calls])))
    operators = _within(window, trace.activities)
    if not (calls or operators):
        return None

    calls_by_thread, operators_by_thread = _by_thread(calls), _by_thread(operators)
    threads = sorted(
        calls_by_thread | operators_by_thread,
        key=lambda thread: (not calls_by_thread.get(thread), thread[0], len(thread[1]), thread[1]),
    )[:_MAX_THREADS]
    depths = {event: depth for thread in threads for event, depth in _depths(operators_by_thread[thread])}
    shallow = (event for event, depth in depths.items() if depth < _MAX_DEPTH)
    kept = set(nlargest(_MAX_OPERATORS, shallow, key=lambda event: event.end_us - event.start_us))

    labels: list[str] = []
    tracks: list[int] = []
    placed: list[tuple[HostEvent, int, str]] = []  # Each with its row and its kind.
    if trace.step is None and len(trace.steps) > 1:
        labels.append("steps")
        tracks.append(0)
        placed += [(step, 0, "") for step in _within(window, _step_bars(trace))]
    blocking = set(trace.blocking_calls)
    for thread in threads:
        first_row = len(labels)
        own = [event for event in operators_by_thread[thread] if event in kept]
        placed += [(event, first_row + depths[event], _operator_kind(event)) for event in own]
        rows = [""] * (1 + max((depths[event] for event in own), default=-1))
        if thread_calls := calls_by_thread[thread]:
            row = first_row + len(rows)
            placed += [
                (call, row, "waiting for the GPU" if call in blocking else "launch call") for call in thread_calls
            ]
            rows.append("its GPU calls")
        if rows:
            labels += [_thread_label(*thread), *rows[1:]]
            tracks += [first_row] * len(rows)
    placed.sort(key=lambda item: max(item[0].start_us, window.start_us))

    shown = sum(bool(kind) for _, _, kind in placed)
    detail = f"{shown:,} operators and calls to the GPU"
    if left_out := len(calls) + len(operators) - shown:
        detail += f" · {left_out:,} nested or minor ones are left out"
    panel = Panel(
        title="CPU",
        detail=detail,
        kernels=[_bar(event, row, window, trace.window.start_us) for event, row, _ in placed],
        lanes=labels,
        lane_noun="thread",
        on_gpu=False,
        kinds=[kind for _, _, kind in placed],
    )
    return HostPanel(panel, tracks, {event: position for position, (event, _, _) in enumerate(placed)})


def _within(window: TimeWindow, events: Sequence[HostEvent]) -> list[HostEvent]:
    return [event for event in events if event.start_us <= window.end_us and event.end_us >= window.start_us]


def _by_thread(events: Sequence[HostEvent]) -> dict[tuple[str, str], list[HostEvent]]:
    groups = defaultdict(list)
    for event in events:
        groups[event.rank, event.thread].append(event)
    return groups


def _depths(operators: Sequence[HostEvent]) -> Iterator[tuple[HostEvent, int]]:
    """Yield each of one thread's operators with the number of operators that were running when it started."""
    ends_us: list[float] = []
    for event in sorted(operators, key=lambda event: (event.start_us, -event.end_us)):
        while ends_us and ends_us[-1] <= event.start_us:
            ends_us.pop()
        yield event, len(ends_us)
        ends_us.append(event.end_us)


def _step_bars(trace: Trace) -> list[HostEvent]:
    return [
        HostEvent("before the first step" if step == BEFORE_FIRST_STEP else f"step {step}", at.start_us, at.end_us, "")
        for step, at in trace.step_windows.items()
    ]


def _operator_kind(event: HostEvent) -> str:
    return "DataLoader" if event.name.startswith(DATA_LOADER_ANNOTATION) else "CPU operator"


def _thread_label(rank: str, thread: str) -> str:
    label = f"thread {thread.rpartition(' ')[2]}"  # A thread is named by its process and its own id.
    return f"rank {rank}, {label}" if rank else label


def _bar(event: HostEvent, row: int, window: TimeWindow, zero_us: float) -> Kernel:
    """Return an event as a bar, clipped to the window."""
    start_us, end_us = max(event.start_us, window.start_us), min(event.end_us, window.end_us)
    is_clipped = (start_us, end_us) != (event.start_us, event.end_us)
    return Kernel(
        name=event.name,
        start_us=round(start_us - zero_us, 3),
        duration_us=round(end_us - start_us, 3),
        lane=row,
        layer=" · ".join(filter(None, [event.operator, "clipped to the time shown" if is_clipped else None])),
    )
