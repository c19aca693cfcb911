import pytest

from lanework.engine.analysis.convolution_pairs import convolution_pairs
from lanework.engine.analysis.roofline import strain_of
from lanework.engine.runs.run import Check, Device, Kernel, OperationNode, Peaks, ScheduleResult

CARD = Device(
    type="cuda", name="", sm_count=100, threads_per_sm=2048, registers_per_sm=65536, shared_bytes_per_sm=10**5
)


def pairs(blocks=100, shared_bytes=80_000, start_us=0.0, lane=1, after=(), input_ends_us=0.0, lanes=3):
    def kernel(operation, start_us, duration_us, lane, blocks=100):
        launch = {"grid": (blocks, 1, 1), "block": (128, 1, 1), "registers": 64, "shared_bytes": shared_bytes}
        return Kernel(name="", operation=operation, start_us=start_us, duration_us=duration_us, lane=lane, **launch)

    names = [("convolution", ()), ("relu", ()), ("convolution", (1, *after))]
    result = ScheduleResult(
        schedule="",
        step_ms=1,
        lanes=lanes,
        check=Check(passed=True),
        operations=[OperationNode(name=n, layer="a", phase="forward", cost_us=1, after=needs) for n, needs in names],
        timeline=[kernel(0, 0, 100, 0, blocks), kernel(1, 0, input_ends_us, 2), kernel(2, start_us, 100, lane)],
    )
    return convolution_pairs(result, CARD)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"blocks": 40}, "Overlapped: the first left SMs empty"),
        ({"shared_bytes": 30_000}, "Overlapped: both fit on one SM"),
        ({"blocks": 900}, "Overlapped: their blocks took turns"),
        ({"start_us": 95}, "Apart: no room in the shared memory"),
        ({"start_us": 95, "input_ends_us": 90}, "Apart: the second was not ready"),
        ({"start_us": 100, "lane": 0}, "Apart: on one lane"),
        ({"start_us": 95, "blocks": 40}, "Apart, though there was room"),
        ({"start_us": 100, "lane": 0, "lanes": 1, "input_ends_us": 90}, "Apart: on one lane"),
        ({"start_us": 49.5}, "Too close to call"),
        ({"start_us": 95, "input_ends_us": 50.5}, "Too close to call"),
    ],
)
def test_each_outcome_has_its_cause(case, cause):
    assert [pair.cause for pair in pairs(**case)] == [cause]


def test_a_convolution_that_needs_the_other_is_no_partner():
    assert pairs(start_us=100, after=(0,)) == []


def test_the_nearer_peak_is_the_bound():
    peaks = Peaks(convolution_flops_per_us=1000, product_flops_per_us=100, bytes_per_us=10)
    cases = [("convolution", 5000, 20), ("convolution", 500, 40), ("mm", 500, 40), ("relu", 0, 5)]
    assert [strain_of(*case, 10.0, peaks).bound for case in cases] == ["compute", "memory", "compute", "latency"]
