from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanework.engine.errors import DeadlockError, InputError
from lanework.engine.planning.by_hand import as_written, with_needed_waits, written_form
from lanework.engine.planning.races import Race, races_in
from lanework.engine.spec.hand_plan import HandPlan
from lanework.engine.spec.settings import Settings
from tests.graphs import diamond, graphs


def parse(text):
    return HandPlan.parse(text, 4)


@pytest.mark.parametrize("text", ["0-1-3w2_2w0", "_0-1-2-3", "0__1w0-2-3w0w1"])
def test_a_plan_survives_a_round_trip_through_text(text):
    assert str(written_form(as_written(diamond(), parse(text)))) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, "Bad plan") for text in ("", "_", "0,1", "0--1", "0-w1", "0-\u0661", "-1", "0-" + "9" * 5000)),
        ("0_1_2_3_0", "5 lanes"),
        ("0-1-2", "operation 3 nowhere"),
        ("0-1-2-3_1", "operation 1 more than once"),
        ("0-1-2-3w4", "operation 4, but this step's are 0 to 3"),
    ],
)
def test_a_bad_plan_is_refused_with_the_reason(text, words):
    with pytest.raises(InputError, match=words):
        as_written(diamond(), parse(text))


@pytest.mark.parametrize("values", [{"plan": "0"}, {"schedules": ("branch-parallel+by-hand",)}])
def test_a_plan_and_its_schedule_need_each_other(values):
    with pytest.raises(InputError, match="need each other"):
        Settings.parse(network="puzzle", **values)


def test_a_missing_wait_is_a_race_on_a_named_buffer():
    assert list(races_in(diamond(), as_written(diamond(), parse("0-1-3_2w0")))) == [Race(2, 3, 1, 0, 2, True, False)]
    assert [(r.first, r.second) for r in races_in(diamond(), as_written(diamond(), parse("1-0-2-3")))] == [(0, 1)]


@pytest.mark.parametrize(
    ("text", "cycle", "words"),
    [
        ("0w3-1-2_3w2", {0, 2, 3}, ["0 waits for 3", "3 waits for 2", "2 is behind 0 on lane 0"]),
        ("0-1w1-2-3", {1}, ["1 waits for 1"]),
        ("0w1_1w0-2-3", {0, 1}, ["0 waits for 1", "1 waits for 0"]),
    ],
)
def test_a_cycle_is_a_deadlock(text, cycle, words):
    with pytest.raises(DeadlockError) as caught:
        as_written(diamond(), parse(text))
    assert set(caught.value.cycle) == cycle and all(clause in str(caught.value) for clause in words)


def test_an_operation_placed_before_its_input_always_deadlocks():
    with pytest.raises(DeadlockError, match="3 waits for 1"):
        with_needed_waits(diamond(), parse("0-3-1_2"))


@given(graphs(12), st.data())
def test_the_added_waits_are_enough_and_each_is_needed(graph, data):
    lane_of = data.draw(st.lists(st.integers(0, 2), min_size=len(graph), max_size=len(graph)))
    lanes = tuple(tuple(n for n in graph if lane_of[n] == lane) for lane in range(3))
    written = with_needed_waits(graph, HandPlan(lanes))
    assert not list(races_in(graph, as_written(graph, written)))
    for wait in written.waits:
        assert list(races_in(graph, as_written(graph, replace(written, waits=written.waits - {wait}))))
