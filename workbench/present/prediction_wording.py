"""What a predicted run says about itself: how far to trust it, and how it was made."""

from lanework.engine.analysis.figures import count, in_prose
from lanework.engine.runs.run import ErrorRange, RunHeader

_MIN_NOTABLE_UNFAMILIAR_SHARE = 0.2
_MAX_OPERATIONS_NAMED = 3


def typical_error(error: ErrorRange) -> str:
    """Format the median error, such as `±4%`."""
    return f"±{_percent(error.median)}"


def accuracy(run: RunHeader) -> str:
    """Return the sentences that give a prediction's error ranges. A measured run gets an empty string."""
    facts = run.predicted
    if facts is None:
        return ""
    speedup, step_time = facts.speedup_error, facts.step_time_error
    return (
        f"Predicted from the network's shapes, with no GPU. On {count(facts.held_out_networks, 'held-out network')}, "
        f"the median error was {_percent(speedup.median)} in speedup (worst {_percent(speedup.worst)}), "
        f"{_percent(step_time.median)} in step time (worst {_percent(step_time.worst)}) "
        f"and {_percent(facts.peak_memory_error.median)} in memory."
    )


def unfamiliar_warning(run: RunHeader) -> str:
    """Return a warning if much of the predicted time is in unfamiliar operations, and otherwise an empty string."""
    facts = run.predicted
    if facts is None or facts.unfamiliar_share < _MIN_NOTABLE_UNFAMILIAR_SHARE:
        return ""
    names = in_prose(facts.unfamiliar_operations[:_MAX_OPERATIONS_NAMED])
    examples = f", such as {names}" if names else ""
    return (
        f"{facts.unfamiliar_share:.0%} of the predicted time is in operations that the cost model cannot predict "
        f"well{examples}. The error may be much larger than usual."
    )


def method(run: RunHeader) -> list[str]:
    """Return the paragraphs that say how a prediction is made."""
    return [
        "A step copies a batch on the device, then runs the forward pass, loss, backward pass and update. It was "
        "recorded as a GPU would run it, without computing anything. A cost model gave each operation's time on an "
        f"{run.device.name} and its share of the GPU. Lanework's planner placed the operations on streams, and a "
        "simulator slowed down those that overlap.",
        "Nothing was trained, so a prediction has no losses, NVML readings or numerical check. Plain PyTorch (eager) "
        "is left out, because its time depends on the host's CPU.",
    ]


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.0195 else f"{share:.0%}"
