from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from lanework.engine.analysis.matching import match_events
from lanework.engine.analysis.traces.events import DeviceEvent
from lanework.engine.planning.graph import tasks_of
from lanework.engine.planning.placement import around_critical_path, one_lane
from tests.graphs import diamond, graphs


def kernel(name, kind="kernel"):
    return DeviceEvent(name, kind, 0, 1, "7")


def replay(graph, plan, expected):
    """Return the events that a trace of the plan would show, and the operation behind each."""
    ended, free, events = {}, {}, []
    for launch in plan.launches:
        now = max([free.get(launch.lane, 0), *(ended[other] for other in launch.waits)])
        for event in expected[launch.operation]:
            length = tasks_of(graph)[launch.operation].cost_us + 2
            events.append(
                (replace(event, start_us=now, duration_us=length, stream=f"s{launch.lane}"), launch.operation)
            )
            now += length
        ended[launch.operation] = free[launch.lane] = now
    return zip(*sorted(events, key=lambda pair: pair[0].start_us), strict=True)


@given(graphs(), st.integers(2, 5), st.data())
def test_identical_kernels_on_several_lanes_are_all_matched(graph, lanes, data):
    plan = around_critical_path(graph, lanes)
    first = {launch.lane: launch.operation for launch in reversed(plan.launches)}.values()
    names = st.lists(st.sampled_from("ab"), max_size=2)
    expected = [[kernel(name) for name in ([f"own {n}"] if n in first else data.draw(names))] for n in graph]
    events, operations = replay(graph, plan, expected)
    assert [match.operation for match in match_events(events, expected, plan)] == list(operations)


def test_an_unknown_kernel_stays_unmatched_and_a_lost_one_is_skipped():
    expected = [[kernel("a")], [kernel("b")], [kernel("c")], [kernel("b")]]
    matches = match_events([kernel("a"), kernel("unknown"), kernel("c"), kernel("b")], expected, one_lane(diamond()))
    assert [match and match.operation for match in matches] == [0, None, 2, 3]


def test_a_graph_may_turn_a_memset_into_a_kernel():
    expected = [[kernel("Memset (Device)", "memset")], [], [], []]
    assert match_events([kernel("memset32")], expected, one_lane(diamond())) == [(0, 0)]
