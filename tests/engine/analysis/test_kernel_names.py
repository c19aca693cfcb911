import re

import pytest

from lanework.engine.analysis.kernel_names import demangled, kind_of, short_name
from lanework.workbench.store import recorded_run


@pytest.mark.parametrize(
    ("name", "full", "short"),
    [
        ("_ZN7cutlass6KernelINS_4conv4GemmILi64EEEEEvT_", "cutlass::Kernel<conv::Gemm, …>", "Gemm"),
        ("_Z9add_floatPfS_i", "add_float", "add_float"),
        ("_ZN2at6native6reduceILi512EfEEvT0_", "at::native::reduce<…>", "reduce"),
        (
            "__nv_static_32__b4_10_one_cu__ZN15_GLOBAL__N__b4413oneRankReduceI3SumIfEEEvPv",
            "(anonymous namespace)::oneRankReduce<Sum, …>",
            "oneRankReduce",
        ),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(P)", None, "gemvx::kernel"),
        ("void at::native::reduce_kernel<512, 1>(int)", None, "reduce_kernel"),
        ("triton_poi_Z3", None, "triton_poi_Z3"),
    ],
)
def test_a_name_reads_as_cpp_does(name, full, short):
    assert (demangled(name), short_name(name)) == (full or name, short)


def test_the_names_that_the_profiler_left_mangled_are_read():
    names = {kernel.name for kernel in recorded_run("googlenet-b32").baseline.timeline}
    for name in names:
        assert short_name(name) and not re.search(r"_Z[NL\d]", demangled(name) + short_name(name))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("triton_poi_fused__to_copy_convolution_relu_3", "elementwise or other"),
        ("triton_red_fused_convolution_backward_7", "reduction"),
        ("triton_per_fused_convolution_native_batch_norm_1", "normalisation"),
        ("triton_tem_fused_convolution_0", "convolution"),
    ],
)
def test_a_fused_kernel_is_not_taken_for_the_convolution_beside_it(name, kind):
    assert kind_of(name) == kind
