"""The Schedule it yourself puzzles: their text, the JSON for the board, and the report on a plan that was run."""

import gzip
from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from lanework.engine.analysis.puzzle import Outcome, Puzzle, PuzzleFile
from lanework.engine.planning.races import Race
from lanework.engine.runs.folders import SUFFIX
from lanework.engine.runs.run import Run
from lanework.engine.spec.hand_plan import HandPlan
from lanework.sample_nets import RECORDED_PUZZLES

from .charts.timeline import Payload, measured_panel, predicted_panel, timeline_payload
from .render import render
from .tables import Table
from .wording import DASH, count, hardware, lane_noun, number, times

_MAX_RACES_SHOWN = 3
_MIN_LEAD_US = 0.05  # A plan beats the planner only if the difference would show in one decimal place.


@dataclass(frozen=True)
class PuzzleText:
    """What a student reads about one puzzle."""

    title: str
    task: str
    hints: tuple[str, str]  # The first gives the idea. The second gives moves that solve the puzzle from its start.
    takeaway: str  # Shown once the puzzle is solved.


class BoardRecord(BaseModel):
    """Something that the board in the browser sends. puzzle/payload.js has the same types."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, populate_by_name=True)


class WrittenPlan(BoardRecord):
    plan: str  # As `--plan` takes it.
    own_waits: bool = False  # The student places the waits, which Lanework otherwise adds.


class PuzzleProgress(BoardRecord):
    """What a student has done in a puzzle, apart from the plan that is on the board."""

    hints: int = 0  # How many hints are shown.
    saw_planner: bool = False  # The student has asked for the planner's plan.
    claimed: bool = False  # The student has answered that it cannot be done.
    solution: WrittenPlan | None = None  # The first plan of the student's own that beat the target.


PUZZLE_TEXTS = {
    "fork-and-join": PuzzleText(
        title="Fork and join",
        task="Three branches read the same batch, and their results are added. The whole step starts on one stream.",
        hints=(
            "Stream 0 needs only the longest chain, which the thick arrows show. Everything else can overlap it: the "
            "branches left and right, their join, three weight gradients, and the update of middle2.",
            "Start over, with the waits added for you. Move 0, 2, 10, 14 and 16 to stream 1, and 1 and 15 to stream 2, "
            "in that order.",
        ),
        takeaway="The short branches end before the longest does, so waiting for them costs no time.",
    ),
    "weight-gradients": PuzzleText(
        title="Weight gradients",
        task="Four layers form a chain with no branches. Yet part of the backward pass holds up no other layer.",
        hints=(
            "A layer's backward pass is two matrix multiplications. The layer before it needs the input gradient, "
            "but only the update needs the weight gradient. Also, layer4's update need not wait for the other layers.",
            "Start over, with the waits added for you. Move 10, 13 and 16 to stream 1, and 20 to stream 2, in that "
            "order.",
        ),
        takeaway="Weight gradients are off the critical path, so even a chain has work to overlap.",
    ),
    "two-micro-batches": PuzzleText(
        title="Two micro-batches",
        task="The batch is split into micro-batches A and B. Each has a forward and a backward pass, and their "
        "gradients are added for one update.",
        hints=(
            "B needs nothing from A until their gradients are added, so each micro-batch can have a stream of its own.",
            "Start over, with the waits added for you. Move 12 to 26 to stream 1, in that order.",
        ),
        takeaway="Micro-batches depend on each other only where their gradients are added, so one can fill the "
        "other's gaps.",
    ),
    "frozen-blocks": PuzzleText(
        title="Frozen blocks",
        task="A trainable adapter comes before three frozen residual blocks. Each block forks and then joins again.",
        hints=(
            "Follow the arrows. Can you find two operations where neither depends on the other?",
            "Each operation needs the result of the one before it. If no two can overlap, press It cannot be done.",
        ),
        takeaway="A residual connection does no work, and frozen layers have no weight gradients. Every operation is "
        "on the critical path, so more streams cannot help.",
    ),
}


@cache
def puzzle_named(name: str) -> Puzzle:
    """Load one of the recorded puzzles. `name` is a key of `PUZZLE_TEXTS`."""
    path = RECORDED_PUZZLES / f"{name}{SUFFIX}"
    return Puzzle(PuzzleFile.model_validate_json(gzip.decompress(path.read_bytes())))


def board_payload(name: str, outcome: Outcome, own_waits: bool, progress: PuzzleProgress | None = None) -> Payload:
    """Return the JSON for the board: the puzzle, the student's plan, and what that plan would do.

    `own_waits` is true if the student places the waits, and false if they are added automatically.
    """
    puzzle = puzzle_named(name)
    progress = progress or PuzzleProgress()
    prediction = outcome.prediction
    predicted_us = prediction.step_ms * 1e3 if prediction else None
    races = outcome.races[:_MAX_RACES_SHOWN]
    if outcome.deadlock:
        state = "deadlock"
        faulty = list(outcome.deadlock.cycle)
    else:
        faulty = sorted({index for race in races for index in (race.first, race.second)})
        if races:
            state = "race"
        elif _is_solved(puzzle, outcome, progress):
            state = "solved"
        else:
            state = "open"
    return {
        "puzzle": _puzzle_payload(name),
        "plan": _plan_payload(puzzle, outcome.written) | {"ownWaits": own_waits},
        "predicted": predicted_us,
        "slots": {slot.operation: [slot.start_us, slot.end_us] for slot in prediction.slots} if prediction else {},
        "faulty": faulty,
        "races": [[race.first, race.second] for race in races],
        "state": state,
        "messages": problems(puzzle, outcome) or [_progress_message(name, outcome, progress)],
    }


def _is_solved(puzzle: Puzzle, outcome: Outcome, progress: PuzzleProgress) -> bool:
    """Return whether the student has the right answer: a plan of their own that beats the target, or that none can."""
    if puzzle.is_impossible:
        return progress.claimed
    is_borrowed = progress.saw_planner and puzzle.is_planners(outcome.written)
    return puzzle.beats_target(outcome) and not is_borrowed


def _puzzle_payload(name: str) -> Payload:
    """Return the part of the board's JSON that does not depend on the student's plan."""
    puzzle = puzzle_named(name)
    text = PUZZLE_TEXTS[name]
    return {
        "name": name,
        "task": text.task,
        "hints": text.hints,
        "origin": f"Costs recorded on {hardware(puzzle.run)}, {puzzle.run.created:%Y-%m-%d}",
        "operations": [_operation_payload(puzzle, index) for index in range(len(puzzle.operations))],
        "oneLane": puzzle.one_lane_us,
        "target": puzzle.target_us,
        "bound": puzzle.bound_us,
        "planner": puzzle.planner_us,
        "plannerNote": f"{puzzle.planned.schedule}, measured {number(puzzle.planned.step_ms * 1e3, 'µs')}",
        "start": _plan_payload(puzzle, puzzle.start),
        "planners": _plan_payload(puzzle, puzzle.planner_solution),
        "impossible": puzzle.is_impossible,
        "objection": _reply_to_claim(name),
    }


def _reply_to_claim(name: str) -> str:
    """Return the reply to a student who claims that the target cannot be reached."""
    puzzle = puzzle_named(name)
    bound = number(puzzle.bound_us, "µs")
    target = f"{puzzle.target_us} µs"
    if puzzle.is_impossible:
        takeaway = PUZZLE_TEXTS[name].takeaway
        return f"Right. No plan can beat the critical path's {bound}, so {target} is out of reach. {takeaway}"
    return f"It can be done: the critical path takes only {bound}, and the planner beats {target}."


def _operation_payload(puzzle: Puzzle, index: int) -> Payload:
    operation = puzzle.operations[index]
    role = puzzle.file.roles[index]
    accesses = puzzle.file.accesses[index]
    reads = [puzzle.file.tensors[access.buffer] for access in accesses if not access.writes]
    writes = [puzzle.file.tensors[access.buffer] for access in accesses if access.writes]
    return {
        "title": operation_title(puzzle, index),
        "role": role,
        "name": operation.name,
        "kind": "weight gradient" if role in ("weight gradient", "add gradients") else operation.phase,
        "cost": operation.cost_us,
        "after": operation.after,
        "critical": index in puzzle.path.operations,
        "reads": list(dict.fromkeys(reads)),
        "writes": list(dict.fromkeys(writes)),
    }


def operation_title(puzzle: Puzzle, index: int) -> str:
    """Return an operation's layer and micro-batch, such as `layer1 B`."""
    operation = puzzle.operations[index]
    if operation.phase == "update":
        title = "update"
    elif operation.phase == "forward" and puzzle.file.roles[index] == "add":
        title = "join"
    else:
        title = operation.layer.strip("()")
    if operation.fragment is not None and puzzle.planned.fragments > 1:
        title += f" {'AB'[operation.fragment]}"
    return title


