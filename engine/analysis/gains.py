"""Follow a run's step time from eager to serial to its fastest schedule, and say why it changed."""

from dataclasses import dataclass

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import BASELINE, EAGER, OWN_KERNELS
from .figures import count, in_prose
from .paths import critical_path_of
from .speedup import (
    best,
    challengers,
    clearly_loses,
    clearly_wins,
    factors,
    replayed_result,
    title_of,
    training_speedup,
)

_MIN_NOTABLE_RATIO = 1.05
_FULL_SM_ACTIVITY_PERCENT = 80
_MIN_USEFUL_PARALLELISM = 1.2


@dataclass(frozen=True)
class GainStage:
    """One step time on the way from eager to the fastest schedule."""

    title: str
    schedule: str
    step_ms: float
    gain: float | None = None  # The previous stage's time divided by this one's. None if it cannot be trusted.
    source: str = ""  # What this stage changes, such as "overlap".


def gain_stages(run: Run) -> list[GainStage]:
    """Return eager, serial and the fastest parallel schedule, as far as they were timed side by side.

    If that schedule's rewrites matter by themselves, its time on one lane is a stage too. A profiled script's own time
    leaves out its wait for data, as the replays do.
    """
    eager, serial, fastest = run.result(EAGER), run.baseline, best(run)
    if eager and (gain := training_speedup(run)) and (after := replayed_result(run)):
        before = GainStage("the script", EAGER, eager.step_ms)
        return [before, GainStage("with replays", after.schedule, after.step_ms, gain, "replays")]
    if not (serial and serial.speedup and not serial.failed_check):
        return []
    stages: list[GainStage] = []

    def add(title: str, schedule: str, step_ms: float, source: str) -> None:
        gain = stages[-1].step_ms / step_ms if stages and not run.disturbed else None
        stages.append(GainStage(title, schedule, step_ms, gain, source))

    if eager and (launch := factors(run, serial).launch) and launch > 0:
        add("the script" if run.profiled else EAGER, EAGER, launch * serial.step_ms, source="")
    add(BASELINE, BASELINE, serial.step_ms, "removing launch overhead")
    if fastest:
        one_lane_ms = fastest.one_lane_step_ms
        source = "overlap" if one_lane_ms else "rewrites and overlap"
        if one_lane_ms and _is_notable(serial.step_ms / one_lane_ms):
            title = f"{title_of(fastest)} on {_lanes(run, fastest, 1)}"
            add(title, fastest.schedule, one_lane_ms, rewrites_of(fastest))
        add(title_of(fastest), fastest.schedule, fastest.step_ms, source)
    return stages


def rewrites_of(result: ScheduleResult) -> str:
    """Name what a schedule changes in the step, apart from overlap."""
    spec = result.effective_spec
    if result.fused:
        return "fusion"
    if OWN_KERNELS in spec:
        return "Lanework's own kernels"
    if spec.splits_batch_by and result.fragments > 1:
        return "splitting the batch"
    return "splitting layers" if "intra-layer" in spec else "rewrites"


def cause_of(run: Run) -> str:
    """Return the reason for a run's verdict, in a sentence or two that its own figures support."""
    eager, serial, fastest = run.result(EAGER), run.baseline, best(run)
    for result in run.results:
        if result.check and not result.check.passed:
            return f"{result.schedule} did not compute what {result.check.reference} computes."
    if serial is None and run.predicted:
        return "A prediction starts from a recording of the step, and this step could not be recorded."
    if serial is None and eager and eager.rounds_ms:
        return "Every other schedule replays a recording of the step, and this step could not be replayed."
    if serial is None or serial.speedup is None:
        finished = in_prose(result.schedule for result in run.results) or "no schedule"
        return f"Speedups come from timing all schedules together, at the end. By then, {finished} had finished."
    if run.disturbed and fastest and clearly_wins(run, fastest):
        return "Other programs used cores that the timing needed, and they slow some schedules more than others."

    if fastest is None:
        cause = _why_serial(run)
    elif clearly_wins(run, fastest):
        cause = _why_it_won(run, serial, fastest)
    else:
        cause = _why_it_did_not_win(run, serial, fastest)
    if fastest and fastest.search:
        tried = count(len(fastest.search.attempts), "schedule")
        cause = f"{cause} auto tried {tried}, and chose {fastest.search.chosen}."
    if eager and eager.step_ms < min(serial.step_ms, (fastest or serial).step_ms):
        cause += " Replay gains nothing either, as plain PyTorch (eager) has little launch overhead here."
    return cause


