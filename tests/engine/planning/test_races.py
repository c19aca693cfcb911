from dataclasses import replace

import networkx as nx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lanework.engine.errors import RaceError
from lanework.engine.planning.graph import Task, build_graph
from lanework.engine.planning.placement import around_critical_path, by_stage
from lanework.engine.planning.plan import Launch, Plan
from lanework.engine.planning.races import check_races
from tests.graphs import diamond, graphs

PLACEMENTS = st.sampled_from([around_critical_path, by_stage])


def happens_before(plan):
    """Return the order that a plan enforces, worked out without vector clocks."""
    order, last = nx.DiGraph(), {}
    for launch in plan.launches:
        order.add_node(launch.operation)
        earlier = [*launch.waits, *([last[launch.lane]] if launch.lane in last else [])]
        order.add_edges_from((other, launch.operation) for other in earlier)
        last[launch.lane] = launch.operation
    return nx.transitive_closure_dag(order)


def changed(plan, position, **changes):
    launches = list(plan.launches)
    launches[position] = replace(launches[position], **changes)
    return replace(plan, launches=tuple(launches))


@given(graphs(), PLACEMENTS, st.integers(1, 6))
def test_every_placement_keeps_every_dependency(graph, place, lanes):
    plan = place(graph, lanes)
    check_races(graph, plan)
    assert set(graph.edges) <= set(happens_before(plan).edges)
    assert plan.lanes <= lanes


@given(graphs(), PLACEMENTS, st.integers(2, 6))
def test_removing_any_needed_wait_is_caught(graph, place, lanes):
    plan = place(graph, lanes)
    broken = [
        changed(plan, position, waits=tuple(other for other in launch.waits if other != dropped))
        for position, launch in enumerate(plan.launches)
        for dropped in launch.waits
    ]
    broken = [broken_plan for broken_plan in broken if not set(graph.edges) <= set(happens_before(broken_plan).edges)]
    assume(broken)
    for broken_plan in broken:
        with pytest.raises(RaceError):
            check_races(graph, broken_plan)


VALID = Plan((Launch(0, 0), Launch(2, 1, (0,)), Launch(1, 0), Launch(3, 0, (2,), frees=(0,))), lanes=2)


def test_memory_may_not_be_reused_while_another_lane_reads_it():
    check_races(diamond(), VALID)
    with pytest.raises(RaceError, match="may reuse buffer 0 while task"):
        check_races(diamond(), changed(VALID, 2, frees=(0,)))


def test_only_the_allocating_lane_frees():
    with pytest.raises(RaceError, match="does not own"):
        check_races(diamond(), changed(VALID, 1, frees=(0,)))


def test_the_checker_does_not_trust_the_edges():
    graph = diamond()
    graph.remove_edge(0, 2)
    with pytest.raises(RaceError, match="does not wait for task 0"):
        check_races(graph, changed(VALID, 1, waits=()))


def test_a_missing_operation_is_caught():
    with pytest.raises(RaceError, match="each of 4 operations once"):
        check_races(diamond(), replace(VALID, launches=VALID.launches[:3]))


def test_random_operations_keep_their_order():
    graph = build_graph([Task("first", 1, draws_random=True), Task("second", 1, draws_random=True)])
    with pytest.raises(RaceError, match="second would draw"):
        check_races(graph, Plan((Launch(1, 0), Launch(0, 1)), lanes=2))
