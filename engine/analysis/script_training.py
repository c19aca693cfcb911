"""Describe what `train` did for a script, and what would gain more."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..runs.run import ReplayedPart, Run, ScheduleResult, TrainingFacts
from ..spec.schedules import EAGER
from .figures import count, in_prose, three_digits
from .script_gain import quoted_changes
from .speedup import MIN_SCRIPT_SPEEDUP, has_replays, replayed_result, training_speedup, why_no_training_speedup

_MAX_PARTS_LISTED = 8
_MAX_REASONS_LISTED = 2
_MAX_CHANGES_LISTED = 6
_NOTABLE_DATA_SHARE = 0.2


def replay_count(replayed_passes: int, passes: int) -> str:
    """Return the start of a summary. Programs read it, so its numbers have no separators."""
    return f"Replayed {replayed_passes} of {passes} forward passes"


def replayed_share(facts: TrainingFacts) -> str:
    share = f" ({facts.replayed_passes / facts.passes:.0%})" if facts.passes else ""
    return f"{replay_count(facts.replayed_passes, facts.passes)}{share}."


def training_summary(run: Run) -> str:
    """Return the text that `train` ends with."""
    facts = run.training
    assert facts
    lines = [replayed_share(facts), _step_times(run), setup_cost(run)]
    lines += (f"  {line}" for line in _part_lines(facts))
    lines += facts.findings
    if changes := quoted_changes(facts.lines_to_change):
        lines += ["To replay more, change these lines:", *changes[:_MAX_CHANGES_LISTED]]
        if len(changes) > _MAX_CHANGES_LISTED:
            lines.append(f"The Run lists {count(len(changes) - _MAX_CHANGES_LISTED, 'more cause')}.")
    lines += further_gains(run)
    return "\n".join(filter(None, lines))


def _step_times(run: Run) -> str:
    """Return a sentence on the step time before and after, with how many steps each is the mean of."""
    before, after, speedup = run.result(EAGER), replayed_result(run), training_speedup(run)
    if before and after and has_replays(run):
        times = f"Step time, measured: {_timing(before)} before, and {_timing(after)} after"
        return f"{times}: {speedup:.2f}× as fast." if speedup else f"{times}. {why_no_training_speedup(run)}."
    timed = after or before
    times = f"Step time, measured: {_timing(timed)}." if timed else "No step was timed."
    return f"{times} {why_no_training_speedup(run)}."


def setup_cost(run: Run) -> str:
    assert run.training
    before, after, setup_s = run.result(EAGER), replayed_result(run), run.training.setup_s
    text = f"Set-up took {three_digits(setup_s)} s"
    if before and after and (training_speedup(run) or 0.0) >= MIN_SCRIPT_SPEEDUP:
        steps = max(round(setup_s * 1e3 / (before.step_ms - after.step_ms)), 1)
        taken = run.training.steps
        if taken < steps:
            return (
                f"{text}. That is repaid after about {steps:,} steps, and the script took only {count(taken, 'step')}."
            )
        return f"{text}, which was repaid after about {steps:,} of the script's {count(taken, 'step')}."
    return f"{text}."


def _part_lines(facts: TrainingFacts) -> list[str]:
    """Return a line for each module and optimizer. Numbered siblings, such as a transformer's blocks, share one."""
    lines = [_part_line(part, "pass", "passes") for part in merged_siblings(facts.modules)]
    if len(lines) > _MAX_PARTS_LISTED + 1:
        lines[_MAX_PARTS_LISTED:] = [f"The Run lists {len(lines) - _MAX_PARTS_LISTED} more modules."]
    return lines + [_part_line(part, "step", "steps") for part in facts.optimizers]


def merged_siblings(parts: Sequence[ReplayedPart]) -> list[ReplayedPart]:
    """Add up the parts whose names differ only in an index."""
    groups: dict[str, list[ReplayedPart]] = defaultdict(list)
    for part in parts:
        groups[re.sub(r"\.\d+\b", ".*", part.name)].append(part)
    merged = []
    for name, group in groups.items():
        reasons: dict[str, int] = defaultdict(int)
        for part in group:
            for reason, calls in part.eager_reasons.items():
                reasons[reason] += calls
        merged.append(
            ReplayedPart(
                name=name if len(group) > 1 else group[0].name,
                calls=sum(part.calls for part in group),
                replays=sum(part.replays for part in group),
                schedule=in_prose(dict.fromkeys(part.schedule for part in group if part.schedule)) or None,
                eager_reasons=reasons,
            )
        )
    return merged


def eager_reasons_text(part: ReplayedPart) -> str:
    reasons = list(part.eager_reasons.items())[:_MAX_REASONS_LISTED]
    return " ".join(f"{calls:,} ran eagerly, because {reason}." for reason, calls in reasons)


def further_gains(run: Run) -> Iterator[str]:
    """Yield advice that concerns no one line."""
    assert run.training
    after = replayed_result(run)
    if after and after.data_wait_ms and after.data_wait_ms > _NOTABLE_DATA_SHARE * after.step_ms:
        yield (
            f"The step spends {after.data_wait_ms / after.step_ms:.0%} of its time in the DataLoader, which no replay "
            "shortens. Raise its num_workers, or prepare the samples once, before training."
        )
    if run.device.type == "cpu":
        yield "Expect little gain on a CPU. Replays remove launch overhead, which matters on a GPU."
    elif run.training.replayed_passes and not run.settings.fuse:
        yield "With --fuse, Lanework also fuses kernels, which is faster but rounds differently, as torch.compile does."


def _timing(result: ScheduleResult) -> str:
    details = f"mean of {count(len(result.rounds_ms), 'step')}"
    if result.data_wait_ms and result.data_wait_ms > _NOTABLE_DATA_SHARE * result.step_ms:
        details += f", with {three_digits(result.data_wait_ms)} ms for data"
    return f"{three_digits(result.step_ms)} ms ({details})"


def _part_line(part: ReplayedPart, singular: str, plural: str) -> str:
    under = f" under {part.schedule}" if part.schedule else ""
    replayed = f"{part.replays:,} of {part.calls:,} {singular if part.calls == 1 else plural} replayed{under}"
    return f"{part.name}: {replayed}. {eager_reasons_text(part)}".rstrip()
