"""Decide which schedule won, by how much, and how much of the speedup comes from overlap."""

import math
from dataclasses import dataclass

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import BASELINE, EAGER, FUSED
from .figures import three_digits
from .overlap import overlap_of

MIN_SCRIPT_SPEEDUP = 1.05  # A script's steps are not timed in paired rounds, so a smaller gain may be noise.
_NOTABLE_WAIT_SHARE = 0.25


@dataclass(frozen=True)
class Factors:
    """Ratios of step times. Their product is the speedup over eager; that of the last two, over serial."""

    launch: float | None  # Eager's time, minus any wait for data, divided by serial's.
    rewrites: float | None  # Serial's time divided by this schedule's on one lane. It includes fusion's gain.
    overlap: float | None  # This schedule's time on one lane divided by its time on all lanes.


def factors(run: Run, result: ScheduleResult) -> Factors:
    """Split a result's speedup into its causes."""
    eager, serial = run.result(EAGER), run.baseline
    one_lane_ms = result.one_lane_step_ms
    if result.schedule == EAGER or serial is None or result.speedup is None:
        return Factors(launch=None, rewrites=None, overlap=None)
    wait_ms = (eager.data_wait_ms or 0.0) if eager and run.profiled else 0.0
    return Factors(
        launch=(eager.step_ms - wait_ms) / serial.step_ms if eager else None,
        rewrites=serial.step_ms / one_lane_ms if one_lane_ms else None,
        overlap=one_lane_ms / result.step_ms if one_lane_ms else None,
    )


def title_of(result: ScheduleResult) -> str:
    """Return the schedule's name, with "(fused)" or "(unfused)" added where the name alone would mislead."""
    if result.fusion_note:
        return f"{result.schedule} (unfused)"
    return f"{result.schedule} (fused)" if result.fused and FUSED not in result.spec else result.schedule


def challengers(run: Run) -> list[ScheduleResult]:
    """Return the results other than eager and serial."""
    return [result for result in run.results if result.schedule not in (EAGER, BASELINE)]


def is_serial(result: ScheduleResult) -> bool:
    """Return whether the result ran serial. auto may choose it, and then any difference from serial is noise."""
    return BASELINE in result.effective_spec


def best(run: Run) -> ScheduleResult | None:
    """Return the fastest parallel schedule that passed its check."""
    valid = [
        result for result in challengers(run) if not result.failed_check and result.speedup and not is_serial(result)
    ]
    return min(valid, key=lambda result: result.step_ms, default=None)


def speedup_range(run: Run, result: ScheduleResult) -> tuple[float, float] | None:
    """Return a measured speedup's confidence interval, or the range of a predicted one's typical error."""
    if run.predicted and result.speedup:
        factor = 1.0 if result.schedule == BASELINE else 1 + run.predicted.speedup_error.median
        return result.speedup / factor, result.speedup * factor
    return result.speedup_interval


def noise_name(run: Run) -> str:
    """Return what makes the run's figures uncertain, for a phrase such as "within noise"."""
    return "the prediction's error" if run.predicted else "noise"


def clearly_wins(run: Run, result: ScheduleResult) -> bool:
    """Return whether the result is faster than serial by more than the noise."""
    bounds = speedup_range(run, result)
    return bounds is not None and bounds[0] > 1 and not is_serial(result)


def clearly_faster(run: Run, result: ScheduleResult, other: ScheduleResult) -> bool:
    """Return whether the range of `result`'s speedup lies wholly above that of `other`."""
    bounds, other_bounds = speedup_range(run, result), speedup_range(run, other)
    return bool(bounds and other_bounds and bounds[0] > other_bounds[1])


def noise(run: Run, result: ScheduleResult) -> float:
    """Return the factor by which the result's speedup may be off: 1.02 for ±2%, or infinity if that is unknown."""
    low, high = speedup_range(run, result) or (0.0, 0.0)
    return math.sqrt(high / low) if 0 < low <= high else math.inf


