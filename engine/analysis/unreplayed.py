"""Findings about a step that could not be replayed, drawn from eager's timeline alone."""

from collections import Counter
from collections.abc import Sequence

from ..runs.run import Kernel, Run
from ..spec.schedules import EAGER
from .figures import as_ms, three_digits
from .finding import Finding

_MOSTLY_BUSY_SHARE = 0.8
_MAX_LAYERS_NAMED = 3
_COPY_TO_HOST = "Memcpy DtoH"


def eager_findings(run: Run) -> list[Finding]:
    """Return findings about eager, if it is the only schedule that ran."""
    eager = run.result(EAGER)
    if run.baseline or not (eager and eager.timeline):
        return []
    findings = [_busy_share(eager.timeline, eager.step_ms, on_gpu=run.device.type == "cuda")]
    if synchronisations := _synchronisations(eager.timeline):
        findings.append(synchronisations)
    return findings


def _busy_share(timeline: Sequence[Kernel], step_ms: float, *, on_gpu: bool) -> Finding:
    busy_us = sum(kernel.duration_us for kernel in timeline)
    share = min(busy_us / (step_ms * 1e3), 1.0)
    layers_us = Counter[str]()
    for kernel in timeline:
        layers_us[kernel.layer or "unnamed"] += round(kernel.duration_us)
    costliest = ", ".join(
        f"{layer} ({time_us / busy_us:.0%})" for layer, time_us in layers_us.most_common(_MAX_LAYERS_NAMED)
    )
    if share > _MOSTLY_BUSY_SHARE:
        advice = "A replay would remove little launch overhead. Make those layers cheaper."
    else:
        advice = (
            f"With the same work and no gaps, the step would be at most {1 / share:.2f}× faster. To replay it, rewrite "
            "the lines that cause graph breaks. A larger batch hides some of the gaps without that."
        )
    return Finding(
        f"Eager keeps the {'GPU' if on_gpu else 'cores'} busy {share:.0%} of the time",
        f"Its {len(timeline):,} {'kernels' if on_gpu else 'operations'} take {as_ms(busy_us)} of a "
        f"{three_digits(step_ms)} ms step, and the rest is Python and launch overhead. "
        f"The costliest layers: {costliest}.",
        advice,
    )


def _synchronisations(timeline: Sequence[Kernel]) -> Finding | None:
    copies = Counter(kernel.layer or "unnamed" for kernel in timeline if kernel.name.startswith(_COPY_TO_HOST))
    if not copies:
        return None
    layers = ", ".join(f"{layer} ({count})" for layer, count in copies.most_common(_MAX_LAYERS_NAMED))
    return Finding(
        "Python waits for the GPU",
        f"It copies values to the CPU {copies.total():,} times per step, and each time the GPU's queue runs "
        f"empty. The layers that do so most often: {layers}.",
        "Give those layers fixed shapes, and use masks instead of selecting elements. Start with the first layer.",
    )
