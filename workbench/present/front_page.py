"""Page 1 of a report: a summary for someone who will read nothing else, and who may not know what a kernel is."""

from dataclasses import dataclass
from textwrap import shorten

from lanework.engine.analysis.best_choice import best_choice, speedup_over_eager
from lanework.engine.analysis.figures import count, in_prose
from lanework.engine.analysis.script_parts import step_parts
from lanework.engine.analysis.speedup import best, reasons_to_distrust, samples_per_second, title_of
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.schedules import BASELINE, EAGER

from . import wording
from .caveats import run_caveats
from .charts.bars import gain_bars
from .notices import notices_of
from .render import render
from .schedule_cards import describe
from .summary import WHAT_LANEWORK_DOES, summarize

# These keep the summary to one sheet of paper. The evidence that follows has every caveat in full.
_MAX_CAVEATS = 3
_MAX_CAVEAT_LENGTH = 210
_STAGE_HEIGHT_PX = 54
_AXIS_HEIGHT_PX = 44
_SOFTWARE = {"torch": "PyTorch", "cuda": "CUDA"}


@dataclass(frozen=True)
class KeyFigure:
    value: str
    meaning: str


def front_page_html(run: Run) -> str:
    """Return the HTML of a report's first page."""
    summary = summarize(run)
    parts = step_parts(run)
    chart = None
    if len(summary.stages) > 1 and not parts:
        chart = gain_bars(run, summary.stages)
        chart.update_layout(height=_AXIS_HEIGHT_PX + _STAGE_HEIGHT_PX * len(summary.stages))
    shown = run.model_copy(update={"results": _results_shown(run)})
    return render(
        "front_page",
        run=run,
        shown=shown,
        summary=summary,
        key_figures=_key_figures(run),
        chart=chart,
        step_parts=parts,
        caveats=_caveats(shown),
        terms=_terms(run),
        facts=_facts(run),
        what_lanework_does=WHAT_LANEWORK_DOES,
    )


def _key_figures(run: Run) -> list[KeyFigure]:
    """Return the figures of the best schedule. A run that cannot be trusted gets none."""
    choice = best_choice(run)
    if choice is None or reasons_to_distrust(run) or any(result.failed_check for result in run.results):
        return []
    name = "replays" if run.training else title_of(choice)
    if run.is_script and choice.schedule == EAGER:
        name = "the script"
    about, predicted = ("≈ ", ", predicted") if run.predicted else ("", "")
    figures = [KeyFigure(wording.step_time(run, choice.step_ms), f"per step, with {name}{predicted}")]
    if choice.schedule != EAGER and (gain := speedup_over_eager(run, choice)):
        reference = "the script, apart from loading data" if run.profiled else "plain PyTorch"
        if run.training:
            reference = "the script without them"
        figures.append(KeyFigure(f"{wording.number(gain)}×", f"the speed of {reference}"))
    if run.is_script:  # A profile leaves out loading the data, and `train` only guesses the batch.
        return figures
    if choice.schedule != BASELINE and choice.speedup:
        figures.append(KeyFigure(about + wording.times(choice.speedup), f"the speed of serial{predicted}"))
    rate = wording.number(samples_per_second(run, choice))
    return [*figures, KeyFigure(about + rate, f"{wording.samples_noun(run)} per second{predicted}")]


def _results_shown(run: Run) -> list[ScheduleResult]:
    """Return the results that the page speaks of. A caveat about any other would only puzzle its reader."""
    fastest = best(run)
    return [
        result
        for result in run.results
        if result.schedule in (EAGER, BASELINE) or result is fastest or result.failed_check
    ]


def _caveats(run: Run) -> list[str]:
    caveats = run_caveats(run)
    if not run.disturbed:  # Otherwise the caveats already speak of the busy machine.
        caveats += notices_of(run).problems
    shown = [shorten(caveat, _MAX_CAVEAT_LENGTH, placeholder=" …") for caveat in caveats[:_MAX_CAVEATS]]
    if left_out := len(caveats) - len(shown):
        shown.append(f"The details give {count(left_out, 'more caveat')}.")
    return shown


def _terms(run: Run) -> list[tuple[str, str]]:
    """Define the words that the verdict, the chart and the cause use."""
    on_cpu = run.device.type == "cpu"
    terms = [("step", "One round of training, on one batch. A schedule is a way to order a step's work.")]
    if not on_cpu:
        definition = "A kernel is one job for the GPU, a stream is a queue of them, and SMs are the GPU's processors."
        terms.append(("kernel, stream", definition))
    for result in (None if run.is_script else run.result(EAGER), run.baseline, best(run)):
        if result is None:
            continue
        spec = result.effective_spec.known
        if spec.modifiers and str(spec.base) not in dict(terms):  # Its description refers to its base schedule.
            terms.append((str(spec.base), describe(spec.base, on_cpu=on_cpu)))
        terms.append((result.schedule, describe(spec, on_cpu=on_cpu)))
    return terms


def _facts(run: Run) -> list[tuple[str, str]]:
    software = [f"{title} {run.versions[key]}" for key, title in _SOFTWARE.items() if key in run.versions]
    network = f"{wording.network_name(run.network)}, {count(run.workload.parameters, 'parameter')}"
    hardware = wording.hardware(run)
    facts = [
        ("Predicted for", hardware) if run.predicted else ("Hardware", ", ".join([hardware, *software])),
        ("Script" if run.is_script else "Network", f"{network}; {wording.setup(run)}"),
    ]
    if run.baseline and run.baseline.rounds_ms:
        timing = f"Measured over {count(len(run.baseline.rounds_ms), 'round')}, in which the schedules took turns."
        fastest = best(run)
        if fastest and fastest.speedup_interval and not run.disturbed:
            speed = f"{wording.interval(fastest)}× the speed of serial"
            timing += f" With 95% confidence, {fastest.schedule} runs at {speed}."
        facts.append(("Timing", timing))
    if run.predicted:
        facts.append(("Method", "A cost model and a simulator. Nothing was trained, timed or checked."))
    if check := _check_outcome(run):
        facts.append(("Correctness", check))
    return facts


def _check_outcome(run: Run) -> str | None:
    shown = [result for result in _results_shown(run) if result.schedule != EAGER]
    checks = [result.check for result in shown if result.check]
    if not checks:
        return None
    if failed := [result.schedule for result in shown if result.failed_check]:
        return f"{in_prose(failed)} did not compute the right numbers."
    closeness = "bit for bit" if all(check.bit_identical for check in checks) else "within rounding"
    if len({check.reference for check in checks}) == 1 and all(result.same_maths for result in shown):
        return f"Each schedule above computes the same numbers as {checks[0].reference}, {closeness}."
    return f"Each schedule above passed its numerical check, {closeness}. The details say against what."
