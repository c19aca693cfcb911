"""Why intra-layer, resource-aware, SM partitions and overlapped all-reduces won or lost in a run."""

from collections.abc import Sequence

from ..runs.run import ALL_REDUCE, Kernel, Run, ScheduleResult
from .figures import three_digits
from .finding import Finding
from .occupancy import fill
from .overlap import overlap_of
from .speedup import challengers, clearly_faster, clearly_loses, clearly_wins, factors


def technique_findings(run: Run) -> list[Finding]:
    findings = [_cut_layers(run), _unlike_pairs(run), _all_reduces(run)]
    findings += [_partition(run, result) for result in run.results]
    return [finding for finding in findings if finding]


def hidden_share(timeline: Sequence[Kernel]) -> float | None:
    """The share of the all-reduce lane's busy time during which the backward pass was running too."""
    talking = [kernel for kernel in timeline if kernel.layer == ALL_REDUCE]
    backward = [kernel for kernel in timeline if kernel.phase == "backward"]
    own_us, backward_us, either_us = (overlap_of(some).busy_us for some in (talking, backward, talking + backward))
    return (own_us + backward_us - either_us) / own_us if own_us else None


def _tie(technique: str, result: ScheduleResult, rival: str) -> Finding:
    text = f"The difference between {result.schedule} and {rival} lies within this run's noise."
    return Finding(f"{technique} made no measurable difference", text, "Run it again, or try another batch size.")


def _cut_layers(run: Run) -> Finding | None:
    result = run.result("intra-layer")
    parts = result and factors(run, result)
    if not (result and parts and parts.rewrites and parts.overlap):
        return None
    cut = sum(node.part == 0 for node in result.operations)
    joins_us = sum(node.cost_us for node in result.operations if node.name.endswith("(join)"))
    text = (
        f"{cut} operations are cut into {result.lanes} parts. On one lane that takes "
        f"{1 / parts.rewrites:.2f}× serial's time, with {three_digits(joins_us / 1e3)} ms of joins, "
        f"and overlap gains {parts.overlap:.2f}×."
    )
    pieces = [k for k in result.timeline or () if k.operation is not None and result.operations[k.operation].part == 0]
    fills = [(share, k.duration_us) for k in pieces if (share := fill(k, run.device)) is not None]
    if total_us := sum(duration_us for _, duration_us in fills):
        text += f" One part by itself fills {sum(share * time for share, time in fills) / total_us:.0%} of the GPU."
    if clearly_wins(result):
        return Finding("Cutting layers pays", text, "Try intra-layer+branch-parallel, or sweep the parts.")
    if not clearly_loses(result):
        return _tie("Cutting layers", result, "serial")
    return Finding("Cutting layers does not pay", text, "A library already spreads one layer over the whole device.")


def _unlike_pairs(run: Run) -> Finding | None:
    result, free = run.result("resource-aware"), run.result("branch-parallel")
    if not (result and free):
        return None
    if not (clearly_faster(result, free) or clearly_faster(free, result)):
        return _tie("Pairing unlike operations", result, free.schedule)
    costs_us = {
        bound: sum(node.cost_us for node in result.operations if node.bound == bound) for bound in ("compute", "memory")
    }
    busiest = max(costs_us, key=costs_us.__getitem__)
    return Finding(
        f"Pairing unlike operations {'beats' if result.step_ms < free.step_ms else 'trails'} free overlap",
        f"resource-aware runs at {free.step_ms / result.step_ms:.2f}× branch-parallel's speed. Alone, compute-bound "
        f"operations take {three_digits(costs_us['compute'] / 1e3)} ms "
        f"and memory-bound ones {three_digits(costs_us['memory'] / 1e3)} ms, "
        f"and no two of the {busiest}-bound may overlap, however far from its peak each is.",
        "The Resources page shows how near each operation comes to either peak.",
    )


def _partition(run: Run, result: ScheduleResult) -> Finding | None:
    shared = run.result(str(result.spec.without("partitioned")))
    if not (result.partition_sms and shared and shared is not result):
        return None
    if not (clearly_faster(result, shared) or clearly_faster(shared, result)):
        return _tie("SM partitions", result, shared.schedule)
    own, rest = result.partition_sms
    return Finding(
        f"SM partitions {'help' if result.step_ms < shared.step_ms else 'cost more than they protect'}",
        f"With {own} SMs for lane 0 and {rest} for the others, {shared.schedule} runs at "
        f"{shared.step_ms / result.step_ms:.2f}× its speed. Neither side can use the other's idle SMs, and "
        "kernels that were sized for the whole card need more waves.",
        "Try another --sm-share.",
    )


def _all_reduces(run: Run) -> Finding | None:
    result = min((one for one in challengers(run) if one.timeline), key=lambda one: one.step_ms, default=None)
    share = hidden_share(result.timeline or ()) if result else None
    if result is None or share is None:
        return None
    calls = sum(node.name == "all_reduce" for node in result.operations)
    alone = " With one rank nothing is sent, so this shows the order and not the cost." if run.ranks == 1 else ""
    return Finding(
        "All-reduces have a lane of their own",
        f"Under {result.schedule}, {share:.0%} of the time of its {calls} all-reduces and their packing passes while "
        f"the backward pass runs. serial does them after it.{alone}",
        "The last bucket holds the first layers, and can overlap nothing.",
    )
