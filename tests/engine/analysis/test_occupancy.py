import pytest

from lanework.engine.analysis.occupancy import footprint
from lanework.engine.runs.run import Device, Kernel


@pytest.mark.parametrize(
    ("name", "capability", "threads", "slots"),
    [
        ("T4", (7, 5), 1024, 16),
        ("RTX 3090", (8, 6), 1536, 16),
        ("RTX 4090", (8, 9), 1536, 24),
        ("RTX 5090", (12, 0), 1536, 24),
        ("A100", (8, 0), 2048, 32),
        ("an H200 in an older Run", None, 2048, 32),
        ("a T4 in an older Run", None, 1024, 16),
    ],
)
def test_block_slots_depend_on_the_gpu(name, capability, threads, slots):
    gpu = Device(type="cuda", name=name, compute_capability=capability, sm_count=40, threads_per_sm=threads)
    found = footprint(Kernel(name="k", start_us=0, duration_us=1, grid=(640,), block=(32,)), gpu)
    assert (found.limit, found.blocks_per_sm, found.waves) == ("block slots", slots, 16 / slots)