def _plan_payload(puzzle: Puzzle, plan: HandPlan) -> Payload:
    empty_lanes = [()] * (puzzle.lanes - len(plan.lanes))
    return {
        "lanes": [*plan.lanes, *empty_lanes],
        "waits": [[wait.operation, wait.awaited] for wait in sorted(plan.waits)],
    }


def problems(puzzle: Puzzle, outcome: Outcome) -> list[str]:
    """Describe a plan's deadlock or its first few races. A valid plan has no problems."""
    if outcome.deadlock:
        return [str(outcome.deadlock)]
    messages = [race_message(puzzle, race) for race in outcome.races[:_MAX_RACES_SHOWN]]
    if len(outcome.races) > _MAX_RACES_SHOWN:
        messages.append(f"({len(outcome.races)} races in all.)")
    return messages


def race_message(puzzle: Puzzle, race: Race) -> str:
    """Describe a race by its two operations and their tensor."""

    def describe(index: int) -> str:
        return f"{index} ({operation_title(puzzle, index)}, {puzzle.file.roles[index]})"

    first = describe(race.first)
    second = describe(race.second)
    second_access = f"{'overwrite' if race.second_writes else 'read'} {puzzle.file.tensors[race.buffer]}"
    first_access = "written" if race.first_writes else "read"
    if race.first_lane == race.second_lane:
        return (
            f"Race: {second} would {second_access} before {first} has {first_access} it. "
            "They are in the wrong order on their stream."
        )
    return (
        f"Race: {second} on stream {race.second_lane} may {second_access} "
        f"before {first} on stream {race.first_lane} has {first_access} it."
    )


