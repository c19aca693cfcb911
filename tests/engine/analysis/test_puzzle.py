import itertools
import re
from dataclasses import replace

import pytest

from lanework.engine import run_experiment
from lanework.engine.spec.hand_plan import HandPlan
from lanework.workbench.bench.puzzles import RECORDINGS, file_for
from lanework.workbench.jobs.networks import load_workload
from lanework.workbench.present.puzzles import PUZZLE_TEXTS, PuzzleProgress, board_payload, measured_html, puzzle_named

SOLUTIONS = {
    "fork-and-join": "3-4-5-6-7-8-9-11-12-13-17_0-2-14-10-16_1-15",
    "weight-gradients": "0-1-2-3-4-5-6-7-8-9-11-12-14-15-17-18-19-21_10-13-16_20",
    "two-micro-batches": "0-1-12-13-10-11-23-24-25-27_2-14-9-21-8-20-22_3-4-5-6-7-15-16-17-18-19-26",
}


def board(name, text, own_waits=False, **progress):
    puzzle = puzzle_named(name)
    outcome = puzzle.attempt(puzzle.parse(text), add_waits=not own_waits)
    return board_payload(name, outcome, own_waits, PuzzleProgress(**progress))


def following(hint, start):
    """Return the plan that results from making a hint's moves, each to the end of its stream."""
    lanes = [list(start.lanes[0]), [], []]
    for numbers, lane in re.findall(r"(\d[\d, ando t]*?) to stream (\d)", hint):
        operations = [int(number) for number in re.findall(r"\d+", numbers)]
        for operation in range(operations[0], operations[1] + 1) if " to " in numbers else operations:
            lanes[0].remove(operation)
            lanes[int(lane)].append(operation)
    return HandPlan(tuple(map(tuple, lanes)))


@pytest.mark.parametrize("name", PUZZLE_TEXTS)
def test_a_puzzle_was_recorded_on_a_gpu_and_is_the_step_that_runs_today(name):
    puzzle = puzzle_named(name)
    assert (puzzle.run.settings, puzzle.run.device.type) == (RECORDINGS[name], "cuda")
    assert 12 <= len(puzzle.operations) <= 30 and puzzle.planned.check.passed
    assert file_for(puzzle.run) == puzzle.file
    assert [tuple(sorted(puzzle.graph.pred[n])) for n in puzzle.graph] == [node.after for node in puzzle.operations]
    assert puzzle.planner_us == pytest.approx(puzzle.planned.step_ms * 1e3, rel=0.2)


@pytest.mark.parametrize("name", SOLUTIONS)
def test_one_lane_misses_the_target_but_the_hinted_plan_and_the_planner_beat_it(name):
    puzzle = puzzle_named(name)
    hinted = following(PUZZLE_TEXTS[name].hints[-1], puzzle.start)
    answers = [board(name, str(plan)) for plan in (puzzle.start, hinted, puzzle.planner_solution)]
    assert [answer["state"] for answer in answers] == ["open", "solved", "solved"]
    assert board(name, str(hinted), saw_planner=True)["state"] == "solved"
    assert answers[0]["predicted"] == pytest.approx(puzzle.one_lane_us)
    assert puzzle.bound_us <= answers[1]["predicted"] and not answers[0]["puzzle"]["impossible"]


def test_moving_everything_off_the_critical_path_solves_puzzle_1_as_its_first_hint_says():
    puzzle = puzzle_named("fork-and-join")
    others = sorted(set(range(len(puzzle.operations))) - set(puzzle.path.operations))
    assert others == [0, 1, 2, 10, 14, 15, 16]  # Two branches, their join, three weight gradients and one update.
    chain = tuple(sorted(puzzle.path.operations))
    for second_stream in itertools.chain.from_iterable(itertools.combinations(others, size) for size in (0, 3)):
        plan = HandPlan((chain, second_stream, tuple(other for other in others if other not in second_stream)))
        assert board("fork-and-join", str(plan))["state"] == "solved", plan


@pytest.mark.parametrize("name", SOLUTIONS)
def test_the_planners_plan_is_a_solution_unless_the_student_asked_for_it(name):
    lanes = puzzle_named(name).planner_solution.lanes
    for plan in (HandPlan(lanes), HandPlan(lanes[::-1])):
        unaided, asked = board(name, str(plan)), board(name, str(plan), saw_planner=True)
        assert unaided["state"] == "solved" and unaided["messages"][0].startswith("Solved")
        assert asked["state"] == "open" and asked["messages"][0].startswith("This is the planner's own plan")


@pytest.mark.parametrize("name", PUZZLE_TEXTS)
def test_it_cannot_be_done_solves_only_the_puzzle_whose_hint_says_so(name):
    answer = board(name, str(puzzle_named(name).start), claimed=True)
    assert (answer["state"] == "solved") == ("press It cannot be done" in PUZZLE_TEXTS[name].hints[-1])
    assert (answer["state"] == "solved") == (name not in SOLUTIONS)


def test_more_lanes_cannot_help_the_frozen_blocks():
    puzzle = puzzle_named("frozen-blocks")
    assert len(puzzle.path.operations) == len(puzzle.operations)
    answer = board("frozen-blocks", "0-2-4-6-7-8-9-11-13-15-16-17_1-3-5-10-12-14")
    assert answer["puzzle"]["impossible"] and answer["predicted"] >= puzzle.one_lane_us > puzzle.target_us


def test_each_missing_wait_is_a_race_that_names_both_operations_and_their_tensor():
    puzzle = puzzle_named("weight-gradients")
    written = puzzle.attempt(puzzle.parse(SOLUTIONS["weight-gradients"]), add_waits=True).written
    assert board("weight-gradients", str(written), True)["state"] == "solved"
    messages = []
    for wait in written.waits:
        answer = board("weight-gradients", str(replace(written, waits=written.waits - {wait})), True)
        assert answer["state"] == "race"
        messages += answer["messages"]
    assert (
        "Race: 20 (update, layer4) on stream 2 may overwrite layer4.weight before 11 (layer4, input gradient) "
        "on stream 0 has read it." in messages
    )


@pytest.mark.parametrize("name", ["fork-and-join", "two-micro-batches"])
def test_a_plan_runs_as_written_and_passes_the_check(name, device):
    puzzle = puzzle_named(name)
    written = puzzle.attempt(puzzle.parse(SOLUTIONS[name]), add_waits=True).written
    settings = puzzle.settings_for(written).model_copy(update={"device": device, "steps": 1})
    run = run_experiment(load_workload(settings), settings)
    result = run.results[-1]
    assert run.status == "complete" and result.check.passed and puzzle.is_attempted_in(run.settings)
    for lane, operations in enumerate(written.lanes):
        assert tuple(launch.operation for launch in result.plan if launch.lane == lane) == operations
    assert f"{result.one_lane_step_ms / result.step_ms:.2f}×" in measured_html(name, run, "", current=True)


def test_a_plan_with_a_race_never_runs():
    puzzle = puzzle_named("fork-and-join")
    settings = puzzle.settings_for(puzzle.parse(SOLUTIONS["fork-and-join"]))
    settings = settings.model_copy(update={"device": "cpu", "steps": 1, "schedules": settings.schedules[-1:]})
    run = run_experiment(load_workload(settings), settings)
    assert run.status == "failed" and "does not wait for" in run.error
    assert [result.schedule for result in run.results] == ["serial"]
    assert "does not wait for" in measured_html("fork-and-join", run, "", current=True)
