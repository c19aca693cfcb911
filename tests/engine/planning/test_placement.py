from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from lanework.engine.planning.graph import Access, Task, build_graph, critical_path
from lanework.engine.planning.placement import (
    Switches,
    around_critical_path,
    balance,
    by_bound,
    by_part,
    by_stage,
    one_lane,
)
from lanework.engine.planning.plan import one_at_a_time
from lanework.engine.planning.races import check_races
from tests.graphs import diamond, graphs


def test_edges_follow_byte_ranges():
    def task(start, stop, writes):
        return Task("", 1, (Access(0, start, stop, writes),))

    graph = build_graph([task(0, 4, True), task(4, 8, True), task(0, 8, False), task(0, 8, False), task(0, 4, True)])
    assert set(graph.edges) == {(0, 2), (1, 2), (0, 3), (1, 3), (0, 4), (2, 4), (3, 4)}


def test_the_critical_path_gets_the_urgent_lane():
    assert critical_path(diamond(), [1, 10, 4, 1]) == [0, 1, 3]
    plan = around_critical_path(diamond(), 4)
    assert {launch.operation: launch.lane for launch in plan.launches} == {0: 0, 1: 0, 2: 1, 3: 0}
    assert plan.urgent_lanes == (0,)


def test_one_lane_frees_a_buffer_right_after_its_last_use():
    assert [launch.frees for launch in one_lane(diamond()).launches] == [(), (), (), (0,)]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4))
def test_stages_are_as_even_as_possible(costs, stages):
    assigned = balance(costs, stages)
    heaviest = max(sum(c for c, s in zip(costs, assigned, strict=True) if s == stage) for stage in range(stages))
    cuts = combinations(range(1, len(costs)), min(stages, len(costs)) - 1)
    assert assigned == sorted(assigned) and max(assigned) < stages
    assert heaviest == min(max(sum(costs[a:b]) for a, b in pairwise([0, *cut, len(costs)])) for cut in cuts)


def test_a_stage_finishes_a_fragment_before_it_starts_the_next():
    """Stages that advance all fragments in lockstep would leave nothing to overlap."""
    tasks = [
        Task("", 10, (Access(fragment, 0, 8, True),), site=site, fragment=fragment)
        for fragment in range(3)
        for site in range(6)
    ]
    plan = by_stage(build_graph(tasks), 2)
    first_stage = [tasks[launch.operation].fragment for launch in plan.launches if launch.lane == 0]
    assert first_stage == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def lanes_of(plan):
    return {launch.operation: launch.lane for launch in plan.launches}


def test_a_barrier_makes_every_lane_wait_for_all_that_came_before():
    """3 needs only 0 and 1, but 2 is issued before it."""
    reads = [(), (), (), (0, 1), (2,)]
    tasks = [
        Task("", 1, (Access(n, 0, 8, True), *(Access(b, 0, 8, False) for b in buffers)), part=lane)
        for n, (buffers, lane) in enumerate(zip(reads, (0, 1, 2, 0, 2), strict=True))
    ]
    events, barriers = (by_part(build_graph(tasks), switches=Switches(events=on)) for on in (True, False))
    assert [set(launch.waits) for launch in events.launches[3:]] == [{1}, set()]
    assert [set(launch.waits) for launch in barriers.launches[3:]] == [{1, 2}, {0, 1}]


def test_without_priority_ready_operations_go_in_recorded_order():
    graph = build_graph([Task("", cost) for cost in (1, 1, 9)])
    assert lanes_of(around_critical_path(graph, 2))[2] == 0
    plan = around_critical_path(graph, 2, switches=Switches(priority=False))
    assert [launch.operation for launch in plan.launches] == [0, 1, 2] and not plan.urgent_lanes


def test_each_kind_of_bound_has_a_lane_and_communication_has_the_last():
    bounds = ["memory", "compute", "latency", "memory", "compute"]
    graph = build_graph([*(Task("", 5, bound=bound) for bound in bounds), Task("", 5, communicates=True)])
    assert lanes_of(by_bound(graph, 3)) == {0: 1, 1: 0, 2: 2, 3: 1, 4: 0, 5: 3}


@given(graphs(), st.integers(2, 5), st.booleans(), st.booleans())
def test_no_ablation_switch_causes_a_race(graph, lanes, priority, events):
    for place in (around_critical_path, by_stage, by_bound):
        plan = place(graph, lanes, switches=Switches(priority, events))
        check_races(graph, plan)
        check_races(graph, one_at_a_time(plan))
        assert set(lanes_of(plan).values()) | {0} == set(range(plan.lanes))
