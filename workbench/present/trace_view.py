"""The sentences and tables that explain a profiler trace, shared by the page, the terminal and the reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.analysis.traces.events import BEFORE_FIRST_STEP, Trace
from lanework.engine.analysis.traces.explanation import TraceExplanation, duration, explain
from lanework.engine.analysis.traces.summary import TraceTotals

from .charts.timeline import timeline_payload
from .charts.trace_panels import MAX_EVENTS_DRAWN, PART_COLOURS, breakdown_figure, trace_panels
from .render import render
from .wording import DASH, count, percent

_CAUSE_TITLES = {
    "host": "the host was late",
    "synchronisation": "a synchronisation",
    "another stream": "another stream",
    "queued": "queued, but not started",
    "unknown": "not recorded",
}
METHOD = (
    "Each moment counts once: as compute if a compute kernel ran, else as communication between GPUs (recognised by "
    "the kernel's name), else as copies, else as idle. A gap's cause is inferred from when the host launched the work "
    "that ended it. Times come from the profiler, which slows the host. Savings are upper bounds estimated from this "
    "trace alone, and they do not add up."
)


class TraceTable(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # How many columns, from the left, hold text. The rest hold numbers.


@dataclass(frozen=True)
class TimeShare:
    """The time that went to compute, communication or copies, or was idle."""

    title: str
    time_us: float
    share: float
    remark: str
    colour: str


@dataclass(frozen=True)
class TraceView:
    """A trace, or one step of it, with its explanation."""

    name: str  # The file's name.
    trace: Trace
    found: TraceExplanation

    @staticmethod
    def of(name: str, whole: Trace, step: str | None) -> "TraceView":
        trace = whole if step is None else whole.only_step(step)
        return TraceView(name, trace, explain(trace))

    @property
    def scope(self) -> str:
        return scope_title(self.trace.step)

    @property
    def gpu_names(self) -> str:
        return " and ".join(dict.fromkeys(gpu.name for gpu in self.found.summary.gpus if gpu.name))

    @property
    def verdict(self) -> str:
        """The headline: how busy the GPU was, and how much overlapped."""
        summary = self.found.summary
        if not summary.gpus:
            if self.trace.cuda_was_profiled:
                return "This trace has no timeline of GPU kernels."
            return "This trace has no GPU events. Record it with ProfilerActivity.CUDA among the activities."
        if not self.trace.events:
            return "No GPU ran anything during this step."
        subject = "The GPU" if len(summary.gpus) == 1 else f"At least one of the {len(summary.gpus)} GPUs"
        busy = f"{subject} was busy {nonzero_percent(summary.busy_us / (summary.window_us or 1))} of the time"
        if not summary.overlap_us:
            return f"{busy}, and nothing overlapped."
        overlap = nonzero_percent(summary.overlap_us / summary.busy_us, digits=1)
        return f"{busy}, and ran two or more things at once for {overlap} of that."

    @property
    def window(self) -> str:
        """Sentences that say which time the shares refer to."""
        summary, length = self.found.summary, duration(self.found.summary.window_us)
        if self.trace.step is None:
            sentences = [f"Shares of the {length} that the trace covers."]
        elif self.trace.step == BEFORE_FIRST_STEP:
            sentences = [f"Shares of the {length} that went to work from before the first step."]
        else:
            sentences = [
                f"Shares of this step's {length}. A step ends when both the host and the GPU have finished it."
            ]
        if summary.other_steps_events:
            events = count(summary.other_steps_events, "event")
            sentences.append(f"The times and counts include {events} that ran then, but that this step did not launch.")
        if len(summary.gpus) > 1:
            sentences.append("Times here and in the findings are means over the GPUs.")
        return " ".join(sentences)

    @property
    def time_shares(self) -> list[TimeShare]:
        summary, time = self.found.summary, self.found.summary.breakdown

        def time_share(title: str, time_us: float, remark: str) -> TimeShare:
            return TimeShare(title, time_us, time_us / (summary.window_us or 1), remark, PART_COLOURS[title])

        communication = "none in this trace" if self.trace.step is None else "none in this step"
        if time.all_communication_us:
            busy_us = time.compute_us + time.communication_us + time.copies_us
            communication = (
                f"{percent(time.all_communication_us / busy_us)} of busy time; "
                f"{percent(time.hidden_communication_us / time.all_communication_us, 1)} of it is hidden behind compute"
            )
        main_cause = next(iter(self.found.idle_us_by_cause), None)
        return [
            time_share("Compute", time.compute_us, f"{count(summary.kernels, 'kernel')} in all"),
            time_share("Communication", time.communication_us, communication),
            time_share("Copies", time.copies_us, "copies and memsets, with nothing else running"),
            time_share("Idle", time.idle_us, f"main cause: {_CAUSE_TITLES[main_cause]}" if main_cause else "no gaps"),
        ]

    @property
    def idle_causes(self) -> str:
        causes = [
            f"{_CAUSE_TITLES[cause]} ({duration(time_us)})"
            for cause, time_us in self.found.idle_us_by_cause.items()
            if time_us >= 0.01
        ]
        return f"All the idle time, by cause: {'; '.join(causes) or 'none'}."

    @property
    def time_table(self) -> TraceTable:
        rows = [[part.title, part.remark, duration(part.time_us), percent(part.share, 1)] for part in self.time_shares]
        return TraceTable(["Part", "Detail", "Time", "Share"], rows, text_columns=2)

    @property
    def gap_table(self) -> TraceTable:
        rows = []
        for gap in self.found.gaps:
            state = "idle" if gap.idle else "no compute"
            if len(self.found.summary.gpus) > 1:
                state = f"GPU {gap.gpu}: {state}"
            start_ms = f"{gap.start_us / 1e3:,.3f}"
            rows.append([_CAUSE_TITLES[gap.cause], gap.evidence, state, start_ms, duration(gap.duration_us)])
        return TraceTable(["Cause", "Evidence", "GPU", "From (ms)", "Length"], rows, text_columns=3)

    @property
    def kernel_table(self) -> TraceTable:
        kernels = self.found.summary.costliest
        names = [short_name(kernel.name) for kernel in kernels]
        rows = []
        for index, (name, kernel) in enumerate(zip(names, kernels, strict=True)):
            # Different instantiations of one template have the same short name.
            title = f"{name}, variant {names[:index].count(name) + 1}" if names.count(name) > 1 else name
            rows.append(
                [
                    title,
                    _first_two(kernel.operators),
                    f"{kernel.calls:,}",
                    duration(kernel.total_us / kernel.calls) if kernel.calls else DASH,
                    duration(kernel.total_us),
                    percent(kernel.share, 1),
                ]
            )
        remaining_share = 1 - sum(kernel.share for kernel in kernels)
        if 1e-6 < remaining_share < 1:
            rows.append(["all the others", "", "", "", "", percent(remaining_share, 1)])
        return TraceTable(["Kernel", "Launched by", "Calls", "Per call", "Total", "Share"], rows, text_columns=2)

    @property
    def totals_table(self) -> TraceTable:
        def row(title: str, totals: TraceTotals) -> list[str]:
            times_us = totals.window_us, totals.busy_us, totals.overlap_us
            cells = (f"{time_us:,.3f}".rstrip("0").rstrip(".") for time_us in times_us)
            return [title, f"{totals.kernels:,}", str(totals.streams), *cells]

        summary = self.found.summary
        rows = [row(f"{gpu.gpu}: {gpu.name}" if gpu.name else gpu.gpu, gpu) for gpu in summary.gpus]
        if len(rows) > 1:
            rows.append(row("any", summary))
        return TraceTable(["GPU", "Kernels", "Streams", "Length (µs)", "Busy (µs)", "Overlap (µs)"], rows)

    def html(self, key: str) -> str:
        """Render the explanation. `key` identifies this view in the URL, which stores the timeline's zoom."""
        timeline = None
        if panels := trace_panels(self.trace):
            timeline = timeline_payload(panels, key, colour="kind") | {"layerTitle": "Operator"}
        return render(
            "trace",
            view=self,
            duration=duration,
            nonzero_percent=nonzero_percent,
            method=METHOD,
            chart=breakdown_figure(self.found.summary) if len(self.found.summary.gpus) > 1 else None,
            timeline=timeline,
            zooms=self._gap_zooms(),
            events_not_drawn=max(len(self.trace.events) - MAX_EVENTS_DRAWN, 0),
        )

    def _gap_zooms(self) -> list[tuple[float, float] | None]:
        """Return the timeline range that shows each listed gap, or None for a gap after the last event drawn."""
        zero_us = self.trace.window.start_us
        drawn_us = max((event.end_us for event in self.trace.events[:MAX_EVENTS_DRAWN]), default=zero_us) - zero_us
        return [
            (gap.start_us - gap.duration_us / 2, gap.start_us + gap.duration_us * 1.5)
            if gap.start_us < round(drawn_us, 3)
            else None
            for gap in self.found.gaps
        ]


def scope_title(step: str | None) -> str:
    if step is None:
        return "the whole trace"
    return "before the first step" if step == BEFORE_FIRST_STEP else f"step {step}"


def nonzero_percent(share: float, digits: int = 0) -> str:
    """Format a share as a percentage, writing "<1%" where a share above zero would round to 0%."""
    smallest = 10 ** -(digits + 2)
    return f"<{percent(smallest, digits)}" if 0 < share < smallest / 2 else percent(share, digits)


def _first_two(names: Sequence[str]) -> str:
    listed = ", ".join(names[:2]) or DASH
    return f"{listed} and {len(names) - 2} more" if len(names) > 2 else listed
