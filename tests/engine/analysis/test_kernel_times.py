import pytest

from lanework.engine.analysis.kernel_names import KernelKind
from lanework.engine.analysis.kernel_times import kernels_only_in, sum_of, totals_by_kind, totals_by_name
from lanework.engine.runs.run import Kernel
from lanework.workbench.store import recorded_run


def test_overlapping_kernels_share_their_time():
    spans = [("triton_poi_fused_add_1", 0, 10), ("pool", 6, 8), ("triton_poi_fused_add_27", 20, 3), ("empty", 7, 0)]
    totals = totals_by_name([Kernel(name=name, start_us=start, duration_us=us) for name, start, us in spans])
    assert [(total.name, total.launches, total.summed_us, total.share_us) for total in totals] == [
        ("triton_poi_fused_add", 2, 13, 11),
        ("pool", 1, 8, 6),
        ("empty", 1, 0, 0),
    ]


def test_a_recorded_fused_step_is_compared_with_its_serial_step():
    run = recorded_run("hf-gpt2-small-b4")
    timeline = run.result("branch-parallel+fused").timeline
    serial, fused = totals_by_name(run.baseline.timeline), totals_by_name(timeline)
    before, after = totals_by_kind(serial), totals_by_kind(fused)
    everything = sum_of(after.values(), "all")
    assert everything.launches == len(timeline)
    assert everything.summed_us == pytest.approx(sum(kernel.duration_us for kernel in timeline))
    assert everything.share_us <= max(kernel.end_us for kernel in timeline) < everything.summed_us
    assert KernelKind.CONVOLUTION not in before | after  # cuDNN's attention is no convolution.
    assert after[KernelKind.ATTENTION].launches == before[KernelKind.ATTENTION].launches
    assert KernelKind.GENERATED in after.keys() - before.keys()
    assert before[KernelKind.UNFUSED_ELEMENTWISE].launches > 10 * after[KernelKind.UNFUSED_ELEMENTWISE].launches
    only_fused = [total.name for total in kernels_only_in(fused, serial)]
    assert "multi_tensor_adam [optimizer]" in only_fused[:3]
    assert not any("[attention]" in name for name in only_fused)
