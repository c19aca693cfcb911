from itertools import combinations

import pytest

from lanework.engine.analysis.speedup import matched_share
from lanework.engine.analysis.technique_findings import hidden_share
from lanework.engine.spec.schedules import MODIFIERS, SCHEDULES
from lanework.workbench import store
from lanework.workbench.bench.techniques import recordings
from lanework.workbench.bench.training import BRANCH_NETWORKS, SUITES, file_name


def test_the_shipped_runs_match_the_recorded_benchmark_suite():
    entries = store.recorded_entries(techniques=False)
    suite = {file_name(settings): settings for settings in SUITES["recorded"].settings(BRANCH_NETWORKS)}
    assert {entry.path.name: entry.header.settings for entry in entries} == suite
    assert sum(entry.path.stat().st_size for entry in store.recorded_entries()) <= 10**7
    assert len({entry.header.network for entry in entries}) >= 8
    for run in (entry.load() for entry in entries):
        assert (run.status, run.device.type) == ("complete", "cuda")
        assert all(result.check.passed and matched_share(result) >= 0.99 for result in run.results)


def test_the_default_run_has_its_peak_rates():
    assert store.recorded_run("mini-inception-b32-f2").peaks


def test_fused_layer_norms_are_attributed_to_the_forward_pass():
    operations = store.recorded_run("hf-gpt2-small-b4").result("branch-parallel+fused").operations
    fused = [node for node in operations if node.name == "fused" and ".ln_" in node.layer]
    assert len({node.layer for node in fused if node.phase == "forward"}) == 2 * 12 + 1


@pytest.mark.parametrize(("phase", "first_stage"), [("forward", 0), ("backward", 1)])
def test_neighbouring_stages_work_on_different_fragments_at_once(phase, first_stage):
    """In the backward pass, stage 0 finishes each fragment before the next one reaches stage 1."""
    result = store.recorded_run("squeezenet1-1-b64-f4").result("pipelined")
    kernels = [kernel for kernel in result.timeline if kernel.phase == phase]
    together = {
        (min(a.lane, b.lane), max(a.lane, b.lane))
        for a, b in combinations(kernels, 2)
        if a.fragment != b.fragment and a.start_us < b.end_us and b.start_us < a.end_us
    }
    assert {(lane, lane + 1) for lane in range(first_stage, result.lanes - 1)} <= together


@pytest.fixture(scope="module")
def techniques():
    return {entry.path.name: entry.load() for entry in store.recorded_entries() if entry.header.title}


def test_each_technique_ships_with_a_checked_and_traced_run(techniques):
    files = ["mnist=t10k-images-idx3-ubyte.gz", "cifar10=cifar10_train_1300.npz", "cifar100=cifar100_train_1300.npz"]
    assert {name: run.settings for name, run in techniques.items()} == {
        r.file_name: r.settings for r in recordings(files)
    }
    results = [result for run in techniques.values() for result in run.results]
    assert all(result.check.passed and matched_share(result) >= 0.99 for result in results)
    assert all(point.check.passed for run in techniques.values() for sweep in run.sweeps for point in sweep.points)
    unrecorded = {"eager", "own-pooling", "own-kernels", "bucketed-casts", "by-hand"}
    assert {part for result in results for part in result.schedule.split("+")} == {*SCHEDULES, *MODIFIERS} - unrecorded


@pytest.mark.parametrize("network", ["lenet", "cifar-quick"])
def test_sixteen_shards_converge_as_the_whole_batch_does(techniques, network):
    run = techniques[f"batch-parallel-{network}-cpu.json.gz"]
    sharded = run.result("batch-parallel")
    assert sharded.fragments == 16 and sharded.losses[-1] < 0.9 * sharded.losses[0]
    assert sharded.losses == pytest.approx(run.baseline.losses, rel=1e-3) and sharded.accuracy == run.baseline.accuracy


def test_all_reduces_overlap_the_backward_pass(techniques):
    run = techniques["all-reduce-resnet50-one-rank.json.gz"]
    assert hidden_share(run.baseline.timeline) < 0.01 and hidden_share(run.result("branch-parallel").timeline) > 0.5
