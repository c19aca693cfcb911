"""Schedule it yourself: the four puzzles' words, and what web/puzzle.js draws for a plan."""

import gzip
from dataclasses import dataclass
from functools import cache

from lanework.engine.analysis.puzzle import Outcome, Puzzle, PuzzleFile
from lanework.engine.planning.races import Race
from lanework.engine.runs.folders import SUFFIX
from lanework.engine.runs.run import Run
from lanework.engine.spec.hand_plan import HandPlan
from lanework.sample_nets import RECORDED_PUZZLES

from .charts.timeline import Payload, measured_panel, predicted_panel, timeline_payload
from .render import render
from .tables import Table
from .wording import DASH, count, hardware, number, times

_RACES_SHOWN = 3


@dataclass(frozen=True)
class Brief:
    title: str
    task: str
    hint: str
    moral: str  # Shown once it is solved.


BRIEFS = {
    "fork-and-join": Brief(
        "Fork and join",
        "Three branches read the same batch, and their results are added. At first, all of the step is on one lane.",
        "The branches need nothing from each other, on the way forward or back. Keep the longest on lane 0, and "
        "move left and right. Going back, move every weight gradient that you can, and the update of middle2.",
        "The join waits only for the longest branch, and the others hide behind that one.",
    ),
    "weight-gradients": Brief(
        "Weight gradients",
        "Four layers in a chain: no branches at all. Yet some of the backward pass has nobody waiting for it.",
        "A layer's backward pass is two products. The layer before needs the input gradient; only the update "
        "needs the weight gradient. And layer4's update need not wait for the other layers.",
        "Weight gradients lie off the critical path, so even a chain has work to overlap.",
    ),
    "two-micro-batches": Brief(
        "Two micro-batches",
        "The batch is cut into micro-batches A and B. Each goes forward and back, and their gradients are added "
        "for one update.",
        "Give layer1, layer2 and the loss a lane each, so that B enters layer1 while A is in layer2. Order matters: "
        "B's forward pass must not queue behind A's backward pass. Or try a lane for each micro-batch.",
        "Micro-batches meet only where their gradients are added, so one fills the other's gaps.",
    ),
    "frozen-blocks": Brief(
        "Frozen blocks",
        "An adapter trains in front of three frozen residual blocks. Each block forks, and joins again.",
        "Follow the arrows. Is there any pair of operations of which neither needs the other?",
        "A residual's shortcut does no work, and frozen layers have no weight gradients. Every operation is on the "
        "critical path, so more lanes cannot help.",
    ),
}


@cache
def puzzle_named(name: str) -> Puzzle:
    return Puzzle(PuzzleFile.model_validate_json(gzip.decompress((RECORDED_PUZZLES / f"{name}{SUFFIX}").read_bytes())))


def board_payload(name: str, outcome: Outcome, own_waits: bool) -> Payload:
    puzzle, brief, prediction = puzzle_named(name), BRIEFS[name], outcome.prediction
    solved = bool(prediction and outcome.sound and prediction.step_ms * 1e3 < puzzle.target_us)
    bound, target = number(puzzle.bound_us, "µs"), f"{puzzle.target_us} µs"
    impossible = puzzle.bound_us >= puzzle.target_us
    return {
        "puzzle": {
            "name": name,
            "task": brief.task,
            "hint": brief.hint,
            "origin": f"Costs recorded on {hardware(puzzle.run)}, {puzzle.run.created:%Y-%m-%d}",
            "operations": [_operation(puzzle, index) for index in range(len(puzzle.operations))],
            "oneLane": puzzle.one_lane_us,
            "target": puzzle.target_us,
            "bound": puzzle.bound_us,
            "planner": puzzle.planner_us,
            "plannerNote": f"{puzzle.planned.schedule}; it measured {number(puzzle.planned.step_ms * 1e3, 'µs')}",
            "start": _plan(puzzle, puzzle.start),
            "planners": _plan(puzzle, puzzle.planners),
            "impossible": impossible,
            "objection": f"Right. No plan can beat the critical path's {bound}, so {target} is out of reach. "
            + brief.moral
            if impossible
            else f"It can be done: the critical path takes only {bound}, and the planner beats {target}.",
        },
        "plan": _plan(puzzle, outcome.written) | {"ownWaits": own_waits},
        "predicted": prediction and prediction.step_ms * 1e3,
        "slots": {slot.operation: [slot.start_us, slot.end_us] for slot in prediction.slots} if prediction else {},
        "faulty": outcome.deadlock.cycle if outcome.deadlock else _racing(outcome),
        "races": [[race.first, race.second] for race in outcome.races[:_RACES_SHOWN]],
        "state": "deadlock" if outcome.deadlock else "race" if outcome.races else "solved" if solved else "open",
        "messages": problems(puzzle, outcome) or [_progress(puzzle, brief, outcome, solved)],
    }


def problems(puzzle: Puzzle, outcome: Outcome) -> list[str]:
    if outcome.deadlock:
        return [str(outcome.deadlock)]
    more = len(outcome.races) - _RACES_SHOWN
    told = [_race_sentence(puzzle, race) for race in outcome.races[:_RACES_SHOWN]]
    return [*told, f"And {count(more, 'more race')}."] if more > 0 else told


