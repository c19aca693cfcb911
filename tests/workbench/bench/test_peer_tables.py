"""The last table of `lanework bench`, on a recorded run with made-up peers."""

import pytest

from lanework.engine.runs.run import COMPILED_IN_GRAPH, PLAIN_GRAPH, BaselineTiming
from lanework.engine.runs.run_file import load_run, save_run
from lanework.workbench import store
from lanework.workbench.bench.peer_tables import FUSED, gains_of, merged, print_summary
from lanework.workbench.bench.peers import NETWORKS, settings_for


@pytest.fixture(scope="module")
def recorded():
    return load_run(next(entry.path for entry in store.recorded_entries() if entry.path.name.startswith("branchy")))


def run_of(recorded, network, step_ms, peer_ms=6.0, passed=True, **changes):
    """On one lane its step takes 4 ms."""
    own = recorded.result("branch-parallel")
    facts = {"schedule": FUSED, "step_ms": step_ms, "one_lane_step_ms": 4.0}
    own = own.model_copy(update=facts | {"check": own.check.model_copy(update={"passed": passed})})
    peers = BaselineTiming(name=PLAIN_GRAPH, step_ms=9.0), BaselineTiming(name=COMPILED_IN_GRAPH, step_ms=peer_ms)
    settings = recorded.settings.model_copy(update={"network": network, "compiled_peers": True})
    return recorded.model_copy(
        update={"settings": settings, "results": (recorded.baseline, own), "peers": peers} | changes
    )


def test_a_gain_is_over_the_fastest_peer_and_splits_into_kernels_and_overlap(recorded):
    (gain,) = gains_of([run_of(recorded, "a", 2.0), run_of(recorded, "b", 1.0, passed=False)], FUSED)
    assert (gain.peer.name, gain.whole, gain.kernels, gain.overlap) == (COMPILED_IN_GRAPH, 3.0, 1.5, 2.0)


def test_calls_merge_and_the_mean_says_what_it_leaves_out(recorded, tmp_path, capsys):
    elsewhere = {"versions": recorded.versions | {"torch": "0.1"}}
    earlier = run_of(recorded, "a", 6.0), run_of(recorded, "b", 8.0), run_of(recorded, "c", 1.0, **elsewhere), recorded
    for index, run in enumerate(earlier):
        save_run(run, tmp_path / f"{index}.json.gz")
    (tmp_path / "damaged.json.gz").write_text("?")
    print_summary(merged([run_of(recorded, "a", 2.0)], tmp_path), ["a", "b", "c"])
    said = " ".join(capsys.readouterr().out.split())
    assert "Geometric mean of 2: 1.50×, which is 1.50× by kernels and 1.00× by overlap. Worst: 0.75×" in said
    assert "leaves out 1 of the suite's 3: c." in said


def test_each_of_the_ten_has_its_own_batch_unless_one_is_given():
    assert [settings_for(name, None).batch for name in NETWORKS] == [32] * 7 + [16, 4, 4]
    assert {(settings_for(name, 2).batch, settings_for(name, 2).precision) for name in NETWORKS} == {(2, "bf16")}
