import pytest

from lanework.workbench.present import wording
from lanework.workbench.present.charts.timeline import measured_panel
from lanework.workbench.store import recorded_run


@pytest.mark.parametrize(
    ("name", "schedule", "first_row", "lane_count"),
    [
        ("unet-b32", "branch-parallel", "stream 0", "5 streams"),
        ("techniques/batch-parallel-lenet-cpu", "serial", "thread 0", "1 thread"),
        ("techniques/batch-parallel-lenet-cpu", "batch-parallel", "process 0", "16 processes"),
    ],
)
def test_a_lane_is_named_for_what_it_was_in_the_run(name, schedule, first_row, lane_count):
    run = recorded_run(name)
    result = run.result(schedule)
    assert measured_panel(run, result).lanes[0] == first_row
    assert wording.lane_count(run, result) == lane_count


def test_a_panel_lists_its_high_priority_streams():
    run = recorded_run("unet-b32")
    assert 0 in measured_panel(run, run.result("branch-parallel")).high_priority_lanes
