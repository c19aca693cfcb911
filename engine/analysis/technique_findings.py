"""Explain why intra-layer, resource-aware, SM partitions and overlapped all-reduces won or lost in a run."""

from collections.abc import Sequence

from ..runs.run import ALL_REDUCE, Kernel, Run, ScheduleResult
from .figures import as_ms, lane_noun
from .finding import Finding
from .occupancy import fill
from .overlap import overlap_of
from .speedup import challengers, clearly_faster, clearly_loses, clearly_wins, factors


def technique_findings(run: Run) -> list[Finding]:
    """Return a finding for each of these techniques that the run tried."""
    findings = [_intra_layer(run), _resource_aware(run), _all_reduces(run)]
    findings += [_sm_partitions(run, result) for result in run.results]
    return [finding for finding in findings if finding]


def hidden_share(timeline: Sequence[Kernel]) -> float | None:
    """Return the share of the all-reduce time that overlapped with the backward pass, or None without all-reduces."""
    all_reduces = [kernel for kernel in timeline if kernel.layer == ALL_REDUCE]
    backward = [kernel for kernel in timeline if kernel.phase == "backward"]
    all_reduce_us = overlap_of(all_reduces).busy_us
    if not all_reduce_us:
        return None
    both_us = all_reduce_us + overlap_of(backward).busy_us - overlap_of(all_reduces + backward).busy_us
    return both_us / all_reduce_us


def _tie(run: Run, technique: str, result: ScheduleResult, other_schedule: str) -> Finding:
    difference = f"The difference between {result.schedule} and {other_schedule}"
    if run.predicted:
        text = f"{difference} lies within the prediction's error."
        return Finding(f"{technique} makes no clear difference", text, "Try another batch size.")
    text = f"{difference} lies within this run's noise."
    return Finding(f"{technique} made no measurable difference", text, "Run it again, or try another batch size.")


def _differ(run: Run, first: ScheduleResult, second: ScheduleResult) -> bool:
    return clearly_faster(run, first, second) or clearly_faster(run, second, first)


def _intra_layer(run: Run) -> Finding | None:
    result = run.result("intra-layer")
    if result is None:
        return None
    gains = factors(run, result)
    if not (gains.rewrites and gains.overlap):
        return None
    if not (clearly_wins(run, result) or clearly_loses(run, result)):
        return _tie(run, "Splitting layers", result, "serial")
    split_count = sum(node.part == 0 for node in result.operations)
    joins_us = sum(node.cost_us for node in result.operations if node.name.endswith("(join)"))
    text = (
        f"{split_count} operations are split into {result.lanes} parts. On one {lane_noun(run)} that takes "
        f"{1 / gains.rewrites:.2f}× serial's time, with {as_ms(joins_us)} of joins, "
        f"and overlap gains {gains.overlap:.2f}×."
    )
    if (share := _mean_fill_of_one_part(run, result)) is not None:
        text += f" One part by itself fills {share:.0%} of the GPU."
    if clearly_wins(run, result):
        return Finding("Splitting layers pays", text, "Try intra-layer+branch-parallel, or sweep the parts.")
    return Finding("Splitting layers does not pay", text, "A library already spreads one layer over the whole device.")


def _mean_fill_of_one_part(run: Run, result: ScheduleResult) -> float | None:
    """Return the share of the GPU that the first part of a split operation fills, weighted by duration."""
    filled_us = total_us = 0.0
    for kernel in result.timeline or ():
        if kernel.operation is None or result.operations[kernel.operation].part != 0:
            continue
        if (share := fill(kernel, run.device)) is not None:
            filled_us += share * kernel.duration_us
            total_us += kernel.duration_us
    return filled_us / total_us if total_us else None


def _resource_aware(run: Run) -> Finding | None:
    result, unrestricted = run.result("resource-aware"), run.result("branch-parallel")
    if not (result and unrestricted):
        return None
    technique = "Pairing compute-bound with memory-bound operations"
    if not _differ(run, result, unrestricted):
        return _tie(run, technique, result, unrestricted.schedule)
    compute_us = sum(node.cost_us for node in result.operations if node.bound == "compute")
    memory_us = sum(node.cost_us for node in result.operations if node.bound == "memory")
    larger_group = "compute" if compute_us >= memory_us else "memory"
    return Finding(
        f"{technique} {'beats' if result.step_ms < unrestricted.step_ms else 'trails'} free overlap",
        f"resource-aware runs at {unrestricted.step_ms / result.step_ms:.2f}× branch-parallel's speed. Run alone, "
        f"compute-bound operations take {as_ms(compute_us)} and memory-bound ones {as_ms(memory_us)}. "
        f"No two {larger_group}-bound operations may overlap, however far each is from the peak rate.",
        "The Resources page shows how close each operation comes to either peak.",
    )


def _sm_partitions(run: Run, result: ScheduleResult) -> Finding | None:
    unpartitioned = run.result(str(result.spec.without("partitioned")))
    if not (result.partition_sms and unpartitioned and unpartitioned is not result):
        return None
    if not _differ(run, result, unpartitioned):
        return _tie(run, "SM partitions", result, unpartitioned.schedule)
    first_sms, other_sms = result.partition_sms
    return Finding(
        "SM partitions help" if result.step_ms < unpartitioned.step_ms else "SM partitions slow the step down",
        f"With {first_sms} SMs for stream 0 and {other_sms} for the others, {unpartitioned.schedule} runs at "
        f"{unpartitioned.step_ms / result.step_ms:.2f}× its usual speed. Neither side can use the other's idle SMs, "
        "and kernels that were sized for the whole GPU need more waves.",
        "Give stream 0 another share of the SMs.",
    )


def _all_reduces(run: Run) -> Finding | None:
    traced = [result for result in challengers(run) if result.timeline]
    if not traced:
        return None
    fastest = min(traced, key=lambda result: result.step_ms)
    share = hidden_share(fastest.timeline or ())
    if share is None:
        return None
    calls = sum(node.name == "all_reduce" for node in fastest.operations)
    text = (
        f"Under {fastest.schedule}, {share:.0%} of the time spent on its {calls} all-reduces and on packing their "
        "buckets overlaps with the backward pass. serial runs them after the backward pass."
    )
    if run.ranks == 1:
        text += " With one rank nothing is sent, so this shows the order and not the cost."
    return Finding(
        f"All-reduces have a {lane_noun(run)} of their own",
        text,
        "The last bucket holds the first layers' gradients, so it cannot overlap with the backward pass.",
    )
