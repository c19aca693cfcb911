"""Choose the one schedule that stands for a run in a list or a comparison."""

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from .speedup import MIN_SCRIPT_SPEEDUP, best, clearly_wins, has_replays, replayed_result, training_speedup


def best_choice(run: Run) -> ScheduleResult | None:
    """Return the fastest result that passed its check, or None if none did.

    That is serial, unless another schedule beats it beyond noise. Unlike `speedup.best`, it may be eager.
    """
    if run.training:
        return replayed_result(run) if has_replays(run) else run.result(EAGER)
    serial = run.baseline
    if not (serial and serial.speedup and not serial.failed_check):
        passed = [result for result in run.results if not result.failed_check]
        return min(passed, key=lambda result: result.step_ms, default=None)
    eager, parallel = run.result(EAGER), best(run)
    fastest = parallel if parallel and clearly_wins(run, parallel) else serial
    if eager is None:
        return fastest
    if run.profiled:
        return fastest if (speedup_over_eager(run, fastest) or 0.0) >= MIN_SCRIPT_SPEEDUP else eager
    return eager if clearly_wins(run, eager) and eager.step_ms < fastest.step_ms else fastest


def speedup_over_eager(run: Run, result: ScheduleResult) -> float | None:
    """Return a result's speedup over plain PyTorch, or over a profiled script without its wait for data."""
    if run.training:
        return training_speedup(run)
    eager = run.result(EAGER)
    if eager is None or result.speedup is None:
        return None
    if result.schedule == EAGER:
        return 1.0
    wait_ms = (eager.data_wait_ms or 0.0) if run.profiled else 0.0
    return (eager.step_ms - wait_ms) / result.step_ms
