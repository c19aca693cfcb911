"""A profiler trace, explained: its words and tables for the page, the terminal and reports alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanework.engine.analysis.kernel_names import short_name
from lanework.engine.analysis.traces.events import Trace
from lanework.engine.analysis.traces.explanation import Explanation, duration, explain
from lanework.engine.analysis.traces.summary import Totals

from .charts.timeline import timeline_payload
from .charts.trace_panels import MOST_EVENTS, PART_COLOURS, breakdown_figure, trace_panels
from .render import render
from .wording import DASH, count, percent

WHOLE = "the whole trace"
CAUSES = {
    "host": "the host was late",
    "synchronisation": "a synchronisation",
    "another stream": "another stream",
    "queued": "queued, yet not started",
    "unknown": "not recorded",
}
METHOD = (
    "Each moment counts once: as compute if a kernel other than NCCL's ran, else as communication, else as copies, "
    "else as idle. A gap's cause comes from when the host launched the work that ended it. Times are the profiler's, "
    "and it slows the host. Savings are upper bounds estimated from this trace alone, and they do not "
    "add up."
)


class WordyTable(NamedTuple):
    headers: list[str]
    rows: list[list[str]]
    words: int = 1  # How many columns, from the left, hold words and not numbers.


@dataclass(frozen=True)
class Part:
    title: str
    time_us: float
    share: float
    remark: str
    colour: str


@dataclass(frozen=True)
class TraceView:
    name: str  # The file's.
    trace: Trace
    found: Explanation

    @staticmethod
    def of(name: str, whole: Trace, step: str | None) -> "TraceView":
        trace = whole if step is None else whole.only_step(step)
        return TraceView(name, trace, explain(trace))

    @property
    def scope(self) -> str:
        return WHOLE if self.trace.step is None else f"step {self.trace.step}"

    @property
    def cards(self) -> str:
        return " and ".join(dict.fromkeys(gpu.name for gpu in self.found.summary.gpus if gpu.name))

    @property
    def verdict(self) -> str:
        summary = self.found.summary
        if not summary.gpus:
            return "This trace has no GPU events. Record it with ProfilerActivity.CUDA among the activities."
        busy, overlap = summary.busy_us / (summary.span_us or 1), summary.overlap_us / (summary.busy_us or 1)
        subject = "The GPU" if len(summary.gpus) == 1 else f"At least one of the {len(summary.gpus)} GPUs"
        overlapped = f"ran two or more things at once for {rough(overlap, 1)} of that"
        return f"{subject} was busy {rough(busy)} of the time, and {overlapped if overlap else 'nothing overlapped'}."

    @property
    def window(self) -> str:
        """What the shares are shares of."""
        summary = self.found.summary
        extent = "GPU event to the last" if self.trace.step is None else "to the last thing that this step launched"
        text = f"Shares of the {duration(summary.breakdown.span_us)} from the first {extent}."
        if summary.other_steps_events:
            text += f" {count(summary.other_steps_events, 'event')} from outside the step also ran then, and count too."
        return text + " Times here and in the findings are means over the GPUs." * (len(summary.gpus) > 1)

    @property
    def parts(self) -> list[Part]:
        time = self.found.summary.breakdown
        communication = "none in this trace"
        if total_us := time.all_communication_us:
            communication = (
                f"{percent(total_us / (time.span_us - time.idle_us))} of busy time; "
                f"{percent(time.hidden_communication_us / total_us, 1)} of it is hidden behind compute"
            )
        cause = next(iter(self.found.idle_us_by_cause), None)
        rows = {
            "Compute": (time.compute_us, count(self.found.summary.kernels, "kernel") + " in all"),
            "Communication": (time.communication_us, communication),
            "Copies": (time.copies_us, "copies and fills, with nothing beside them"),
            "Idle": (time.idle_us, f"main cause: {CAUSES[cause]}" if cause else "no gaps"),
        }
        return [
            Part(title, time_us, time_us / (time.span_us or 1), remark, PART_COLOURS[title])
            for title, (time_us, remark) in rows.items()
        ]

    @property
    def idle_causes(self) -> str:
        causes = [
            f"{CAUSES[cause]} ({duration(us)})" for cause, us in self.found.idle_us_by_cause.items() if us >= 0.01
        ]
        return f"All the idle time, by cause: {'; '.join(causes) or 'none'}."

    @property
    def time_table(self) -> WordyTable:
        rows = [[part.title, part.remark, duration(part.time_us), percent(part.share, 1)] for part in self.parts]
        return WordyTable(["Part", "Detail", "Time", "Share"], rows, words=2)

    @property
    def gap_table(self) -> WordyTable:
        several = len(self.found.summary.gpus) > 1
        rows = [
            [
                CAUSES[gap.cause],
                gap.evidence,
                f"GPU {gap.gpu}: " * several + ("idle" if gap.idle else "no compute"),
                f"{gap.start_us / 1e3:,.3f}",
                duration(gap.duration_us),
            ]
            for gap in self.found.gaps
        ]
        return WordyTable(["Cause", "Evidence", "GPU", "From (ms)", "Length"], rows, words=3)

    @property
    def kernel_table(self) -> WordyTable:
        names = [short_name(kernel.name) for kernel in self.found.summary.costliest]
        rows = [
            [
                name + (f", variant {names[:at].count(name) + 1}" if names.count(name) > 1 else ""),
                _first_two(kernel.operators),
                f"{kernel.calls:,}",
                duration(kernel.total_us / kernel.calls),
                duration(kernel.total_us),
                percent(kernel.share, 1),
            ]
            for at, (name, kernel) in enumerate(zip(names, self.found.summary.costliest, strict=True))
        ]
        if (rest := 1 - sum(kernel.share for kernel in self.found.summary.costliest)) > 1e-6 and rest < 1:
            rows.append(["all the others", "", "", "", "", percent(rest, 1)])
        return WordyTable(
            [
                "Kernel" if self.trace.step is None else "Kernel of this step",
                "Launched by",
                "Calls",
                "Each",
                "In all",
                "Share",
            ],
            rows,
            words=2,
        )

    @property
    def totals_table(self) -> WordyTable:
        def row(title: str, totals: Totals) -> list[str]:
            times_us = totals.span_us, totals.busy_us, totals.overlap_us
            cells = (f"{value:,.3f}".rstrip("0").rstrip(".") for value in times_us)
            return [title, f"{totals.kernels:,}", str(totals.streams), *cells]

        summary = self.found.summary
        rows = [row(f"{gpu.gpu}: {gpu.name}" if gpu.name else gpu.gpu, gpu) for gpu in summary.gpus]
        headers = ["GPU", "Kernels", "Streams", "Span (µs)", "Busy (µs)", "Overlap (µs)"]
        return WordyTable(headers, [*rows, row("any", summary)] if len(rows) > 1 else rows)

    def html(self, key: str) -> str:
        """`key` names the view in the URL, which keeps the timeline's zoom."""
        panels, events = trace_panels(self.trace), self.trace.events
        drawn_us = events[:MOST_EVENTS][-1].end_us - events[0].start_us if events else 0
        return render(
            "trace",
            view=self,
            duration=duration,
            rough=rough,
            method=METHOD,
            chart=breakdown_figure(self.found.summary) if len(self.found.summary.gpus) > 1 else None,
            timeline=timeline_payload(panels, key, colour="kind") | {"layerTitle": "Operator"} if panels else None,
            zooms=[
                (gap.start_us - gap.duration_us / 2, gap.start_us + gap.duration_us * 1.5)
                if gap.start_us < drawn_us
                else None
                for gap in self.found.gaps
            ],
            hidden=max(len(events) - MOST_EVENTS, 0),
        )


def rough(share: float, digits: int = 0) -> str:
    """A share that is not nothing never reads 0%."""
    least = 10 ** -(digits + 2)
    return f"<{percent(least, digits)}" if 0 < share < least / 2 else percent(share, digits)


def _first_two(names: Sequence[str]) -> str:
    return (", ".join(names[:2]) or DASH) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
