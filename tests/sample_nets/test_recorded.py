from itertools import combinations

from lanework.engine.analysis.speedup import matched_share
from lanework.workbench import store
from lanework.workbench.bench.training import BRANCH_NETWORKS, SUITES, file_name


def test_the_shipped_runs_are_those_that_one_command_records():
    entries = store.recorded_entries()
    suite = {file_name(settings): settings for settings in SUITES["recorded"].settings(BRANCH_NETWORKS)}
    assert {entry.path.name: entry.header.settings for entry in entries} == suite
    assert sum(entry.path.stat().st_size for entry in entries) <= 10**7
    assert len({entry.header.network for entry in entries}) >= 8
    for run in (entry.load() for entry in entries):
        assert (run.status, run.device.type) == ("complete", "cuda")
        assert all(result.check.passed and matched_share(result) >= 0.99 for result in run.results)


def test_neighbouring_stages_work_on_different_fragments_at_once_in_the_backward_pass():
    result = store.recorded_run("squeezenet1-1-b64-f4").result("pipelined")
    backward = [kernel for kernel in result.timeline if kernel.phase == "backward"]
    together = {
        (min(a.lane, b.lane), max(a.lane, b.lane))
        for a, b in combinations(backward, 2)
        if a.fragment != b.fragment and a.start_us < b.end_us and b.start_us < a.end_us
    }
    assert {(lane, lane + 1) for lane in range(result.lanes - 1)} <= together