def reasons_to_distrust(run: Run) -> list[str]:
    """Return the reasons to distrust a run's figures: a status other than "complete", and "disturbed"."""
    reasons: list[str] = []
    if run.status != "complete":
        reasons.append(run.status)
    if run.disturbed:
        reasons.append("disturbed")
    return reasons


def clear_winner(run: Run) -> ScheduleResult | None:
    """Return the fastest parallel schedule, if it beats serial beyond noise in a run that can be trusted."""
    fastest = best(run)
    return fastest if fastest and clearly_wins(run, fastest) and not reasons_to_distrust(run) else None


def clearly_loses(run: Run, result: ScheduleResult) -> bool:
    """Return whether the result is slower than serial by more than the noise."""
    bounds = speedup_range(run, result)
    return bounds is not None and bounds[1] < 1


def verdict(run: Run) -> str:
    """Return a run's one-sentence headline, which claims no more than was measured."""
    if run.predicted:
        return _predicted_verdict(run)
    if run.training:
        return _training_verdict(run)
    serial, winner = run.baseline, best(run)
    if failed := [result.schedule for result in run.results if result.failed_check]:
        return f"The numerical check failed for {' and '.join(failed)}, so do not rely on this run's speedups."
    if serial is None and (eager := run.result(EAGER)) and eager.rounds_ms:
        name = "the script itself" if run.profiled else EAGER
        return f"Only {name} could run, at {three_digits(eager.step_ms)} ms per step, so there is no speedup to show."
    if serial is None or serial.speedup is None:
        return "This run ended before its schedules were timed side by side."
    eager = run.result(EAGER)
    if eager and run.profiled:
        return _script_verdict(eager, clear_winner(run) or serial, disturbed=run.disturbed)
    if winner is None or winner.speedup is None:
        others = "auto found nothing faster" if challengers(run) else "no parallel schedule ran beside it"
        return f"{BASELINE} takes {three_digits(serial.step_ms)} ms per step; {others}."
    times = f"{three_digits(winner.step_ms)} ms per step against {three_digits(serial.step_ms)} ms"
    if clearly_wins(run, winner) and run.disturbed:
        return f"No verdict: {title_of(winner)} took {times}, but on a busy machine, which slows {BASELINE} most."
    if clearly_wins(run, winner):
        caveat = "" if winner.same_maths else ", but changes the result"
        return f"{title_of(winner)} trains {winner.speedup:.2f}× as fast as {BASELINE}{caveat}: {times}."
    if eager and eager.step_ms < min(serial.step_ms, winner.step_ms):
        closest = min(serial, winner, key=lambda result: result.step_ms)
        return (
            f"No schedule beats {EAGER} here: it takes {three_digits(eager.step_ms)} ms per step, "
            f"and the next, {title_of(closest)}, takes {three_digits(closest.step_ms)} ms."
        )
    if clearly_loses(run, winner):
        speed = f"runs at {winner.speedup:.2f}×"
        return f"No parallel schedule beats {BASELINE}: the best, {title_of(winner)}, {speed}, {times}."
    return f"No schedule beats {BASELINE} beyond noise: the best, {title_of(winner)}, takes {times}."


def _predicted_verdict(run: Run) -> str:
    serial, winner = run.baseline, best(run)
    if serial is None:
        return "Nothing could be predicted."
    if winner is None or winner.speedup is None:
        return f"{BASELINE} is predicted to take about {three_digits(serial.step_ms)} ms per step."
    times = f"about {three_digits(winner.step_ms)} ms per step against {three_digits(serial.step_ms)} ms"
    if clearly_wins(run, winner):
        caveat = "" if winner.same_maths else ", but changes the result"
        return f"{winner.schedule} is predicted to train {winner.speedup:.2f}× as fast as {BASELINE}{caveat}: {times}."
    margin = "" if winner.speedup <= 1 else " by more than the prediction's error"
    return (
        f"No schedule is predicted to beat {BASELINE}{margin}: "
        f"the best, {winner.schedule}, runs at {winner.speedup:.2f}×, {times}."
    )


