"""The text and the tables of a run's sweeps."""

from lanework.engine.analysis.figures import count, in_prose
from lanework.engine.analysis.sweep_estimates import (
    EstimatedSweep,
    TimesByValue,
    fastest_point,
    quality_of,
    with_estimates,
)
from lanework.engine.runs.run import Run, Sweep
from lanework.engine.spec.sweeps import SWEPT_SETTINGS

from .report_section import ReportSection
from .tables import Table
from .wording import check_word, figures_are, interval, number, percent, swept_name, times


def sweep_sections(run: Run) -> list[ReportSection]:
    """Return a section for each of the run's sweeps."""
    sections = []
    for sweep in run.sweeps:
        estimated, name = with_estimates(run, sweep), swept_name(run, sweep)
        sections.append(
            ReportSection(
                title=f"{sweep.schedule} over {name}",
                text=_text(run, estimated),
                tables=(_table(estimated, name),),
                chart_data=estimated,
                swept_name=name,
            )
        )
    return sections


def sweep_verdict(run: Run) -> str:
    """Return the headline of a run's sweeps: the best value of each setting."""
    if not run.sweeps:
        return f"This run ended before any value was {figures_are(run)}."
    if any(point.failed_check for sweep in run.sweeps for point in sweep.points):
        return "The numerical check failed at some values, so do not rely on this sweep."
    if run.disturbed:
        return "No verdict: this sweep was timed on a busy machine."
    findings = []
    for sweep in run.sweeps:
        name = swept_name(run, sweep)
        if sweep.over not in SWEPT_SETTINGS:
            findings.append(f"{name} {max(sweep.points, key=lambda point: point.speedup or 0).value}")
        elif sweep.over == "batch":
            findings.append(f"a batch of {fastest_point(sweep).value}")
        else:
            findings.append(count(fastest_point(sweep).value, name.removesuffix("s")))
    return f"{figures_are(run).capitalize()} best: {in_prose(findings)}."


def _text(run: Run, estimated: EstimatedSweep) -> str:
    """Summarise a sweep: the best value of a setting, or the trend over a network's own option such as depth."""
    sweep, label = estimated.sweep, figures_are(run).capitalize()
    if sweep.over not in SWEPT_SETTINGS:
        first = sweep.points[0]
        last = sweep.points[-1]
        return (
            f"{label}: {times(first.speedup)} over serial at {sweep.over} {first.value}, "
            f"and {times(last.speedup)} at {last.value}."
        )
    fastest = fastest_point(sweep)
    per_sample = " per sample" if sweep.over == "batch" else ""
    sentences = [f"{label} best{per_sample}: {fastest.value}, at {times(fastest.speedup)} over serial."]
    if estimated.simulated_ms:
        sentences.append(_judge("The simulator", sweep, estimated.simulated_ms))
    if estimated.formula_ms:
        sentences.append(_judge("The work and overhead formula", sweep, estimated.formula_ms))
    if not all(point.same_maths for point in sweep.points):
        sentences.append("Values marked * change the result.")
    return " ".join(sentences)


def _judge(method: str, sweep: Sweep, estimates_ms: TimesByValue) -> str:
    quality = quality_of(sweep, estimates_ms)
    choice = "the same"
    if quality.choice is not fastest_point(sweep):
        choice = f"{quality.choice.value}, which measured {percent(quality.regret, 1)} slower"
    return f"{method} picks {choice}, and its median error is {percent(quality.median_error)}."


def _table(estimated: EstimatedSweep, name: str) -> Table:
    points = estimated.sweep.points
    columns = {name.capitalize(): [f"{point.value}{'' if point.same_maths else '*'}" for point in points]}
    columns["Predicted (ms)" if estimated.predicted else "Measured (ms)"] = [number(point.step_ms) for point in points]
    for header, estimates_ms in (("Predicted (ms)", estimated.simulated_ms), ("Formula (ms)", estimated.formula_ms)):
        if estimates_ms:
            columns[header] = [number(estimates_ms.get(point.value)) for point in points]
    columns["Over serial"] = [times(point.speedup) for point in points]
    if estimated.predicted:
        columns["Memory (MiB)"] = [number(point.peak_memory_mib) for point in points]
    else:
        columns["95% interval"] = [interval(point) for point in points]
        columns["Check"] = [check_word(point.check) for point in points]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