def _why_serial(run: Run) -> str:
    """Explain a run in which no parallel schedule was timed."""
    assert run.baseline
    sentences = []
    launch = factors(run, run.baseline).launch
    if launch and launch > _MIN_NOTABLE_RATIO:
        sentences.append(f"serial replays the step without Python, which makes it {launch:.2f}× as fast as eager.")
    if challengers(run):
        sentences.append("No parallel schedule that auto tried was faster than serial, so it kept serial.")
    else:
        sentences.append("Nothing overlaps under serial, so this run does not show what overlap would gain.")
    return " ".join(sentences)


def _why_it_won(run: Run, serial: ScheduleResult, winner: ScheduleResult) -> str:
    gains = factors(run, winner)
    title, lanes = title_of(winner), _lanes(run, winner, winner.lanes)
    if gains.rewrites and gains.overlap and gains.rewrites > gains.overlap:
        fewer = ""
        if serial.timeline and winner.timeline and len(winner.timeline) < len(serial.timeline):
            fewer = f": the step has {len(winner.timeline):,} kernels instead of {len(serial.timeline):,}"
        return (
            f"Most of the gain, {gains.rewrites:.2f}×, comes from {rewrites_of(winner)}{fewer}. "
            f"Overlap on {lanes} gives {gains.overlap:.2f}×."
        )
    if run.device.type == "cpu":
        return (
            f"{title} gives each of {lanes} work of its own, which uses the cores better than serial does by "
            "spreading every operation over all of them."
        )
    before, after = serial.nvml.sm_activity_percent, winner.nvml.sm_activity_percent
    if before and after and round(after) > round(before):
        cause = (
            f"Run one at a time, this network's kernels keep {before:.0f}% of the GPU's SMs busy. "
            f"{title} runs independent kernels side by side on {lanes}, and keeps {after:.0f}% busy."
        )
    else:
        cause = f"serial runs one kernel at a time. {title} runs independent kernels side by side on {lanes}"
        cause += f", two or more at once {winner.overlap_share:.0%} of the time." if winner.overlap_share else "."
    if gains.rewrites and gains.rewrites > _MIN_NOTABLE_RATIO:
        cause += f" Another {gains.rewrites:.2f}× comes from {rewrites_of(winner)}."
    return cause


def _why_it_did_not_win(run: Run, serial: ScheduleResult, result: ScheduleResult) -> str:
    gains = factors(run, result)
    cores = run.device.cores or 1
    if run.device.type == "cpu" and not result.processes:
        if cores == 1:
            return "This run had one CPU core, so threads can only take turns. Overlap needs a GPU, or more cores."
        return (
            f"On a CPU, serial already spreads each operation over all {cores} cores. Operations that run side by "
            "side only share the same cores."
        )
    if run.predicted and (result.speedup or 0) > 1:
        return "The two step times differ by less than the prediction's typical error."
    if gains.rewrites and gains.overlap and gains.rewrites * _MIN_NOTABLE_RATIO < 1:
        recovered = f"only {gains.overlap:.2f}×" if gains.overlap > 1 else "nothing"
        return (
            f"After {rewrites_of(result)}, the step takes {1 / gains.rewrites:.2f}× as long on "
            f"{_lanes(run, result, 1)}. Overlap on {_lanes(run, result, result.lanes)} wins back {recovered}."
        )
    activity = serial.nvml.sm_activity_percent
    if activity and activity >= _FULL_SM_ACTIVITY_PERCENT:
        return (
            f"Even one at a time, the kernels keep {activity:.0f}% of the GPU's SMs busy, so little fits beside them."
        )
    path = critical_path_of(result.operations)
    if path.work_us and path.parallelism < _MIN_USEFUL_PARALLELISM:
        return f"{1 / path.parallelism:.0%} of the work is on the critical path, where each operation needs the last."
    if run.predicted or clearly_loses(run, result):
        return f"Spreading the step over {_lanes(run, result, result.lanes)} costs more than the overlap saves."
    return "The two step times differ by less than they vary from one timing round to the next."


def _is_notable(ratio: float) -> bool:
    return max(ratio, 1 / ratio) > _MIN_NOTABLE_RATIO


def _lanes(run: Run, result: ScheduleResult, number: int) -> str:
    if result.processes:
        return "1 process" if number == 1 else f"{number} processes"
    return count(number, "stream" if run.device.type == "cuda" else "thread")
