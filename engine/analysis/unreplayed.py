"""What eager's timeline alone says of a step that could not be replayed."""

from collections import Counter

from ..runs.run import Run
from ..spec.schedules import EAGER
from .figures import three_digits
from .finding import Finding

_MOSTLY_BUSY = 0.8
_LAYERS_NAMED = 3
_COPY_TO_HOST = "Memcpy DtoH"


def eager_findings(run: Run) -> list[Finding]:
    eager = run.result(EAGER)
    if run.baseline or not (eager and eager.timeline):
        return []
    on_gpu = run.device.type == "cuda"
    busy_us = sum(kernel.duration_us for kernel in eager.timeline)
    share = min(busy_us / (eager.step_ms * 1e3), 1.0)
    layers_us = Counter[str]()
    for kernel in eager.timeline:
        layers_us[kernel.layer or "unnamed"] += round(kernel.duration_us)
    costliest = ", ".join(f"{name} ({us / busy_us:.0%})" for name, us in layers_us.most_common(_LAYERS_NAMED))
    findings = [
        Finding(
            f"Eager keeps the {'GPU' if on_gpu else 'cores'} busy {share:.0%} of the time",
            f"Its {len(eager.timeline):,} {'kernels' if on_gpu else 'operations'} take "
            f"{three_digits(busy_us / 1e3)} ms of a {three_digits(eager.step_ms)} ms step, and the rest is Python and "
            f"launching. The costliest layers: {costliest}.",
            "A replay has little launching to remove. Make those layers cheaper."
            if share > _MOSTLY_BUSY
            else f"With the same work and no gaps, the step would be at most {1 / share:.2f}× faster. "
            "A replay needs the lines that block it rewritten; a larger batch hides some gaps without that.",
        )
    ]
    stalls = Counter(kernel.layer or "unnamed" for kernel in eager.timeline if kernel.name.startswith(_COPY_TO_HOST))
    if stalls:
        where = ", ".join(f"{name} ({count})" for name, count in stalls.most_common(_LAYERS_NAMED))
        findings.append(
            Finding(
                "Python waits for the GPU",
                f"It copies values to the host {stalls.total():,} times a step, and each time the GPU's queue runs "
                f"empty. The most: {where}.",
                "Give those layers fixed shapes and masks in place of selections, starting with the first.",
            )
        )
    return findings
