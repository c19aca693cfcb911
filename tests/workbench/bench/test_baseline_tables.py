"""The summary table of `lanework bench`, on a recorded Run with made-up baselines."""

import pytest

from lanework.engine.runs.run import COMPILED_IN_GRAPH, PLAIN_GRAPH, BaselineTiming
from lanework.engine.runs.run_file import load_run, save_run
from lanework.workbench import store
from lanework.workbench.bench.baseline_tables import AUTO_FUSED, print_summary, speedups_of, with_earlier_runs
from lanework.workbench.bench.baselines import NETWORKS, settings_for


@pytest.fixture(scope="module")
def recorded():
    return load_run(next(entry.path for entry in store.recorded_entries() if entry.path.name.startswith("branchy")))


def run_of(recorded, network, step_ms, passed=True, **changes):
    """Return a Run whose fastest baseline takes 6 ms, and whose fused step takes 4 ms on one stream."""
    result = recorded.result("branch-parallel")
    check = result.check.model_copy(update={"passed": passed})
    result = result.model_copy(
        update={"schedule": AUTO_FUSED, "step_ms": step_ms, "one_lane_step_ms": 4.0, "check": check}
    )
    baselines = BaselineTiming(name=PLAIN_GRAPH, step_ms=9.0), BaselineTiming(name=COMPILED_IN_GRAPH, step_ms=6.0)
    settings = recorded.settings.model_copy(update={"network": network, "compiled_peers": True})
    return recorded.model_copy(
        update={"settings": settings, "results": (recorded.baseline, result), "peers": baselines} | changes
    )


def test_a_speedup_is_over_the_fastest_baseline_and_splits_into_kernels_and_overlap(recorded):
    (speedup,) = speedups_of([run_of(recorded, "a", 2.0), run_of(recorded, "b", 1.0, passed=False)], AUTO_FUSED)
    assert speedup.baseline.name == COMPILED_IN_GRAPH
    assert (speedup.total, speedup.from_kernels, speedup.from_overlap) == (3.0, 1.5, 2.0)


def test_the_summary_includes_earlier_runs_and_names_missing_networks(recorded, tmp_path, capsys):
    other_torch = {"versions": recorded.versions | {"torch": "0.1"}}
    earlier = (
        run_of(recorded, "a", 6.0),
        run_of(recorded, "b", 8.0),
        run_of(recorded, "c", 1.0, **other_torch),
        recorded,
    )
    for index, run in enumerate(earlier):
        save_run(run, tmp_path / f"{index}.json.gz")
    (tmp_path / "damaged.json.gz").write_text("?")
    print_summary(with_earlier_runs([run_of(recorded, "a", 2.0)], tmp_path), ["a", "b", "c"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "Geometric mean of 2: 1.50×, which is 1.50× from kernels and 1.00× from overlap. Worst: 0.75×" in printed
    assert "leaves out 1 of the suite's 3: c." in printed


def test_each_network_has_its_own_batch_unless_one_is_given():
    assert [settings_for(name, None).batch for name in NETWORKS] == [32] * 7 + [16, 4, 4]
    assert {(settings_for(name, 2).batch, settings_for(name, 2).precision) for name in NETWORKS} == {(2, "bf16")}
