"""How a worker of the default suite shares the GPU."""

from types import SimpleNamespace

import pytest

from lanework.engine.activity import Activity
from lanework.engine.device import hardware
from lanework.engine.runs.run_file import load_run
from lanework.workbench.bench import baselines
from lanework.workbench.bench.gpu_sharing import GpuSharing
from lanework.workbench.store import recorded_run


def test_a_worker_times_alone_and_then_releases_its_memory(monkeypatch, tmp_path):
    events = []
    monkeypatch.setattr(hardware, "release_cached_memory", lambda device: events.append("released"))
    settings = baselines.settings_for("lenet", 2, device="cpu", schedules=("serial",), steps=1, profile=False)
    assert baselines.measure_network(settings, tmp_path / "run.json", SimpleNamespace(share=events.append)) == 0
    assert events[0] is True and events[-2:] == [False, "released"]
    assert load_run(tmp_path / "run.json").baseline.setup_s > 0


def test_a_search_keeps_the_gpu_while_it_captures_a_candidate():
    shared = []
    sharing = GpuSharing(shared.append)
    for name in ("FUSING", "SEARCHING", "CAPTURING", "CHECKING", "TIMING", "CHECKING", "TRACING"):
        sharing(Activity[name], "")
    assert shared == [True, False, False, False, False, True, False]


def test_only_the_waits_during_a_schedules_set_up_are_subtracted_from_it():
    clock = SimpleNamespace(now=0.0)

    def wait_100_s(sharing):
        clock.now += 100

    sharing = GpuSharing(wait_100_s, lambda: clock.now)
    run = recorded_run("unet-b32")
    results = []

    def announce(*names):
        for name in names:
            sharing(Activity[name], "")
            clock.now += 1

    def measure(schedule, *compile_activities):
        announce("PLANNING")  # For the device's peak rates, which are not part of the set-up.
        started = clock.now
        announce(*compile_activities)
        results.append(run.result(schedule).model_copy(update={"setup_s": clock.now - started + 0.5}))
        announce("TIMING", "CHECKING", "TRAINING", "TIMING")
        corrected = sharing.without_waits(run.model_copy(update={"results": tuple(results)}))
        return [result.setup_s for result in corrected.results]

    assert measure("serial", "CAPTURING", "CHECKING", "PLANNING") == pytest.approx([3.5])
    announce("PLANNING", "FUSING")  # This schedule fails to compile.
    assert measure("branch-parallel", "FUSING", "PLANNING") == pytest.approx([3.5, 2.5])
