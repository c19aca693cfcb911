import pytest

from lanework.engine.analysis import calibration
from lanework.engine.analysis.occupancy import fill
from lanework.engine.analysis.simulator import FITTED, SharingModel, Step, simulate, what_if
from lanework.engine.planning.plan import Launch, Plan
from lanework.engine.runs.run import Device, Kernel, OperationNode
from lanework.workbench import store

IDEAL = SharingModel(interference=0, wait_us=0)


def twins(demand):
    nodes = tuple(OperationNode(name="op", layer=layer, phase="forward", cost_us=1000) for layer in ("a.x", "ab"))
    return Step(nodes, (demand, demand), Plan((Launch(0, 0), Launch(1, 1)), 2), staged=False, lead_us=0)


@pytest.mark.parametrize(("demand", "step_ms"), [(0.3, 1), (0.75, 1.5), (1, 2)])
def test_the_gpu_is_finite(demand, step_ms):
    assert simulate(twins(demand), IDEAL).step_ms == pytest.approx(step_ms)


def test_fewer_lanes_and_a_faster_module():
    assert simulate(what_if(twins(0.3), lanes=1), IDEAL).step_ms == 2
    assert simulate(what_if(twins(0.3), 1, "a", 4), IDEAL).step_ms == 1.25


def test_fill_follows_the_tightest_limit():
    card = Device(
        type="cuda",
        name="",
        sm_count=100,
        threads_per_sm=2048,
        registers_per_sm=65536,
        shared_bytes_per_sm=10**5,
    )
    kernel = Kernel(name="", start_us=0, duration_us=1, grid=(50, 2, 1), block=(256, 1, 1), registers=32)
    changes = [{}, {"registers": 128}, {"shared_bytes": 60_000}, {"grid": None}]
    assert [fill(kernel.model_copy(update=change), card) for change in changes] == [1 / 8, 1 / 2, 1, None]


def test_the_constants_are_the_fit_and_hold_on_other_networks():
    runs = [entry.load() for entry in store.recorded_entries(techniques=False)]
    assert calibration.fit(runs) == FITTED
    assert calibration.unseen_median_error(calibration.compare(runs)) <= 0.10
