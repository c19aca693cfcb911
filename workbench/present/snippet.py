"""The code that takes a run's winning schedule into a user's own training loop."""

from dataclasses import dataclass

from lanework.engine.analysis.speedup import challengers, clearly_wins
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import AUTO, FUSED

_CODE = """from lanework.engine import accelerate

def train_step(inputs, labels):
    optimizer.zero_grad()
{forward}
    loss.backward()
    optimizer.step()
    return loss.detach()

train_step = accelerate(train_step, optimizer=optimizer, schedule={schedule})"""
_LOSS = "loss = loss_function(model(inputs), labels)"


@dataclass(frozen=True)
class Snippet:
    text: str
    code: str


def snippet_for(run: Run) -> Snippet:
    winners = [
        r
        for r in challengers(run)
        if not r.spec_run.cuts_batch_by and r.check.passed and clearly_wins(r) and not run.disturbed
    ]
    best = min(winners, key=lambda result: result.step_ms, default=None)
    # Only known names go into code: a Run file may come from anyone.
    name = str(best.spec_run.known.without(FUSED)) if best else ""
    schedule = f'"{name or AUTO}"'
    if lanes := best and (best.search.lanes if best.search else run.settings.lanes):
        schedule += f", lanes={lanes}"
    text = "This is the fastest schedule here that keeps the batch whole."
    if best is None:
        text = "No schedule that keeps the batch whole won here, so this lets auto look for one."
    elif best.fused:
        schedule += ", fuse=True"
        text += " With fuse=True, its kernels round otherwise than PyTorch's."
    forward = f"    {_LOSS}"
    if run.settings.precision == "bf16":
        forward = f'    with torch.autocast("{run.device.type}", torch.bfloat16):\n        {_LOSS}'
        text += " This run's images and weights were channels-last." * (not run.wrapped)
    left_out = ["fp16's loss scaling"] * (run.settings.precision == "fp16")
    left_out += ["micro-batches"] * (run.settings.accumulate > 1)
    text += f" It leaves out this run's {' and '.join(left_out)}." * bool(left_out)
    return Snippet(text, _CODE.format(forward=forward, schedule=schedule))
