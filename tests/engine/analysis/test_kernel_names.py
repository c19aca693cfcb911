import re

import pytest

from lanework.engine.analysis.kernel_names import KernelKind, demangled, detailed_kind_of, kind_of, short_name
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
def test_demangled_and_short_names(name, full, short):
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


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "mscclKernel_Sum_hip_bfloat16_Simple_false",
        "void mscclpp::allreduce7<half>(half*)",
        "void deep_ep::internode_ll::combine<false, 7168>(void*)",
        "_ZN7deep_ep9intranode15notify_dispatchILi8EEEvPKi",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void quickreduce::allreduce_prototype_twoshot<Q4>(half const*)",
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
        "nvshmemi_proxy_quiet_entrypoint()",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
        "void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(AllReduceParams)",
        "void tensorrt_llm::kernels::moeA2ADispatchKernel<BlockPolicy, 8>(int const*)",
        "void userbuffers_fp16_sum_inplace_gpu_rr_rs<8>(int)",
        "kuserbuffers_pushsend(int*)",
        "EpDispatchIntraNodeKernel_bf16",
    ],
)
def test_communication_kernels(name):
    assert kind_of(name) == "communication"


@pytest.mark.parametrize(
    "name",
    [
        "triton_poi_fused_all_gather_into_tensor_0",
        "void flash::softmax_kernel<flash::Allreduce<4>>(Params)",
        "void cutlass::device_kernel<cutlass::gemm::collective::CollectiveMma<Sm90>>(Params)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 8, ReduceScatter>(int)",
        "void block_all_reduce_sum_f32_kernel<256>(float*)",
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<7168>(float*)",
        "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
        "gemm_reduce_scatter_kernel",
        "small_gather_kernel",
        "step_dispatch_kernel",
        "void cub::DeviceReduceKernel<Policy>(float*)",
        "Memcpy DtoD (Device -> Device)",
    ],
)
def test_similar_names_that_are_not_communication(name):
    assert kind_of(name) != "communication"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_sm90_tst_128x192_64x5_2x1_v_bz_coopB_TNN", "MATRIX_PRODUCT"),
        ("Cijk_Ailk_Bjlk_SB_Bias_AS_SAV_UserArgs_MT64x64x16", "MATRIX_PRODUCT"),
        (
            "void cutlass::device_kernel<at::cuda::detail::enable_3x<GemmUniversal<cute::Copy_Atom>>>(P)",
            "MATRIX_PRODUCT",
        ),
        ("sm90_xmma_wgrad_implicit_gemm_indexed_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "CONVOLUTION"),
        ("void at::native::(anonymous namespace)::conv_depthwise2d_forward_kernel<3, float>(int)", "CONVOLUTION"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16_knob_26", "ATTENTION"),
        ("void cudnn::fusion::convert_dq_to_16bits<true>(void const*, void*)", "ATTENTION"),
        ("void LSTM_elementWise_bp1<float, float, float>(int, cudnnRNNClipMode_t)", "RECURRENT"),
        ("void elemWiseRNNcell<__half, __half, float, (cudnnRNNMode_t)2>(int, int)", "RECURRENT"),
        ("void at::native::(anonymous namespace)::GammaBetaBackwardCUDAKernelTemplate<float>(long)", "NORMALISATION"),
        ("triton_red_fused__native_batch_norm_legit_functional_copy__3", "NORMALISATION"),
        ("batch_norm_backward", "NORMALISATION"),
        ("triton_poi_fused_add_max_pool_backward_4", "POOLING"),
        ("softmax_less_target", "SOFTMAX"),
        (
            "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>()",
            "OPTIMIZER",
        ),
        ("void at::native::(anonymous namespace)::multi_tensor_apply_kernel<CopyFunctor<float>>()", "COPY"),
        ("void at::native::elementwise_kernel<128, 4, gpu_kernel_impl_nocast<direct_copy_kernel_cuda()>>()", "COPY"),
        ("void at::native::vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>(int)", "UNFUSED_ELEMENTWISE"),
        (
            "void at::native::distribution_elementwise_grid_stride_kernel<normal_and_transform<float>>()",
            "OTHER_PYTORCH",
        ),
        ("triton_poi_fused__scaled_dot_product_flash_attention_convolution_transpose_view_2", "GENERATED"),
        ("void fbgemm_gpu::permute_pooled_embs_kernel<float>(float const*)", "OTHER"),
    ],
)
def test_detailed_kinds(name, kind):
    assert detailed_kind_of(name) is KernelKind[kind]


@pytest.mark.parametrize("run_name", ["googlenet-b32", "inception-v3-b32", "unet-b32", "hf-gpt2-small-b4"])
def test_nearly_all_recorded_kernel_time_has_a_known_kind(run_name):
    for result in recorded_run(run_name).results:
        unknown = [kernel for kernel in result.timeline if detailed_kind_of(kernel.name) is KernelKind.OTHER]
        assert sum(kernel.duration_us for kernel in unknown) <= 0.1 * sum(k.duration_us for k in result.timeline)
