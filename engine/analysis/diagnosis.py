"""What limits a run's step, how far the step is from that limit, and what to try next.

A cause is named only if what points to it is larger than the run's noise.
"""

from itertools import islice

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from ..spec.settings import MAX_LANES
from .figures import three_digits
from .finding import Finding
from .overlap import overlap_of
from .paths import CriticalPath, critical_path_of
from .simulator import can_replan, can_simulate, full_gpu_us, simulate, step_of, with_lanes
from .speedup import best, challengers, clearly_loses, clearly_wins, factors, noise
from .technique_findings import technique_findings
from .unreplayed import eager_findings

_LAUNCH_BOUND = 1.25  # Eager over serial.
_NEAR_BOUND = 1.25
_WORTH_TRYING = 1.05
_SIMULATORS_ERROR = 1.1  # A smaller predicted gain may be no gain.
_BOUNDS_ERROR = 1.03  # The two bounds come from different instruments.
_LAYERS_NAMED = 3


def diagnose(run: Run) -> list[Finding]:
    if run.disturbed:
        text = "Other programs took cores that the timing needed, and they slow some schedules more than others."
        return [Finding("No diagnosis: the machine was busy", text, "Close them, and run again."), *eager_findings(run)]
    findings = [_launch_bound(run), *eager_findings(run)]
    if (leader := best(run)) and leader.operations and not leader.processes:
        path = critical_path_of(leader.operations)
        limit = _gpu_limit if run.device.type == "cuda" else _cpu_limit
        findings.append(_within_noise(run, leader) or limit(run, leader, path))
    findings += [_costly_fragments(run, result) for result in challengers(run) if len(result.spec.words) == 1]
    findings += technique_findings(run)
    return [finding for finding in findings if finding]


def _launch_bound(run: Run) -> Finding | None:
    eager, serial = run.result(EAGER), run.baseline
    if not (eager and serial and eager.speedup) or eager.step_ms < max(_LAUNCH_BOUND, noise(eager)) * serial.step_ms:
        return None
    gain = eager.step_ms / serial.step_ms
    return Finding(
        "Eager is launch-bound",
        f"The same kernels take {three_digits(eager.step_ms)} ms launched one by one from Python and "
        f"{three_digits(serial.step_ms)} ms "
        f"replayed. That {gain:.2f}× is not overlap, and no speedup here includes it.",
        "Capture the step in a CUDA graph before anything else."
        if run.device.type == "cuda"
        else "Use a larger batch, so that each operation outweighs its launch.",
    )


def _within_noise(run: Run, result: ScheduleResult) -> Finding | None:
    """A GPU's bounds can explain a tie with serial, if the timing is steady. On a CPU, only the result itself can."""
    steady = noise(result) < _WORTH_TRYING and run.device.type == "cuda"
    if steady or clearly_wins(result) or clearly_loses(result):
        return None
    return Finding(
        "No cause stands out from the noise",
        f"{result.schedule} ran at {result.speedup:.2f}× serial's speed, and its interval takes in 1×. "
        "So there is no gain or loss to explain.",
        "Close other programs, or try a wider network." + " A recorded run shows a GPU." * (run.device.type == "cpu"),
    )


def _path_finding(result: ScheduleResult, path: CriticalPath, advice: str) -> Finding:
    longest = islice(path.layers_us.items(), _LAYERS_NAMED)
    layers = ", ".join(f"{layer} ({cost_us / path.span_us:.0%})" for layer, cost_us in longest)
    return Finding(
        "Limited by the critical path",
        f"Its chain of {len(path.operations):,} dependent operations takes {three_digits(path.span_us / 1e3)} ms "
        "alone, and "
        f"{result.schedule} is {_distance(result, path.span_us)} that bound. The most of it: {layers}.",
        advice,
    )


