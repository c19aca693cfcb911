"""What limits a run's step, how far the step is from that limit, and what to try next."""

from itertools import islice

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from ..spec.settings import MAX_LANES
from .finding import Finding
from .overlap import overlap_of
from .paths import CriticalPath, critical_path_of
from .simulator import can_replan, can_simulate, full_gpu_us, simulate, step_of, with_lanes
from .speedup import best, challengers, clearly_loses, factors
from .technique_findings import technique_findings
from .unreplayed import eager_findings

_LAUNCH_BOUND = 1.25  # Eager over serial.
_NEAR_BOUND = 1.25
_WORTH_TRYING = 1.05
_LAYERS_NAMED = 3


def diagnose(run: Run) -> list[Finding]:
    findings = [_launch_bound(run), *eager_findings(run)]
    if (leader := best(run)) and leader.operations and not leader.processes:
        path = critical_path_of(leader.operations)
        findings.append(_gpu_limit(run, leader, path) if run.device.type == "cuda" else _cpu_limit(run, leader, path))
    findings += [_costly_fragments(run, result) for result in challengers(run) if len(result.spec.words) == 1]
    findings += technique_findings(run)
    return [finding for finding in findings if finding]


def _launch_bound(run: Run) -> Finding | None:
    eager, serial = run.result(EAGER), run.baseline
    if not (eager and serial and eager.speedup) or eager.step_ms < _LAUNCH_BOUND * serial.step_ms:
        return None
    gain = eager.step_ms / serial.step_ms
    return Finding(
        "Eager is launch-bound",
        f"The same kernels take {eager.step_ms:.3g} ms launched one by one from Python and "
        f"{serial.step_ms:.3g} ms replayed. That {gain:.2f}× is not overlap, and no speedup here includes it.",
        "Capture the step in a CUDA graph before anything else."
        if run.device.type == "cuda"
        else "Use a larger batch, so that each operation outweighs its launch.",
    )


def _path_finding(result: ScheduleResult, path: CriticalPath, advice: str) -> Finding:
    longest = islice(path.layers_us.items(), _LAYERS_NAMED)
    layers = ", ".join(f"{layer} ({cost_us / path.span_us:.0%})" for layer, cost_us in longest)
    return Finding(
        "Limited by the critical path",
        f"Its chain of {len(path.operations):,} dependent operations takes {path.span_us / 1e3:.3g} ms alone, and "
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
    full += f" {full_us / 1e3:.3g} ms. The critical path takes {path.span_us / 1e3:.3g} ms."

    more = min(2 * result.lanes, MAX_LANES)
    if step and can_replan(result) and step_us > _NEAR_BOUND * max(full_us, path.span_us):
        gain = simulate(step).step_ms / simulate(with_lanes(step, more)).step_ms
        if gain >= _WORTH_TRYING:
            return Finding(
                "Limited by its lanes",
                f"{full} On {result.lanes} lanes, {result.schedule} is "
                f"{_distance(result, max(full_us, path.span_us))} the larger bound.",
                f"Try --lanes {more}: a further {gain:.2f}× is predicted.",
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
    parts = factors(run, result)
    if result.processes:  # scaling.py explains those.
        return None
    if result.fragments == 1 or not (parts.rewrites and parts.overlap) or parts.rewrites * _WORTH_TRYING > 1:
        return None
    pieces = "Shards" if result.spec.cuts_batch_by == "workers" else "Fragments"
    return Finding(
        f"{pieces} cost more than they overlap" if clearly_loses(result) else f"{pieces} have a price",
        f"Cut into {result.fragments}, the batch takes {1 / parts.rewrites - 1:.0%} longer on one lane: smaller "
        f"kernels, more of them, and gradients to add up. Overlap in {result.schedule} wins back {parts.overlap:.2f}×.",
        f"Try fewer {pieces.lower()}, or a larger batch." if result.fragments > 2 else "Try a larger batch.",
    )


def _distance(result: ScheduleResult, bound_us: float) -> str:
    excess = result.step_ms * 1e3 / bound_us - 1
    return f"{abs(excess):.0%} {'above' if excess >= 0 else 'below'}"