def _progress_message(name: str, outcome: Outcome, progress: PuzzleProgress) -> str:
    """Say how a plan with no race or deadlock compares with the target."""
    puzzle = puzzle_named(name)
    text = PUZZLE_TEXTS[name]
    assert outcome.prediction
    step_us = outcome.prediction.step_ms * 1e3
    is_planners = puzzle.is_planners(outcome.written)
    if puzzle.is_impossible and progress.claimed:
        return _reply_to_claim(name)
    if is_planners and progress.saw_planner:
        if puzzle.beats_target(outcome):
            return f"This is the planner's own plan. {text.takeaway} Can you find another?"
        return "This is the planner's own plan, and it misses the time to beat too."
    if not puzzle.beats_target(outcome):
        waits = count(len(outcome.written.waits), "wait")
        return f"No races, with {waits}. {number(step_us - puzzle.target_us, 'µs')} to go."
    if is_planners:
        return f"Solved. The planner chose this plan too, and there are other solutions. {text.takeaway}"
    if step_us < puzzle.planner_us - _MIN_LEAD_US:
        return f"Solved, and faster than the planner. {text.takeaway}"
    return f"Solved. {text.takeaway}"


def measured_html(name: str, run: Run, key: str, *, current: bool, awaited: bool = False) -> str:
    """Return the HTML that compares a run of a student's plan with its prediction.

    `current` is false if the board has changed since the run. If `awaited` is true, the student has been waiting for
    this result, and the page scrolls to it.
    """
    puzzle = puzzle_named(name)
    result = next((result for result in run.results if result.spec == puzzle.by_hand), None)
    planned = run.result(puzzle.planned.schedule)
    if not (result and result.one_lane_step_ms and result.speedup and planned):
        return render("puzzle_run", run=run, result=None, current=current, awaited=awaited)
    prediction = puzzle.attempt(puzzle.parse(run.settings.plan or ""), add_waits=False).prediction
    assert prediction
    predicted_us = prediction.step_ms * 1e3
    one_lane_ms = result.one_lane_step_ms

    def row(title: str, predicted_us: float | None, measured_ms: float) -> list[str]:
        predicted_gain = times(puzzle.one_lane_us / predicted_us) if predicted_us else DASH
        measured_gain = times(one_lane_ms / measured_ms)
        return [title, number(predicted_us), predicted_gain, number(measured_ms * 1e3), measured_gain]

    rows = [
        row(f"One {lane_noun(run)}", puzzle.one_lane_us, one_lane_ms),
        row("The planner's plan", puzzle.planner_us, planned.step_ms),
        row("Your plan", predicted_us, result.step_ms),
    ]
    if run.baseline:
        title = "serial, with the batch unsplit" if result.fragments > 1 else "serial, with the update unsplit"
        rows.append(row(title, None, run.baseline.step_ms))

    panels = []
    if run.device.type == "cuda":  # A step on a CPU is too long to share an axis with the prediction for a GPU.
        panels.append(predicted_panel(run, "Your plan", prediction))
    if result.timeline:
        panels.append(measured_panel(run, result, "Your plan, measured"))
    return render(
        "puzzle_run",
        run=run,
        result=result,
        current=current,
        awaited=awaited,
        gain=one_lane_ms / result.step_ms,
        predicted_gain=puzzle.one_lane_us / predicted_us,
        recorded_gpu=puzzle.run.device.name,
        same_gpu=hardware(run) == hardware(puzzle.run),
        table=Table(["", "Predicted (µs)", "Predicted gain", "Measured (µs)", "Measured gain"], rows),
        timeline=timeline_payload(panels, key) if panels else None,
    )
