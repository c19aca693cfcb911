from itertools import pairwise
from statistics import median

import pytest

from lanework.engine.analysis import calibration, simulator
from lanework.engine.analysis.layers import module_costs_us
from lanework.engine.analysis.occupancy import fill
from lanework.engine.analysis.simulator import (
    FITTED,
    GpuUse,
    SharingModel,
    SimulatedStep,
    simulate,
    with_lanes,
    with_speed,
)
from lanework.engine.analysis.speedup import challengers
from lanework.engine.planning.plan import Launch, Plan
from lanework.engine.runs.run import Device, Kernel, OperationNode
from lanework.workbench import store

IDEAL = SharingModel(interference=1, wait_us=0, kernel_us=0)


@pytest.fixture(scope="module")
def runs():
    return {entry.id.removeprefix("recorded-"): entry.load() for entry in store.recorded_entries()}


def two_operations(fill, waits=(), active_sms=0, bandwidth=0):
    nodes = tuple(OperationNode(name="op", layer=layer, phase="forward", cost_us=1000) for layer in ("a.x", "ab"))
    use = GpuUse(fill, active_sms, bandwidth, kernels_per_us=0.001)
    return SimulatedStep(nodes, (use, use), Plan((Launch(0, 0), Launch(1, 1, waits)), 2))


@pytest.mark.parametrize(("demand", "step_ms"), [(0, 1), (0.75, 1.75), (1, 2)])
def test_concurrent_operations_share_the_gpu(demand, step_ms):
    assert simulate(two_operations(demand), IDEAL).step_ms == pytest.approx(step_ms)
    assert simulate(two_operations(1), FITTED).step_ms >= 1.75


def test_a_wait_and_a_kernels_start_take_time():
    assert simulate(two_operations(0.3, waits=(0,)), SharingModel(0, 50, 0)).step_ms == pytest.approx(2.05)
    assert simulate(two_operations(0.3), SharingModel(1, 0, 450)).step_ms == pytest.approx(1.75)


def test_a_kernels_ramp_leaves_the_gpu_to_others():
    assert simulate(two_operations(1), SharingModel(1, 0, 0, ramp_us=250)).step_ms == pytest.approx(1.75)


def test_active_sms_and_memory_traffic_add_to_the_demand():
    model = SharingModel(1, 0, 0, active_sm_weight=0.5, bandwidth_weight=1)
    assert simulate(two_operations(0.2, active_sms=1), model).step_ms == pytest.approx(1.6)
    assert simulate(two_operations(0.2, bandwidth=0.5), model).step_ms == pytest.approx(1.6)
    assert simulate(two_operations(0.2, active_sms=1, bandwidth=1), model).step_ms == pytest.approx(2)


def test_fewer_lanes_and_a_faster_module():
    assert simulate(with_lanes(two_operations(0.3), 1), IDEAL).step_ms == 2
    assert with_speed(with_lanes(two_operations(0.3), 1), "a", 4, IDEAL).step_ms == 1.25


def test_a_slower_layer_never_predicts_a_faster_step(runs):
    for name, run in runs.items():
        for result in simulator.simulatable_results(run):
            step, modules = simulator.step_of(run, result), list(module_costs_us(result))
            unchanged_ms = simulate(step).step_ms
            stride = max(len(modules) * len(step.operations) // 4000, 1)  # Every layer of a small network.
            for module in modules[::stride]:
                slower_ms, faster_ms = (with_speed(step, module, speed).step_ms for speed in (0.5, 1.25))
                assert slower_ms >= unchanged_ms >= faster_ms, (name, result.schedule, module)


@pytest.mark.parametrize("lanes", [2, 5])
def test_a_faster_layer_never_predicts_a_slower_step(runs, lanes):
    run = runs["not-a-cnn-mini-transformer"]
    step = with_lanes(simulator.step_of(run, run.results[-1]), lanes)
    for module in module_costs_us(run.results[-1]):
        times_ms = [with_speed(step, module, speed).step_ms for speed in simulator.SPEEDS]
        assert all(slower >= faster for slower, faster in pairwise(times_ms)) and times_ms[0] > times_ms[-1], module


def test_fused_and_own_kernel_runs_are_offered_and_a_refusal_has_its_reason(runs):
    run = runs["fusion-and-auto-googlenet"]
    assert simulator.simulatable_results(run) == challengers(run) and any(result.fused for result in run.results)
    assert all(simulator.can_replan(result) for result in challengers(run))
    own_kernels = runs["resnet18-b32"].result("branch-parallel+own-kernels")
    assert simulator.can_simulate(runs["resnet18-b32"], own_kernels) and simulator.can_replan(own_kernels)
    assert not simulator.can_replan(runs["ablation-googlenet"].result("branch-parallel+barriers"))
    refused = {"batch-parallel-lenet-cpu": "CPU", "all-reduce-resnet50-one-rank": "ranks", "resources-googlenet": "SMs"}
    for name, word in refused.items():
        assert word in simulator.why_not_simulated(runs[name], runs[name].results[-1])
    untraced = run.results[-1].model_copy(update={"timeline": None, "timeline_note": "profiling was off"})
    assert "profiling was off" in simulator.why_not_simulated(run, untraced)


def test_fill_follows_the_tightest_limit():
    gpu = Device(
        type="cuda",
        name="",
        sm_count=100,
        threads_per_sm=2048,
        registers_per_sm=65536,
        shared_bytes_per_sm=10**5,
    )
    kernel = Kernel(name="", start_us=0, duration_us=1, grid=(50, 2, 1), block=(256, 1, 1), registers=32)
    changes = [{}, {"registers": 128}, {"shared_bytes": 60_000}, {"grid": None}]
    assert [fill(kernel.model_copy(update=change), gpu) for change in changes] == [1 / 8, 1 / 2, 1, None]


def test_the_constants_predict_every_recorded_run(runs):
    comparisons = calibration.compare(runs.values())
    assert calibration.errors_of(comparisons).median <= 0.10
    assert abs(calibration.errors_of(comparisons).worst.error) < 0.20
    assert sum(not comparison.case.replanned for comparison in comparisons) == sum(
        len(simulator.simulatable_results(r)) for r in runs.values()
    )
    assert {comparison.case.lanes for comparison in comparisons if comparison.case.replanned} >= {1, 2, 3, 4, 12}


def test_without_traced_kernels_the_typical_error_is_small_beside_the_gain_that_auto_asks_for(runs):
    cases = [case for run in runs.values() for case in calibration.cases_of(run)]
    errors = [abs(simulator.rough_step_ms(step.operations, step.plan) / case.measured_ms - 1) for case, step in cases]
    assert len(errors) > 30 and median(errors) < 0.07
