"""Writes the code that applies a run's winning schedule to a user's own training loop."""

from dataclasses import dataclass

from lanework.engine.analysis.speedup import challengers, clearly_wins
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.schedules import AUTO, FUSED

_CODE_TEMPLATE = """from lanework.engine import accelerate

def train_step(inputs, labels):
    optimizer.zero_grad()
{forward}
    loss.backward()
    optimizer.step()
    return loss.detach()

train_step = accelerate(train_step, optimizer=optimizer, {arguments})"""
_LOSS_LINE = "loss = loss_function(model(inputs), labels)"


@dataclass(frozen=True)
class Snippet:
    """Example code, and the paragraph that introduces it."""

    text: str
    code: str


def snippet_for(run: Run) -> Snippet:
    """Return a training step that uses the run's fastest whole-batch schedule, or `auto` if none won."""
    winner = _whole_batch_winner(run)
    if run.settings.precision == "bf16":
        forward = f'    with torch.autocast("{run.device.type}", torch.bfloat16):\n        {_LOSS_LINE}'
    else:
        forward = f"    {_LOSS_LINE}"
    code = _CODE_TEMPLATE.format(forward=forward, arguments=_schedule_arguments(run, winner))
    return Snippet(_introduction(run, winner), code)


def _whole_batch_winner(run: Run) -> ScheduleResult | None:
    """Return the fastest schedule that clearly beat serial without splitting the batch."""
    if run.disturbed:
        return None
    winners = [
        result
        for result in challengers(run)
        if not result.effective_spec.splits_batch_by and not result.failed_check and clearly_wins(run, result)
    ]
    return min(winners, key=lambda result: result.step_ms, default=None)


def _schedule_arguments(run: Run, winner: ScheduleResult | None) -> str:
    """Return the keyword arguments that make `accelerate` use the winner's schedule."""
    if winner is None:
        return f'schedule="{AUTO}"'
    # A Run file may come from anyone, so only known schedule names go into code.
    name = str(winner.effective_spec.known.without(FUSED)) or AUTO
    arguments = [f'schedule="{name}"']
    lanes = winner.search.lanes if winner.search else run.settings.lanes
    if lanes:
        arguments.append(f"lanes={lanes}")
    if winner.fused:
        arguments.append("fuse=True")
    return ", ".join(arguments)


def _introduction(run: Run, winner: ScheduleResult | None) -> str:
    """Say which schedule the code uses, and how the code differs from the run."""
    settings = run.settings
    if winner is None:
        sentences = ["No schedule that keeps the batch whole won here, so this code lets auto look for one."]
    else:
        sentences = ["This code uses the run's fastest schedule that keeps the batch whole."]
        if winner.fused:
            sentences.append("With fuse=True, the kernels round differently from PyTorch's.")
    if settings.precision == "bf16" and not run.wrapped:
        sentences.append("This run's images and weights were channels-last.")

    omitted = []
    if settings.precision == "fp16":
        omitted.append("fp16 loss scaling")
    if settings.accumulate > 1:
        omitted.append("micro-batches")
    if omitted:
        sentences.append(f"The code leaves out this run's {' and '.join(omitted)}.")
    return " ".join(sentences)
