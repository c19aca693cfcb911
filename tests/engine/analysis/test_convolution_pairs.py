import pytest

from lanework.engine.analysis.convolution_pairs import convolution_pairs
from lanework.engine.analysis.roofline import peak_shares
from lanework.engine.runs.run import Check, Device, Kernel, OperationNode, Peaks, ScheduleResult
from lanework.workbench.present.resource_tables import footprints_table

GPU = Device(type="cuda", name="", sm_count=100, threads_per_sm=2048, registers_per_sm=65536, shared_bytes_per_sm=10**5)


def pairs(
    blocks=100,
    shared_bytes=80_000,
    start_us=0.0,
    lane=1,
    after=(),
    input_ends_us=0.0,
    lanes=3,
    partition_sms=None,
    first_lane=0,
):
    def kernel(operation, start_us, duration_us, lane, blocks=100):
        launch = {"grid": (blocks, 1, 1), "block": (128, 1, 1), "registers": 64, "shared_bytes": shared_bytes}
        return Kernel(name="", operation=operation, start_us=start_us, duration_us=duration_us, lane=lane, **launch)

    names = [("convolution", ()), ("relu", ()), ("convolution", (1, *after))]
    result = ScheduleResult(
        schedule="",
        step_ms=1,
        lanes=lanes,
        partition_sms=partition_sms,
        check=Check(passed=True),
        operations=[OperationNode(name=n, layer="a", phase="forward", cost_us=1, after=needs) for n, needs in names],
        timeline=[
            kernel(0, 0, 100, first_lane, blocks),
            kernel(1, 0, input_ends_us, 2),
            kernel(2, start_us, 100, lane),
        ],
    )
    return convolution_pairs(result, GPU)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"blocks": 40}, "Overlapped: the first left SMs empty"),
        ({"shared_bytes": 30_000}, "Overlapped: both fit on one SM"),
        ({"blocks": 900}, "Overlapped: their blocks took turns"),
        ({"start_us": 95}, "Apart: no room in the shared memory"),
        ({"start_us": 95, "input_ends_us": 90}, "Apart: the second was not ready"),
        ({"start_us": 100, "lane": 0}, "Apart: on one stream"),
        ({"start_us": 95, "blocks": 40}, "Apart, though there was room"),
        ({"start_us": 100, "lane": 0, "lanes": 1, "input_ends_us": 90}, "Apart: on one stream"),
        ({"start_us": 49.5}, "Too close to call"),
        ({"start_us": 95, "input_ends_us": 50.5}, "Too close to call"),
    ],
)
def test_each_outcome_has_its_cause(case, cause):
    assert [pair.cause for pair in pairs(**case)] == [cause]


@pytest.mark.parametrize(
    ("case", "cause", "explanation"),
    [
        (
            {"blocks": 900},
            "Overlapped: in separate SM partitions",
            "a partition of 70 SMs, and the second in another of 30",
        ),
        ({"start_us": 95}, "Apart, though there was room", "left room"),
        ({"first_lane": 2, "blocks": 20}, "Overlapped: the first left SMs empty", "leaves 10 of the 30 SMs"),
        ({"first_lane": 2, "blocks": 40}, "Overlapped: their blocks took turns", "the 30 SMs of their partition"),
    ],
)
def test_a_partitioned_kernel_has_only_its_partitions_sms(case, cause, explanation):
    (pair,) = pairs(partition_sms=(70, 30), **case)
    assert pair.cause == cause and explanation in pair.explanation


def test_the_table_counts_waves_over_each_kernels_partition():
    (pair,) = pairs(partition_sms=(80, 20))
    table = footprints_table([("a", pair.first.kernel), ("b", pair.second.kernel)], GPU, (80, 20))
    assert [(row[4], float(row[-1])) for row in table.rows] == [("80", 1.25), ("20", 5)]


def test_dependent_convolutions_are_not_paired():
    assert pairs(start_us=100, after=(0,)) == []


def test_the_nearer_peak_is_the_bound():
    peaks = Peaks(convolution_flops_per_us=1000, product_flops_per_us=100, bytes_per_us=10)
    cases = [("convolution", 5000, 20), ("convolution", 500, 40), ("mm", 500, 40), ("relu", 0, 5)]
    assert [peak_shares(*case, 10.0, peaks).bound for case in cases] == ["compute", "memory", "compute", "latency"]
