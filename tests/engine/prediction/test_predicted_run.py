import pytest
import torch
from torch import nn

from lanework.engine import InputError, Settings, Workload, load_run, save_run
from lanework.engine.analysis.simulator import simulate, step_of
from lanework.engine.prediction.predicted_run import predict_run
from lanework.engine.spec.predictable import predictable_part, require_predictable
from lanework.workbench.jobs.networks import predict_network
from tests.predicted import predicted
from tests.training import make_workload, two_branches


def predict(build, **settings):
    return predict_run(lambda _: build(), Settings.parse(**{"network": "test", "schedules": ()} | settings))


def test_a_predicted_run_has_timelines_and_nothing_measured(tmp_path):
    run = predicted()
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    assert run.device.name == "NVIDIA H200" and run.workload.layers
    serial, parallel, pipelined = run.results
    assert (serial.lanes, serial.speedup, serial.overlap_share) == (1, 1, 0)
    assert parallel.lanes > 1 and parallel.overlap_share > 0 and parallel.step_ms < parallel.one_lane_step_ms
    assert {node.fragment for node in pipelined.operations} == {0, 1, None}
    for result in run.results:
        assert result.check is None and not result.losses and not result.nvml.samples and not result.rounds_ms
        assert result.speedup == pytest.approx(serial.step_ms / result.step_ms)
        kernels = {kernel.operation: kernel for kernel in result.timeline}
        for index, node in enumerate(result.operations):
            assert all(kernels[earlier].end_us <= kernels[index].start_us + 0.002 for earlier in node.after)
        assert max(kernel.end_us for kernel in result.timeline) == pytest.approx(1e3 * result.step_ms, abs=0.01)
        assert simulate(step_of(run, result)).step_ms == pytest.approx(result.step_ms, rel=0.01)  # As What if does.


def test_micro_batches_save_memory_and_keep_the_result():
    def build():
        layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return Workload(nn.Sequential(*layers), input_shape=(3, 128, 128))

    whole, accumulated = (predict(build, schedules=("pipelined",), batch=256, accumulate=count) for count in (1, 8))
    activation_mib = 256 * 64 * 126 * 126 * 4 / 2**20
    assert 3 * activation_mib < whole.baseline.peak_memory_mib < 6 * activation_mib
    assert accumulated.baseline.peak_memory_mib < whole.baseline.peak_memory_mib / 4
    assert "BatchNorm" in whole.result("pipelined").maths_note and accumulated.result("pipelined").same_maths


def test_a_network_larger_than_any_memory_gets_a_warning():
    run = predict(lambda: Workload(nn.Sequential(nn.Linear(64, 2**19), nn.Linear(2**19, 2**19))), optimizer="adamw")
    weights_mib = run.workload.parameters * 4 / 2**20  # A tebibyte.
    assert run.baseline.peak_memory_mib == pytest.approx(4 * weights_mib, rel=0.02)
    assert "run out of memory" in run.warning_notes[0]


def test_each_point_of_a_sweep_is_the_prediction_for_its_value():
    network = "branchy:depth=1,branches=3"
    expected = predicted(network).result("branch-parallel")
    for over, value in {"lanes": expected.lanes, "batch": 32, "branches": 3}.items():
        run = predict_network(Settings.parse(network=network, schedules=(), over=(over,), values=(1, value)))
        first, same = run.sweeps[0].points
        assert same.step_ms == pytest.approx(expected.step_ms, rel=0.02) and first.step_ms != same.step_ms
        assert same.speedup == pytest.approx(expected.speedup, rel=0.02) and same.check is None


def test_other_placements_are_predicted():
    schedules = ("batch-parallel", "intra-layer", "resource-aware", "branch-parallel+barriers+bucketed-casts")
    run = predict(lambda: make_workload(two_branches()), schedules=schedules, precision="bf16", batch=8)
    assert [result.schedule for result in run.results] == ["serial", *schedules]
    assert run.result("batch-parallel").fragments == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schedules": ("eager",)}, "host's CPU"),
        ({"schedules": ("auto",)}, "by timing"),
        ({"schedules": ("pipelined+fused",)}, "PyTorch's own kernels"),
        ({"fuse": True}, "--fuse"),
        ({"device": "cpu"}, "for a GPU"),
        ({"save_weights": "weights.pt"}, "no weights to save"),
    ],
)
def test_what_cannot_be_predicted_is_refused_or_left_out(settings, cause):
    with pytest.raises(InputError, match=cause):
        predict(pytest.fail, **settings)
    require_predictable(predictable_part(Settings.parse(network="test", **settings)))


def test_pytorch_is_as_it_was_after_a_failure():
    with pytest.raises(InputError, match=r"mat1 and mat2 shapes cannot be multiplied \(32x5 and 6x10\)"):
        predict(lambda: Workload(nn.Sequential(nn.Linear(4, 5), nn.Linear(6, 10)), input_shape=(4,)))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype == torch.bfloat16
    images = torch.randn(8, 2, 100, 100)
    assert nn.BatchNorm2d(2)(images).std().item() == pytest.approx(1, abs=0.01)
    assert not images.is_cuda and isinstance(torch.default_generator, torch.Generator)
