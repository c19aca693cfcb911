"""The sentences and tables that explain a profiler trace, shared by the page, the terminal and the reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from statistics import median
from typing import NamedTuple

from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.analysis.traces.events import BEFORE_FIRST_STEP, Trace
from lanework.engine.analysis.traces.explanation import TraceExplanation, duration, explain
from lanework.engine.analysis.traces.steps import MIN_STEPS_COMPARED, StepTime
from lanework.engine.analysis.traces.summary import TraceTotals

from .charts.trace_panels import MAX_EVENTS_DRAWN, PART_COLOURS, breakdown_figure, drawn_until_us, trace_timeline
from .render import render
from .wording import DASH, count, percent

_CAUSE_TITLES = {
    "host": "the CPU was late",
    "synchronisation": "a synchronisation",
    "another stream": "another stream",
    "queued": "queued, but not started",
    "unknown": "not recorded",
}
_MAX_STEPS_LISTED = 200
_MAX_OUTLIERS_NAMED = 5
_MAX_STREAMS_LISTED = 48
STREAMS_NOTE = (
    "Share is the part of the time shown in which a stream was busy. Overlapped is the part of its busy time in which "
    "another stream was busy too."
)
METHOD = (
    "Each moment counts once: as compute if a compute kernel ran, else as communication between GPUs (recognised by "
    "the kernel's name), else as copies, else as idle. A gap's cause is inferred from when the CPU launched the work "
    "that ended it. Times come from the profiler, which slows the CPU. Savings are upper bounds estimated from this "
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
    origin: str = ""  # For a sample, where it comes from.

    @staticmethod
    def of(name: str, whole: Trace, step: str | None, origin: str = "") -> "TraceView":
        trace = whole if step is None else whole.only_step(step)
        return TraceView(name, trace, explain(trace), origin)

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
            sentences = [f"Shares of this step's {length}. A step ends when both the CPU and the GPU have finished it."]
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

    @cached_property
    def listed_steps(self) -> list[StepTime]:
        """The steps in order. Of very many, the one in view, the outliers and the earliest. One alone is not listed."""
        steps = self.found.step_times
        listed = nlargest(_MAX_STEPS_LISTED, steps, key=lambda step: (step.step == self.trace.step, step.outlier))
        return sorted(listed, key=lambda step: step.start_us) if len(steps) > 1 else []

    @cached_property
    def _median_step(self) -> tuple[float, float]:
        """The median duration and the median idle time of the steps."""
        steps = [step for step in self.found.step_times if step.step != BEFORE_FIRST_STEP]
        return median(step.duration_us for step in steps), median(step.idle_us for step in steps)

    @property
    def step_verdict(self) -> str:
        """Sentences that say how long a step takes, and which steps stand out."""
        steps = [step for step in self.found.step_times if step.step != BEFORE_FIRST_STEP]
        outliers = [step.step for step in steps if step.outlier]
        sentences = [f"The median step takes {duration(self._median_step[0])}."]
        if len(outliers) == 1:
            sentences.append(f"Of {len(steps):,} steps, step {outliers[0]} is an outlier.")
        elif outliers:
            named = ", ".join(outliers[:_MAX_OUTLIERS_NAMED]) + (", …" if len(outliers) > _MAX_OUTLIERS_NAMED else "")
            sentences.append(f"Of {len(steps):,} steps, {len(outliers):,} are outliers: {named}.")
        elif len(steps) < MIN_STEPS_COMPARED:
            sentences.append(f"Finding outliers takes {MIN_STEPS_COMPARED} steps or more.")
        else:
            sentences.append(f"None of the {len(steps):,} steps is an outlier.")
        if unlisted := len(self.found.step_times) - len(self.listed_steps):
            sentences.append(f"The table leaves out {count(unlisted, 'step')}, which the CSV report has.")
        return " ".join(sentences)

    @property
    def step_table(self) -> TraceTable:
        rows = [
            [
                f"{step.step} (shown here)" if step.step == self.trace.step else step.step,
                self._describe_outlier(step) if step.outlier else "",
                duration(step.duration_us),
                DASH if step.over_median is None else f"{step.over_median:.2f}×",
                duration(step.busy_us),
                duration(step.idle_us),
                f"{step.kernels:,}",
            ]
            for step in self.listed_steps
        ]
        headers = ["Step", "Outlier", "Length", "Over the median", "GPU busy", "GPU idle", "Kernels"]
        return TraceTable(headers, rows, text_columns=2)

    def _describe_outlier(self, step: StepTime) -> str:
        """Say how far a step is from the median, and whether idle time or GPU work makes most of the difference."""
        median_us, median_idle_us = self._median_step
        extra_us = step.duration_us - median_us
        part = "idle time" if (step.idle_us - median_idle_us) / extra_us > 0.5 else "GPU work"
        return f"{duration(abs(extra_us))} {'longer' if extra_us > 0 else 'shorter'}, mostly in {part}"

    @property
    def stream_table(self) -> TraceTable:
        streams, summary = self.found.stream_totals, self.found.summary
        listed = set(nlargest(_MAX_STREAMS_LISTED, streams, key=lambda stream: stream.busy_us))
        rows = [
            [
                f"{stream.stream} on GPU {stream.gpu}" if len(summary.gpus) > 1 else stream.stream,
                short_name(stream.costliest),
                f"{stream.kernels:,}",
                f"{stream.copies:,}",
                duration(stream.busy_us),
                nonzero_percent(stream.busy_us / (summary.window_us or 1), digits=1),
                nonzero_percent(stream.overlapped_us / stream.busy_us) if stream.busy_us else DASH,
                duration(stream.longest_gap_us) if stream.longest_gap_us else DASH,
            ]
            for stream in streams
            if stream in listed
        ]
        headers = ["Stream", "Costliest work", "Kernels", "Copies", "Busy", "Share", "Overlapped", "Longest gap"]
        if len(streams) > len(listed):
            rows.append([f"{len(streams) - len(listed):,} more", *[""] * (len(headers) - 1)])
        return TraceTable(headers, rows, text_columns=2)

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
        return render(
            "trace",
            view=self,
            duration=duration,
            nonzero_percent=nonzero_percent,
            method=METHOD,
            streams_note=STREAMS_NOTE,
            chart=breakdown_figure(self.found.summary) if len(self.found.summary.gpus) > 1 else None,
            timeline=trace_timeline(self.trace, key),
            gap_zooms=self._gap_zooms(),
            step_zooms=self._step_zooms(),
            events_not_drawn=max(len(self.trace.events) - MAX_EVENTS_DRAWN, 0),
        )

    def _gap_zooms(self) -> list[tuple[float, float] | None]:
        """Return the timeline range that shows each listed gap, or None for a gap after the last event drawn."""
        drawn_us = drawn_until_us(self.trace)
        return [
            (gap.start_us - gap.duration_us / 2, gap.start_us + gap.duration_us * 1.5)
            if self.trace.events and gap.start_us < drawn_us
            else None
            for gap in self.found.gaps
        ]

    def _step_zooms(self) -> list[tuple[float, float] | None]:
        """Return the timeline range of each listed step, or None for a step that the timeline does not reach."""
        drawn_us = drawn_until_us(self.trace) if self.trace.step is None else 0.0
        return [
            (step.start_us, step.start_us + step.duration_us) if step.start_us < drawn_us else None
            for step in self.listed_steps
        ]


def scope_title(step: str | None) -> str:
    if step is None:
        return "the whole trace"
    return "before the first step" if step == BEFORE_FIRST_STEP else f"step {step}"


def nonzero_percent(share: float, digits: int = 0) -> str:
    """Format a share as a percentage, writing "<1%" or ">99%" where rounding would claim none or all."""
    smallest = 10 ** -(digits + 2)
    if 1e-9 < 1 - share < smallest / 2:
        return f">{percent(1 - smallest, digits)}"
    return f"<{percent(smallest, digits)}" if 0 < share < smallest / 2 else percent(share, digits)


def _first_two(names: Sequence[str]) -> str:
    listed = ", ".join(names[:2]) or DASH
    return f"{listed} and {len(names) - 2} more" if len(names) > 2 else listed
