"""Say what limits a run's step, how far the step is from that limit, and what to try next.

A cause is named only if the evidence for it is larger than the run's noise.
"""

from itertools import islice

from ..runs.run import Run, ScheduleResult
from ..spec.schedules import EAGER
from ..spec.settings import MAX_LANES
from .figures import as_ms, lane_noun, three_digits
from .finding import Finding
from .overlap import overlap_of
from .paths import CriticalPath, critical_path_of
from .simulator import can_replan, can_simulate, full_gpu_us, simulate, step_of, with_lanes
from .speedup import best, challengers, clearly_loses, clearly_wins, factors, noise, noise_name
from .technique_findings import technique_findings
from .unreplayed import eager_findings

# All of these are ratios of two times.
_LAUNCH_BOUND_RATIO = 1.25  # Eager is launch-bound if it takes this much longer than serial.
_NEAR_BOUND_RATIO = 1.25  # A step within this ratio of a lower bound counts as having reached it.
_MIN_NOTABLE_RATIO = 1.05
_SIMULATOR_ERROR = 1.1  # A smaller predicted speedup may be no speedup at all.
_BOUNDS_ERROR = 1.03  # The two lower bounds are measured with different instruments.

_MAX_LAYERS_NAMED = 3


def diagnose(run: Run) -> list[Finding]:
    """Return the findings about a run."""
    if run.disturbed:
        text = "Other programs used cores that the timing needed, and they slow some schedules more than others."
        return [Finding("No diagnosis: the machine was busy", text, "Close them, and run again."), *eager_findings(run)]
    findings = [_launch_bound(run), *eager_findings(run)]
    fastest = best(run)
    if fastest and fastest.operations and not fastest.processes:
        path = critical_path_of(fastest.operations)
        find_limit = _gpu_limit if run.device.type == "cuda" else _cpu_limit
        findings.append(_within_noise(run, fastest) or find_limit(run, fastest, path))
    findings += [_fragment_cost(run, result) for result in challengers(run) if len(result.spec.words) == 1]
    findings += technique_findings(run)
    return [finding for finding in findings if finding]


def _launch_bound(run: Run) -> Finding | None:
    """Return a finding if eager is much slower than a replay of the same kernels."""
    eager, serial = run.result(EAGER), run.baseline
    if not (eager and serial and eager.speedup) or run.profiled:  # script_parts.py explains a script's own step.
        return None
    if eager.step_ms < max(_LAUNCH_BOUND_RATIO, noise(run, eager)) * serial.step_ms:
        return None
    if run.device.type == "cuda":
        advice = "Replay the step first. Lanework's accelerate() does so under every schedule, with a CUDA graph."
    else:
        advice = "Use a larger batch, so that each operation outweighs its launch."
    return Finding(
        "Eager is launch-bound",
        f"The same kernels take {three_digits(eager.step_ms)} ms launched one by one from Python and "
        f"{three_digits(serial.step_ms)} ms replayed. That {eager.step_ms / serial.step_ms:.2f}× is not overlap, "
        "and no speedup here includes it.",
        advice,
    )


def _within_noise(run: Run, result: ScheduleResult) -> Finding | None:
    """Return a finding if the result ties with serial. On a GPU with steady timing, the bounds explain a tie."""
    steady_gpu = run.device.type == "cuda" and (run.predicted or noise(run, result) < _MIN_NOTABLE_RATIO)
    if steady_gpu or clearly_wins(run, result) or clearly_loses(run, result):
        return None
    advice = "Close other programs, or try a wider network."
    if run.device.type == "cpu":
        advice += " A recorded run shows what happens on a GPU."
    return Finding(
        "No cause stands out from the noise",
        f"{result.schedule} ran at {result.speedup:.2f}× serial's speed, and its confidence interval includes 1×. "
        "So there is no gain or loss to explain.",
        advice,
    )


def _critical_path_limit(run: Run, result: ScheduleResult, path: CriticalPath, advice: str) -> Finding:
    costliest = islice(path.layers_us.items(), _MAX_LAYERS_NAMED)
    layers = ", ".join(f"{layer} ({cost_us / path.span_us:.0%})" for layer, cost_us in costliest)
    return Finding(
        "Limited by the critical path",
        f"Its chain of {len(path.operations):,} dependent operations takes {as_ms(path.span_us)} by itself, and "
        f"{result.schedule} is {_distance(run, result, path.span_us)} that bound. Its costliest layers: {layers}.",
        advice,
    )


def _work_bound(run: Run, result: ScheduleResult) -> tuple[float, str]:
    """Return how long the step would take on an always-full GPU (0 if unknown), and a sentence that says so."""
    if activity_percent := result.nvml.sm_activity_percent:
        work_us = result.step_ms * 1e3 * activity_percent / 100
        return work_us, (
            f"NVML measured {activity_percent:.0f}% SM activity: with no SM ever idle, the same work would take "
            f"{as_ms(work_us)}."
        )
    if can_simulate(run, result):
        work_us = full_gpu_us(step_of(run, result))
        return work_us, f"Packed perfectly, these kernels are predicted to take {as_ms(work_us)}."
    return 0.0, ""