def _script_verdict(script: ScheduleResult, fastest: ScheduleResult, *, disturbed: bool) -> str:
    """Compare with the script's own step, without its wait for data, which no schedule includes."""
    script_ms = script.step_ms - (script.data_wait_ms or 0.0)
    times = f"{three_digits(fastest.step_ms)} ms per step against the script's {three_digits(script_ms)} ms"
    if script.data_wait_ms:
        times += f", apart from {three_digits(script.data_wait_ms)} ms of waiting for data"
    if disturbed:
        return f"No verdict, as the machine was busy: {title_of(fastest)} took {times}."
    if script_ms < fastest.step_ms * MIN_SCRIPT_SPEEDUP:
        return f"No schedule is clearly faster: the best, {title_of(fastest)}, takes {times}."
    return f"{title_of(fastest)} runs the step {script_ms / fastest.step_ms:.2f}× as fast: {times}."


def replayed_result(run: Run) -> ScheduleResult | None:
    """Of a Run that `train` saved, return the timing of the steps after Lanework had set up whatever it could."""
    return next((result for result in run.results if result.schedule != EAGER), None)


def has_replays(run: Run) -> bool:
    """Return whether `train` replayed a module. What an optimizer's replay gains is within the noise of its timing."""
    return bool(run.training and run.training.replayed_passes)


def why_no_training_speedup(run: Run) -> str | None:
    """Return a sentence on why the step times from before and after `train`'s replays cannot be compared."""
    before, after = run.result(EAGER), replayed_result(run)
    if not has_replays(run):
        return "No module was replayed"
    if not (before and after):
        return "The script ended before it had been timed both without and with replays"
    if len(before.rounds_ms) < 2:
        return "Too few steps ran without replays to compare with"
    if len(after.rounds_ms) < 2:
        return "Too few steady steps ran with replays to compare"
    # Workers that keep up with slow steps may not keep up with fast ones, but that would not make a step slower.
    added_wait_ms = (after.data_wait_ms or 0.0) - (before.data_wait_ms or 0.0)
    if after.step_ms > before.step_ms and added_wait_ms > _NOTABLE_WAIT_SHARE * after.step_ms:
        return "The DataLoader had read ahead for the first steps, so those cannot be compared with the later ones"
    return None


def training_speedup(run: Run) -> float | None:
    """Return how much faster a script's steps were with `train`'s replays, if that was measured."""
    before, after = run.result(EAGER), replayed_result(run)
    return before.step_ms / after.step_ms if before and after and not why_no_training_speedup(run) else None


def _training_verdict(run: Run) -> str:
    before, after, speedup = run.result(EAGER), replayed_result(run), training_speedup(run)
    if not (before and after and speedup):
        timed = after or before
        figure = f": {three_digits(timed.step_ms)} ms per step" if timed else ""
        return f"{why_no_training_speedup(run)}{figure}."
    times = f"{three_digits(after.step_ms)} ms per step against the script's own {three_digits(before.step_ms)} ms"
    if speedup < MIN_SCRIPT_SPEEDUP:
        return f"Steps ran no faster with replays: {times}."
    assert run.training
    lost_s = run.training.setup_s - run.training.steps * (before.step_ms - after.step_ms) / 1e3
    overall = f", but set-up made this run about {three_digits(lost_s)} s slower overall" if lost_s > 0 else ""
    return f"Steps ran {speedup:.2f}× as fast with replays{overall}: {times}."


def samples_per_second(run: Run, result: ScheduleResult) -> float:
    return run.settings.batch / result.step_ms * 1e3


def matched_share(result: ScheduleResult) -> float | None:
    """Return the share of traced kernels whose layer and lane are known."""
    if not result.timeline:
        return None
    return sum(kernel.lane is not None for kernel in result.timeline) / len(result.timeline)


def traced_over_untraced(result: ScheduleResult) -> float | None:
    """Return the timeline's length divided by the step's time, which shows how much tracing distorts it."""
    return overlap_of(result.timeline).span_us / 1e3 / result.step_ms if result.timeline else None
