"""A profiler trace's explanation as a file for someone else."""

from collections.abc import Iterator

from lanework.engine.analysis.traces.explanation import duration

from ..present.render import standalone
from ..present.trace_view import METHOD, TraceView
from .csv_table import as_csv
from .markdown import md_table, md_text

_COLUMNS = ("trace", "step", "section", "gpu", "name", "detail", "count", "start_us", "time_us", "share")


def trace_html(view: TraceView) -> bytes:
    return standalone(f"{view.name}, {view.scope}", view.html("report"))


def trace_markdown(view: TraceView) -> bytes:
    found = view.found
    blocks = [
        f"# {md_text(view.name)}, {md_text(view.scope)}",
        md_text(f"Recorded in a profiler trace{f', on {view.cards}' if view.cards else ''}."),
        f"**{md_text(view.verdict)}**",
        *(f"> Note: {md_text(note)}" for note in found.summary.notes),
    ]
    findings = [
        f"- **{md_text(one.title)}**"
        + (f" (estimate: saves up to {duration(one.estimated_saving_us)})" if one.estimated_saving_us else "")
        + f". {md_text(one.text)} {md_text(one.advice)}"
        for one in found.findings
    ]
    if found.summary.gpus:
        blocks += [
            md_table(*view.time_table),
            md_text(view.window),
            *(["## What to do", "\n".join(findings)] if findings else []),
            *(["## The longest gaps", md_text(view.idle_causes), md_table(*view.gap_table)] if found.gaps else []),
            *("## The costliest kernels", md_table(*view.kernel_table)),
            *("## Totals, and the method", md_table(*view.totals_table), md_text(METHOD)),
        ]
    return ("\n\n".join(blocks) + "\n").encode()


def trace_csv(view: TraceView) -> bytes:
    """One row a figure, unrounded. `section` says which kind it is."""
    shared = dict.fromkeys(_COLUMNS) | {"trace": view.name, "step": view.trace.step}
    return as_csv([shared | row for row in _rows(view)], _COLUMNS)


def _rows(view: TraceView) -> Iterator[dict[str, object]]:
    found = view.found
    for gpu in found.summary.gpus:
        time, where = gpu.breakdown, {"gpu": gpu.gpu, "detail": gpu.name}
        for name, number in {"kernels": gpu.kernels, "streams": gpu.streams}.items():
            yield where | {"section": "total", "name": name, "count": number}
        totals = {"span": gpu.span_us, "busy": gpu.busy_us, "overlap": gpu.overlap_us}
        totals["hidden communication"] = time.hidden_communication_us
        parts = {"compute": time.compute_us, "communication": time.communication_us, "copies": time.copies_us}
        for section, times in {"total": totals, "time": parts | {"idle": time.idle_us}}.items():
            for name, time_us in times.items():
                share = time_us / gpu.span_us if gpu.span_us else None
                yield where | {"section": section, "name": name, "time_us": time_us, "share": share}
    for cause, time_us in found.idle_us_by_cause.items():
        yield {"section": "idle", "name": cause, "time_us": time_us}
    for gap in found.gaps:
        place = {"gpu": gap.gpu, "start_us": gap.start_us, "time_us": gap.duration_us}
        yield place | {"section": "gap", "name": gap.cause, "detail": gap.evidence}
    for kernel in found.summary.costliest:
        cost = {"count": kernel.calls, "time_us": kernel.total_us, "share": kernel.share}
        yield {"section": "kernel", "name": kernel.name, "detail": "; ".join(kernel.operators), **cost}
    for one in found.findings:
        section = "estimated saving" if one.estimated_saving_us else "finding"
        yield {"section": section, "name": one.title, "detail": one.text, "time_us": one.estimated_saving_us}
    for note in found.summary.notes:
        yield {"section": "note", "detail": note}
