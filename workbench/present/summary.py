"""A run's summary: the question, the answer, its cause and the next step. Compare and the reports open with it."""

from dataclasses import dataclass

from lanework.engine.analysis import speedup
from lanework.engine.analysis.figures import in_prose, three_digits
from lanework.engine.analysis.gains import GainStage, cause_of, gain_stages
from lanework.engine.analysis.script_gain import loop_speedups, predicted_train_speedup
from lanework.engine.analysis.script_parts import faster_schedule, step_parts
from lanework.engine.analysis.script_training import further_gains, replayed_share, setup_cost
from lanework.engine.runs.run import Run, TrainingFacts
from lanework.engine.spec.schedules import AUTO, BRANCH_PARALLEL, EAGER

from . import wording
from .actions import (
    MEASURE_PREDICTION,
    PREDICT_RUN,
    RUN_AGAIN,
    Action,
    FillForm,
    OpenPage,
    OpenRecordedRun,
    ShowSection,
)

WHAT_LANEWORK_DOES = "Lanework speeds up PyTorch training by running the GPU's small jobs side by side."
_PROFILE_AGAIN = OpenPage("Profile it again", "Profile a script")


@dataclass(frozen=True)
class NextStep:
    """Advice that reads well by itself, and the button that follows it on a page."""

    text: str
    action: Action | None = None


@dataclass(frozen=True)
class RunSummary:
    question: str
    verdict: str
    cause_heading: str
    cause: str
    stages: list[GainStage]  # For charts.bars.gain_bars. It is empty if no schedules were timed side by side.
    next_step: NextStep


def summarize(run: Run, *, recorded: bool = False, has_gpu: bool = False) -> RunSummary:
    """Return the summary of any run. `recorded` is true for one that ships with Lanework."""
    if run.training:
        return _training_summary(run, run.training)
    script_cause = _script_cause(run)
    if run.predicted:
        next_step = _predicted_next_step(run, has_gpu)
    else:
        next_step = _script_next_step(run) if run.profiled else _next_step(run, recorded)
    return RunSummary(
        question=_question(run),
        verdict=speedup.verdict(run),
        cause_heading="Where the time goes" if script_cause else "Why",
        cause=script_cause or cause_of(run),
        stages=gain_stages(run),
        next_step=next_step,
    )


def _training_summary(run: Run, facts: TrainingFacts) -> RunSummary:
    if facts.lines_to_change:
        next_step = NextStep("Change the lines that are listed, to replay more.", ShowSection("See the lines", "lines"))
    else:
        last_percent = "For the last few percent, wrap the whole step in Lanework's accelerate()."
        next_step = NextStep(next(further_gains(run), last_percent), ShowSection("See what was replayed", "replayed"))
    return RunSummary(
        question=f"How much faster did {wording.network_name(run.network)} train on {_device_name(run)}?",
        verdict=speedup.verdict(run),
        cause_heading="What Lanework did",
        cause=f"{replayed_share(facts)} {setup_cost(run)}",
        stages=gain_stages(run),
        next_step=next_step,
    )


def _device_name(run: Run) -> str:
    return run.device.name if run.device.type == "cuda" else "a CPU"


def _question(run: Run) -> str:
    network = wording.network_name(run.network)
    device = _device_name(run)
    if run.profiled:
        return f"How much faster could {network} train on {device}?"
    if run.predicted:
        return f"Would {network} train faster on {device} if its kernels ran side by side?"
    return f"Does {network} train faster on {device} when its {wording.work_noun(run)} run side by side?"


def _script_cause(run: Run) -> str | None:
    parts = step_parts(run)
    if not parts or any(result.failed_check for result in run.results):
        return None
    largest = max(parts, key=lambda part: part.time_ms)
    return (
        f"The largest part of the script's step is {largest.description}: {three_digits(largest.time_ms)} ms of "
        f"{three_digits(sum(part.time_ms for part in parts))} ms, or {largest.share:.0%}."
        f"{_whole_loop_prediction(run)}"
    )


def _whole_loop_prediction(run: Run) -> str:
    """Return a sentence on what the loop would gain with its data and its other code, which the verdict leaves out."""
    script, serial = run.result(EAGER), run.baseline
    if not (run.script and script and serial) or run.disturbed:
        return ""
    lowest, highest = loop_speedups(script, speedup.clear_winner(run) or serial, run.script.split)
    if highest <= 1:
        return ""
    speedups = " to ".join(dict.fromkeys(map(wording.times, (lowest, highest))))
    return f" With its data and its other code, the whole loop is predicted to run {speedups} as fast."