def _gpu_limit(run: Run, result: ScheduleResult, path: CriticalPath) -> Finding:
    step_us, activity = result.step_ms * 1e3, result.nvml.sm_activity_percent
    step = step_of(run, result) if can_simulate(run, result) else None
    full_us, full = 0.0, ""
    if activity:
        full_us = step_us * activity / 100
        full = f"NVML measured {activity:.0f}% SM activity: with no SM ever idle, the same work would take"
    elif step:
        full_us, full = full_gpu_us(step), "Packed perfectly, these kernels are predicted to take"
    full += f" {three_digits(full_us / 1e3)} ms. The critical path takes {three_digits(path.span_us / 1e3)} ms."

    more = min(2 * result.lanes, MAX_LANES)
    if step and can_replan(result) and step_us > _NEAR_BOUND * max(full_us, path.span_us):
        gain = simulate(step).step_ms / simulate(with_lanes(step, more)).step_ms
        if gain >= max(_SIMULATORS_ERROR, noise(result)):
            return Finding(
                "Limited by its lanes",
                f"{full} On {result.lanes} lanes, {result.schedule} is "
                f"{_distance(result, max(full_us, path.span_us))} the larger bound.",
                f"Try --lanes {more}: a further {gain:.2f}× is predicted.",
            )
    held_back = result.spec_run.cuts_batch_by != "workers" and run.settings.in_flight < run.settings.accumulate
    if held_back and full_us and step_us > _NEAR_BOUND * full_us:
        return Finding(
            f"The GPU has room, with {run.settings.in_flight} of {run.settings.accumulate} micro-batches in flight",
            f"{full} {result.schedule} is {_distance(result, max(full_us, path.span_us))} the larger bound.",
            f"Try --in-flight {run.settings.accumulate}, if each one's activations fit in memory.",
        )
    if max(full_us, path.span_us) < max(_BOUNDS_ERROR, noise(result)) * min(full_us, path.span_us):
        return Finding(
            "Limited by the critical path and the amount of work alike",
            f"{full} The two are too close to tell apart, and {result.schedule} is "
            f"{_distance(result, max(full_us, path.span_us))} the larger.",
            "Faster layers on the path lower both. More lanes lower neither.",
        )
    if path.span_us >= full_us:
        return _path_finding(
            result, path, f"Make {next(iter(path.layers_us))} faster; layers off the path matter little."
        )
    untried = ["--precision bf16"] * (run.settings.precision == "fp32") + ["--fuse"] * (not result.fused)
    cheaper = " or ".join(untried)
    return Finding(
        "The GPU is already full" if step_us <= _NEAR_BOUND * full_us else "Limited by the amount of work",
        f"{full} {result.schedule} is {_distance(result, full_us)} the larger bound.",
        f"More lanes have little to add; less work has more.{f' Try {cheaper}.' if cheaper else ''}",
    )


def _cpu_limit(run: Run, result: ScheduleResult, path: CriticalPath) -> Finding:
    cores = run.device.cores or 1
    if cores > path.parallelism and not clearly_loses(result):
        return _path_finding(result, path, "Try a wider network, or a GPU.")
    share = overlap_of(result.timeline).share if result.timeline else None
    overlapped = "" if share is None else f" Operations did overlap, {share:.0%} of the time."
    return Finding(
        "The cores are already full",
        f"serial spreads each operation over all {cores} cores, and lanes only divide the same cores among "
        f"themselves.{overlapped}",
        "Open a recorded run to see the same schedules on a GPU.",
    )


def _costly_fragments(run: Run, result: ScheduleResult) -> Finding | None:
    parts, least = factors(run, result), max(_WORTH_TRYING, noise(result))
    if result.processes:  # scaling.py explains those.
        return None
    if result.fragments == 1 or not (parts.rewrites and parts.overlap) or parts.rewrites * least > 1:
        return None
    won = f"wins back {parts.overlap:.2f}×" if parts.overlap > noise(result) else "wins nothing back beyond noise"
    pieces = "Shards" if result.spec.cuts_batch_by == "workers" else "Fragments"
    return Finding(
        f"{pieces} cost more than they overlap" if clearly_loses(result) else f"{pieces} have a price",
        f"Cut into {result.fragments}, the batch takes {1 / parts.rewrites - 1:.0%} longer on one lane: smaller "
        f"kernels, more of them, and gradients to add up. Overlap in {result.schedule} {won}.",
        f"Try fewer {pieces.lower()}, or a larger batch." if result.fragments > 2 else "Try a larger batch.",
    )


def _distance(result: ScheduleResult, bound_us: float) -> str:
    excess = result.step_ms * 1e3 / bound_us - 1
    if abs(excess) < max(noise(result) - 1, 0.005):
        return "within noise of"
    return f"{abs(excess):.0%} {'above' if excess >= 0 else 'below'}"
