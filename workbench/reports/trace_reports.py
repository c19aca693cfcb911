"""Write the explanation of a profiler trace as an HTML, Markdown or CSV report."""

from collections.abc import Iterator

from lanework.engine.analysis.traces.explanation import Advice, duration
from lanework.engine.analysis.traces.summary import GpuSummary

from ..present.render import standalone
from ..present.trace_view import METHOD, STREAMS_NOTE, TraceView
from .csv_table import as_csv
from .markdown import md_table, md_text

_COLUMNS = ("trace", "step", "section", "gpu", "name", "detail", "count", "start_us", "time_us", "share")


def trace_html(view: TraceView) -> bytes:
    return standalone(f"{view.name}, {view.scope}", view.html("report"))


def trace_markdown(view: TraceView) -> bytes:
    explanation = view.found
    hardware = f", on {view.gpu_names}" if view.gpu_names else ""
    blocks = [
        f"# {md_text(view.name)}, {md_text(view.scope)}",
        md_text(view.origin or f"Recorded in a profiler trace{hardware}."),
        f"**{md_text(view.verdict)}**",
        *(f"> Note: {md_text(note)}" for note in explanation.summary.notes),
    ]
    if explanation.summary.gpus:
        blocks += [md_table(*view.time_table), md_text(view.window)]
        if explanation.findings:
            blocks += ["## What to do", "\n".join(map(_markdown_item, explanation.findings))]
        if view.listed_steps:
            blocks += ["## Steps", md_text(view.step_verdict), md_table(*view.step_table)]
        if explanation.stream_totals:
            blocks += ["## Streams", md_text(STREAMS_NOTE), md_table(*view.stream_table)]
        if explanation.gaps:
            blocks += ["## The longest gaps", md_text(view.idle_causes), md_table(*view.gap_table)]
        if explanation.summary.costliest:
            blocks += ["## The costliest kernels", md_table(*view.kernel_table)]
        blocks += ["## Totals, and the method", md_table(*view.totals_table), md_text(METHOD)]
    return ("\n\n".join(blocks) + "\n").encode()


def _markdown_item(finding: Advice) -> str:
    title = f"**{md_text(finding.title)}**"
    if finding.estimated_saving_us:
        title += f" (estimate: saves up to {duration(finding.estimated_saving_us)})"
    return f"- {title}. {md_text(finding.text)} {md_text(finding.advice)}"


def trace_csv(view: TraceView) -> bytes:
    """Return a CSV file with one unrounded figure per row. The `section` column says which kind of figure it is."""
    defaults = dict.fromkeys(_COLUMNS) | {"trace": view.name, "step": view.trace.step}
    return as_csv([defaults | row for row in _rows(view)], _COLUMNS)


def _rows(view: TraceView) -> Iterator[dict[str, object]]:
    explanation = view.found
    for gpu in explanation.summary.gpus:
        for row in _gpu_rows(gpu):
            yield {"gpu": gpu.gpu, "detail": gpu.name} | row
    for step in explanation.step_times:
        timing = {"start_us": step.start_us, "time_us": step.duration_us}
        share = step.busy_us / step.duration_us if step.duration_us else None
        detail = "outlier" if step.outlier else None
        yield {"section": "step", "name": step.step, "detail": detail, "count": step.kernels, "share": share, **timing}
    for stream in explanation.stream_totals:
        share = stream.busy_us / explanation.summary.window_us if explanation.summary.window_us else None
        work = {"detail": stream.costliest, "count": stream.kernels, "time_us": stream.busy_us, "share": share}
        yield {"section": "stream", "gpu": stream.gpu, "name": stream.stream, **work}
    for cause, time_us in explanation.idle_us_by_cause.items():
        yield {"section": "idle", "name": cause, "time_us": time_us}
    for gap in explanation.gaps:
        position = {"gpu": gap.gpu, "start_us": gap.start_us, "time_us": gap.duration_us}
        yield {"section": "gap", "name": gap.cause, "detail": gap.evidence, **position}
    for kernel in explanation.summary.costliest:
        cost = {"count": kernel.calls, "time_us": kernel.total_us, "share": kernel.share}
        yield {"section": "kernel", "name": kernel.name, "detail": "; ".join(kernel.operators), **cost}
    for finding in explanation.findings:
        section = "estimated saving" if finding.estimated_saving_us else "finding"
        yield {
            "section": section,
            "name": finding.title,
            "detail": finding.text,
            "time_us": finding.estimated_saving_us,
        }
    for note in explanation.summary.notes:
        yield {"section": "note", "detail": note}


def _gpu_rows(gpu: GpuSummary) -> Iterator[dict[str, object]]:
    def time_row(section: str, name: str, time_us: float) -> dict[str, object]:
        share = time_us / gpu.window_us if gpu.window_us else None
        return {"section": section, "name": name, "time_us": time_us, "share": share}

    yield {"section": "total", "name": "kernels", "count": gpu.kernels}
    yield {"section": "total", "name": "streams", "count": gpu.streams}
    yield time_row("total", "window", gpu.window_us)
    yield time_row("total", "span", gpu.span_us)
    yield time_row("total", "busy", gpu.busy_us)
    yield time_row("total", "overlap", gpu.overlap_us)
    yield time_row("total", "hidden communication", gpu.breakdown.hidden_communication_us)
    yield time_row("time", "compute", gpu.breakdown.compute_us)
    yield time_row("time", "communication", gpu.breakdown.communication_us)
    yield time_row("time", "copies", gpu.breakdown.copies_us)
    yield time_row("time", "idle", gpu.breakdown.idle_us)