def _script_next_step(run: Run) -> NextStep:
    if any(result.failed_check for result in run.results):
        return NextStep("Do not use a schedule that failed its check.", ShowSection("See the check", "training"))
    parts = step_parts(run)
    if not (run.script and parts):
        return NextStep("Profile the script again, to see where its step's time goes.", _PROFILE_AGAIN)
    if run.disturbed:
        return NextStep("Close other programs, and profile the script again.", _PROFILE_AGAIN)
    gain = predicted_train_speedup(run) or 0.0
    if gain >= speedup.MIN_SCRIPT_SPEEDUP:
        text = f"Run the script, unchanged, with lanework train. It is predicted to be {wording.times(gain)} as fast."
        return NextStep(text, ShowSection("Get the command", "train"))
    largest = max(parts, key=lambda part: part.time_ms)
    is_shortened_by_replay = largest.kind == "launches" or (largest.kind == "device" and faster_schedule(run))
    if run.script.lines_to_change and (is_shortened_by_replay or largest.kind == "network"):
        return NextStep(largest.advice, ShowSection("See the lines to change", "lines"))
    if is_shortened_by_replay:
        return NextStep(largest.advice, ShowSection("Get the code", "code"))
    return NextStep(largest.advice, _PROFILE_AGAIN)


def _predicted_next_step(run: Run, has_gpu: bool) -> NextStep:
    if run.status != "complete":
        return NextStep("Fix the cause of the failure, and predict it again.")
    if has_gpu:
        return NextStep("Train it on this machine's GPU, and see the two side by side.", MEASURE_PREDICTION)
    if run.sweeps:
        return _sweep_next_step(run)
    text = "Confirm this on a GPU before you rely on it. Until then, see what another batch or more streams would do."
    return NextStep(text, OpenPage("Ask what if", "What if"))


def _sweep_next_step(run: Run) -> NextStep:
    text = f"See how the step time changes with {in_prose(wording.swept_name(run, sweep) for sweep in run.sweeps)}."
    return NextStep(text, ShowSection("See the sweep", "techniques"))


def _next_step(run: Run, recorded: bool) -> NextStep:
    run_again = None if run.wrapped else RUN_AGAIN
    eager, serial = run.result(EAGER), run.baseline
    if any(result.failed_check for result in run.results):
        return NextStep("Do not use a schedule that failed its check.", ShowSection("See the check", "training"))
    if serial is None and eager and eager.rounds_ms:
        text = "Change the code that the error names, so that the step can be replayed, and run it again."
        return NextStep(text, run_again)
    if run.status == "failed":
        return NextStep("Fix the cause of the failure, and run it again.", run_again)
    if run.status != "complete" or serial is None:
        return NextStep("Run it again, to the end.", run_again)
    if run.disturbed:
        return NextStep("Close other programs, and run it again.", run_again)
    if run.sweeps:
        return _sweep_next_step(run)
    if recorded:
        text = "This is a recorded example. The gain depends on the network."
        return NextStep(text, OpenPage("Try your own network", "Open a network"))
    if winner := speedup.clear_winner(run):
        if run.wrapped:
            return NextStep(f"Keep {winner.schedule} for this step.", ShowSection("See what limits it", "diagnosis"))
        if winner.effective_spec.splits_batch_by:
            text = f"Check that the network still learns as well under {winner.schedule}, which splits the batch."
            return NextStep(text, ShowSection("See the losses", "training"))
        text = "Speed up your own training script, unchanged, with lanework train."
        return NextStep(text, ShowSection("Get the code", "code"))
    return _next_step_without_winner(run)


def _next_step_without_winner(run: Run) -> NextStep:
    schedules = run.settings.schedules
    if not (speedup.challengers(run) or run.wrapped):
        action = FillForm(f"Add {BRANCH_PARALLEL}", {"schedules": (*schedules, BRANCH_PARALLEL)})
        return NextStep(f"Compare serial with {BRANCH_PARALLEL}, which overlaps independent work.", action)
    if run.device.type == "cpu":
        text = "Try it on a GPU. Overlap pays there, as one small kernel leaves most of the device idle."
        return NextStep(text, OpenRecordedRun("See a run on a GPU") if run.wrapped else PREDICT_RUN)
    if not (run.wrapped or any(result.search for result in run.results)):
        action = FillForm(f"Add {AUTO}", {"schedules": (*schedules, AUTO)})
        return NextStep(f"Let {AUTO} search for a schedule that suits this network.", action)
    if not (run.wrapped or run.settings.fuse):
        return NextStep(
            "Try fusion, which leaves the GPU less to do.", FillForm("Turn on Fuse kernels", {"fuse": True})
        )
    return NextStep("Keep serial for this network.", ShowSection("See what limits it", "diagnosis"))