def _gpu_limit(run: Run, result: ScheduleResult, path: CriticalPath) -> Finding:
    """Compare the step with its two lower bounds, the amount of work and the critical path, and name its limit."""
    step_us = result.step_ms * 1e3
    work_us, work_sentence = _work_bound(run, result)
    larger_bound_us = max(work_us, path.span_us)
    bounds = f"{work_sentence} The critical path takes {as_ms(path.span_us)}."
    distance = f"{result.schedule} is {_distance(run, result, larger_bound_us)} the larger bound."

    if step_us > _NEAR_BOUND_RATIO * larger_bound_us and can_simulate(run, result) and can_replan(result):
        step = step_of(run, result)
        more_lanes = min(2 * result.lanes, MAX_LANES)
        speedup = simulate(step).step_ms / simulate(with_lanes(step, more_lanes)).step_ms
        if speedup >= max(_SIMULATOR_ERROR, noise(run, result)):
            return Finding(
                "Limited by the number of streams",
                f"{bounds} On {result.lanes} streams, {distance}",
                f"Try {more_lanes} streams: a further {speedup:.2f}× is predicted.",
                changes={"lanes": more_lanes},
            )
    in_flight, micro_batches = run.settings.in_flight, run.settings.accumulate
    held_back = result.effective_spec.splits_batch_by != "workers" and in_flight < micro_batches
    if held_back and work_us and step_us > _NEAR_BOUND_RATIO * work_us:
        return Finding(
            f"The GPU has room, with {in_flight} of {micro_batches} micro-batches in flight",
            f"{bounds} {distance}",
            f"Try {micro_batches} micro-batches in flight, if all their activations fit in memory.",
            changes={"in_flight": micro_batches},
        )
    if larger_bound_us < max(_BOUNDS_ERROR, noise(run, result)) * min(work_us, path.span_us):
        return Finding(
            "Limited by the critical path and the amount of work alike",
            f"{bounds} The two are too close to tell apart, and {distance}",
            "Faster layers on the critical path lower both bounds. More streams lower neither.",
        )
    if path.span_us >= work_us:
        costliest_layer = next(iter(path.layers_us))
        return _critical_path_limit(
            run, result, path, f"Make {costliest_layer} faster; layers off the path matter little."
        )

    untried = []
    changes: dict[str, object] = {}
    if run.settings.precision == "fp32":
        untried.append("bf16 precision")
        changes = {"precision": "bf16"}
    if not (result.fused or run.predicted):  # Fused kernels cannot be predicted.
        untried.append("fused kernels")
        changes = changes or {"fuse": True}
    advice = "More streams would add little; doing less work would add more."
    if untried:
        advice += f" Try {' or '.join(untried)}."
    title = "The GPU is already full" if step_us <= _NEAR_BOUND_RATIO * work_us else "Limited by the amount of work"
    return Finding(title, f"{bounds} {distance}", advice, changes=changes)


def _cpu_limit(run: Run, result: ScheduleResult, path: CriticalPath) -> Finding:
    cores = run.device.cores or 1
    if cores > path.parallelism and not clearly_loses(run, result):
        return _critical_path_limit(run, result, path, "Try a wider network, or a GPU.")
    text = f"serial spreads each operation over all {cores} cores, and parallel threads only share the same cores."
    overlap_share = overlap_of(result.timeline).share if result.timeline else None
    if overlap_share is not None:
        text += f" Operations did overlap, {overlap_share:.0%} of the time."
    return Finding("The cores are already full", text, "Open a recorded run to see the same schedules on a GPU.")


def _fragment_cost(run: Run, result: ScheduleResult) -> Finding | None:
    """Return a finding if splitting the batch makes the step clearly slower before any overlap."""
    if result.processes or result.fragments == 1:  # scaling.py explains worker processes.
        return None
    gains = factors(run, result)
    if not (gains.rewrites and gains.overlap) or gains.rewrites * max(_MIN_NOTABLE_RATIO, noise(run, result)) > 1:
        return None
    pieces = "Shards" if result.spec.splits_batch_by == "workers" else "Fragments"
    recovered = (
        f"wins back {gains.overlap:.2f}×"
        if gains.overlap > noise(run, result)
        else f"wins nothing back beyond {noise_name(run)}"
    )
    return Finding(
        f"{pieces} cost more than their overlap gains" if clearly_loses(run, result) else f"{pieces} add overhead",
        f"Split into {result.fragments}, the batch takes {1 / gains.rewrites - 1:.0%} longer on one {lane_noun(run)}: "
        f"smaller kernels, more of them, and gradients to add up. Overlap in {result.schedule} {recovered}.",
        f"Try fewer {pieces.lower()}, or a larger batch." if result.fragments > 2 else "Try a larger batch.",
    )


def _distance(run: Run, result: ScheduleResult, bound_us: float) -> str:
    """Return how the step's time relates to a bound: "12% above", "3% below" or "within noise of"."""
    excess = result.step_ms * 1e3 / bound_us - 1
    if abs(excess) < max(noise(run, result) - 1, 0.005):
        return f"within {noise_name(run)} of"
    return f"{abs(excess):.0%} {'above' if excess >= 0 else 'below'}"