def _progress(puzzle: Puzzle, brief: Brief, outcome: Outcome, solved: bool) -> str:
    assert outcome.prediction
    step_us = outcome.prediction.step_ms * 1e3
    if solved and outcome.written.lanes == puzzle.planners.lanes:
        return f"This is the planner's own plan. {brief.moral} Can you do better?"
    if solved:
        return f"Solved{', and faster than the planner' * (step_us < puzzle.planner_us - 0.05)}. {brief.moral}"
    return (
        f"No races, with {count(len(outcome.written.waits), 'wait')}. {number(step_us - puzzle.target_us, 'µs')} to go."
    )


def _racing(outcome: Outcome) -> list[int]:
    return sorted({index for race in outcome.races[:_RACES_SHOWN] for index in (race.first, race.second)})


def _race_sentence(puzzle: Puzzle, race: Race) -> str:
    first, second = (f"{index} ({', '.join(_names(puzzle, index))})" for index in (race.first, race.second))
    does = ("overwrite" if race.second_writes else "read") + f" {puzzle.file.tensors[race.buffer]}"
    did = "written" if race.first_writes else "read"
    if race.first_lane == race.second_lane:
        return f"Race: {second} would {does} before {first} has {did} it. They are in the wrong order on their lane."
    return (
        f"Race: {second} on lane {race.second_lane} may {does} before {first} on lane {race.first_lane} has {did} it."
    )


def _names(puzzle: Puzzle, index: int) -> tuple[str, str]:
    """Its layer and its role, such as ("layer1 B", "forward")."""
    node, role = puzzle.operations[index], puzzle.file.roles[index]
    layer = "update" if node.phase == "update" else "join" if node.phase == "forward" and role == "add" else node.layer
    piece = "" if node.fragment is None or puzzle.planned.fragments == 1 else f" {'AB'[node.fragment]}"
    return layer.strip("()") + piece, role


def _operation(puzzle: Puzzle, index: int) -> Payload:
    node, tensors, accesses = puzzle.operations[index], puzzle.file.tensors, puzzle.file.accesses[index]
    title, role = _names(puzzle, index)
    return {
        "title": title,
        "role": role,
        "name": node.name,
        "kind": "weight gradient" if role in ("weight gradient", "add gradients") else node.phase,
        "cost": node.cost_us,
        "after": node.after,
        "critical": index in puzzle.path.operations,
        "reads": list(dict.fromkeys(tensors[access.buffer] for access in accesses if not access.writes)),
        "writes": list(dict.fromkeys(tensors[access.buffer] for access in accesses if access.writes)),
    }


def _plan(puzzle: Puzzle, written: HandPlan) -> Payload:
    return {
        "lanes": [*written.lanes, *[()] * (puzzle.lanes - len(written.lanes))],
        "waits": [[wait.operation, wait.awaited] for wait in sorted(written.waits)],
    }


def measured_html(name: str, run: Run, key: str, *, current: bool, awaited: bool = False) -> str:
    """`run` is of a plan for this puzzle: the `current` one, or an earlier one. The page scrolls to one `awaited`."""
    puzzle = puzzle_named(name)
    result = next((one for one in run.results if one.spec == puzzle.by_hand), None)
    planned = run.result(puzzle.planned.schedule)
    if not (result and result.one_lane_step_ms and result.speedup and planned):
        return render("puzzle_run", run=run, result=None, current=current, awaited=awaited)
    prediction = puzzle.attempt(puzzle.parse(run.settings.plan or ""), add_waits=False).prediction
    assert prediction
    one_lane_ms = result.one_lane_step_ms

    def row(title: str, predicted_us: float, measured_ms: float) -> list[str]:
        measured = [number(measured_ms * 1e3), times(one_lane_ms / measured_ms)]
        return [title, number(predicted_us), times(puzzle.one_lane_us / predicted_us), *measured]

    rows = [
        row("One lane", puzzle.one_lane_us, one_lane_ms),
        row("The planner's plan", puzzle.planner_us, planned.step_ms),
        row("Your plan", prediction.step_ms * 1e3, result.step_ms),
    ]
    if serial := run.baseline:
        whole = "serial: the batch whole" if result.fragments > 1 else "serial: the update in one piece"
        rows.append([whole, DASH, DASH, number(serial.step_ms * 1e3), times(one_lane_ms / serial.step_ms)])
    panels = [measured_panel(run, result, "Your plan, measured")] if result.timeline else []
    if run.device.type == "cuda":  # A CPU's step is too long to share an axis with it.
        panels.insert(0, predicted_panel(run, "Your plan", prediction))
    return render(
        "puzzle_run",
        run=run,
        result=result,
        current=current,
        awaited=awaited,
        gain=one_lane_ms / result.step_ms,
        predicted_gain=puzzle.one_lane_us / (prediction.step_ms * 1e3),
        card=puzzle.run.device.name,
        same_card=hardware(run) == hardware(puzzle.run),
        table=Table(["", "Predicted (µs)", "Predicted gain", "Measured (µs)", "Measured gain"], rows),
        timeline=panels and timeline_payload(panels, key),
    )
