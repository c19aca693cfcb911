"""Runs the real fusion path with no GPU.

    CPU tape ─ FX graph ─① Inductor, on fake CUDA tensors ─② its Python wrapper, on CPU tensors ─ fused tape
                                                            ③ its Triton kernels and Lanework's, in the interpreter

All else is the product's own: the rules, the recording, the plan, the replay on threads, and the check. To use it:

    @with_simulated_gpu
    def test_my_network_fuses(device):
        assert_fuses(my_network(), device)

It cannot show what only a GPU has: CUDA graphs, autotuning, and the cuDNN and attention operators of a CUDA tape.
"""

import importlib
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import fx, nn

from lanework.engine.compiler import compiler
from lanework.engine.device import torch_private
from lanework.engine.rewrites.fusion import fused_tape, opaque_ops
from lanework.engine.tape.verifier import verify
from tests.engine.kernels.own_steps import pretending_a_gpu
from tests.interpreter import in_interpreter, without_profiler
from tests.training import compile_for, delays, make_trainer

_CUDA = torch.device("cuda", 0)
_MAX_BLOCK = 1024  # Inductor's kernels are right for any power of two up to this.
_PROPERTIES = SimpleNamespace(
    name="NVIDIA GeForce RTX 3060",
    gcnArchName="",
    major=8,
    minor=6,
    multi_processor_count=28,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=1536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=99 * 1024,
    shared_memory_per_multiprocessor=100 * 1024,
    L2_cache_size=3 * 2**20,
    total_memory=12 * 2**30,
    clock_rate=1_777_000,
    memory_clock_rate=7_501_000,
    memory_bus_width=192,
)
# ② What Inductor writes in its wrapper for CUDA, and what runs on the CPU in its place.
_WRAPPER_EDITS = {
    "torch.cuda._DeviceGuard(0)": "__import__('contextlib').nullcontext()",
    "torch.cuda.set_device(0)": "pass",
    "get_raw_stream(0)": "0",
    "device(type='cuda', index=0)": "device(type='cpu')",
    "guards._empty_strided_cuda": "guards._empty_strided_cpu",
}


def with_simulated_gpu(test):
    """Make a test fuse on the CPU, in the interpreter's process. If its `device` is "cuda", it runs as it is.

    The test's arguments must be picklable, so it patches with `unittest.mock`, and not with `monkeypatch`.
    """

    @wraps(test)
    def run(**arguments):
        if arguments.get("device") == "cuda":
            test(**arguments)
        else:
            in_interpreter(_run_simulated, test.__module__, test.__name__, arguments)

    return run


def assert_fuses(model, device, schedule="branch-parallel", *, replay=True, **settings):
    """Fuse a model's or a Workload's step as `run` does, check its replay on several lanes, and return it compiled.

    Without `replay` the step is only compiled and its tape verified, for a network that is too slow to interpret.
    """
    trainer, parsed = make_trainer(model, device, **{"fuse": True, "batch": 2} | settings)
    with _skipping_launches() if device == "cpu" and not replay else nullcontext():
        compiled = compile_for(trainer, schedule, parsed)
    assert compiled.is_fused, compiled.fusion_note
    assert any(operation.kind == "fused" for operation in compiled.tape.operations)
    verify(compiled.tape)
    if replay:
        assert len({launch.lane for launch in compiled.plan.launches}) > 1
        with compiled.start(delays(device, 0)) as executor:
            check = compiled.check(executor)
        assert check.passed, check.message
    return compiled


def _run_simulated(module, name, arguments):
    from torch._inductor.runtime import triton_helpers

    from lanework.engine.kernels.optimizers import updates_triton

    test = getattr(importlib.import_module(module), name).__wrapped__
    with (
        pretending_a_gpu(),
        _avoiding_cpu_only_operators(),
        _with_large_blocks(),
        # Timing the interpreter would take long, and would say nothing about a GPU.
        patch.object(compiler, "measure_costs_us", lambda tape: [100.0] * len(tape.operations)),
        patch.object(fused_tape, "_require_fusable_device", lambda device: None),
        patch.object(fused_tape, "compile_graph", _compile_for_cuda),
        patch.object(fused_tape, "intercepting_inductor", _intercepting_on_cpu),
        patch.object(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0)),
        patch.multiple(triton_helpers, set_driver_to_gpu=lambda: None, libdevice=_Libdevice()),
        # The interpreter can index a tuple. The chain of selections that a GPU needs is in the kernels' own tests.
        patch.object(updates_triton, "_picked", lambda values, slot: values[slot.handle.data.item()]),
    ):
        test(**arguments)


@contextmanager
def _avoiding_cpu_only_operators():
    """CUDA has no oneDNN LSTM, and no LayerNorm or GroupNorm of mixed dtypes: its autocast casts their input."""
    lstm = nn.LSTM.forward

    def in_fp32(norm, values, *args, **kwargs):
        return norm(values.float() if torch.is_autocast_enabled("cpu") else values, *args, **kwargs)

    def lstm_without_onednn(*args, **kwargs):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return lstm(*args, **kwargs)

    with (
        patch.object(nn.functional, "layer_norm", partial(in_fp32, nn.functional.layer_norm)),
        patch.object(nn.functional, "group_norm", partial(in_fp32, nn.functional.group_norm)),
        patch.object(nn.LSTM, "forward", lstm_without_onednn),
    ):
        yield


def _with_large_blocks():
    """③ The interpreter is slow for each program, and Inductor's first choice is often one program for each row."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    initialise = CachingAutotuner.__init__

    def initialise_with_large_blocks(autotuner, *args, **kwargs):
        initialise(autotuner, *args, **kwargs)
        blocks = autotuner.configs[0].kwargs
        for axis in "xy":
            if f"{axis.upper()}BLOCK" in blocks:
                blocks[f"{axis.upper()}BLOCK"] = min(autotuner.size_hints[axis], _MAX_BLOCK)

    return patch.object(CachingAutotuner, "__init__", initialise_with_large_blocks)


@without_profiler()
def _compile_for_cuda(module, inputs, options):
    """① Compile the graph as if all its tensors were on a GPU."""
    from torch._inductor.graph import GraphLowering
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def on_cuda(value):
        return _CUDA if isinstance(value, torch.device) else value

    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, dict(node.kwargs)), on_cuda)
        node.meta["val"] = None  # Inductor's comments name no node whose `meta` is empty.
    module.recompile()
    generate = GraphLowering.codegen

    def generate_for_cpu(lowering):
        wrapper, kernels = generate(lowering)
        source = wrapper.value
        for for_cuda, for_cpu in _WRAPPER_EDITS.items():
            source = source.replace(for_cuda, for_cpu)
        return type(wrapper)(source, wrapper.line_map), kernels

    with FakeTensorMode():  # Where there is no GPU, this turns CUDA's device guard into one that needs no driver.
        pass
    calls_on_cuda = {name: (call, _CUDA) for name, (call, _) in opaque_ops._CALLS.items()}
    with (
        _a_gpu_is_present(),
        patch.dict(opaque_ops._CALLS, calls_on_cuda),
        patch.object(GraphLowering, "codegen", generate_for_cpu),
    ):
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
            fakes = list(map(_like_on_cuda, inputs))
        return torch_private.compile_graph(module, fakes, options)


def _like_on_cuda(tensor):
    """The offset tells Inductor whether the input is aligned."""
    if not tensor.storage_offset():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CUDA)
    memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=_CUDA)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


@contextmanager
def _a_gpu_is_present():
    """Answer what PyTorch, Inductor and Triton ask about the GPU while they compile, and keep them from using it."""
    import torch._inductor.compile_fx
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
    from torch._subclasses import fake_tensor

    from tests.engine.kernels.fake_gpu import FakeDriver, Gpu

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": _PROPERTIES,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_name": _PROPERTIES.name,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    } | dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "synchronize"))
    functions = {name: partial(_answer, answer) for name, answer in answers.items()}
    driver = FakeDriver(Gpu(capability=86, sm_count=_PROPERTIES.multi_processor_count, shared_kib=99))
    patches = [
        patch.multiple(torch.cuda, **functions),
        patch.multiple(CudaInterface, **{name: functions[name] for name in functions if name in vars(CudaInterface)}),
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(torch._C, "_conv_determine_backend_memory_format", _convolution_memory_format),
        patch.object(torch.accelerator, "is_available", lambda: False),
        # These would make real tensors on the GPU. So Inductor's patterns that are traced from examples stay unused.
        patch.object(fake_tensor, "init_gpu_context", partial(_answer, None)),
        *(patch.object(passes, "lazy_init", partial(_answer, None)) for passes in (joint_graph, post_grad, pre_grad)),
        torch._inductor.config.patch(joint_graph_constant_folding=False, fx_graph_cache=False),
    ]
    with ExitStack() as stack:
        for context in patches:
            stack.enter_context(context)
        torch.utils._triton.has_triton.cache_clear()
        yield


def _answer(value, /, *args, **kwargs):
    return value


def _convolution_memory_format(images, weight, backend):
    """Return the layout that both cuDNN and the CPU give a convolution's result."""
    from torch._prims_common import suggest_memory_format

    if torch.channels_last in (suggest_memory_format(images), suggest_memory_format(weight)):
        return torch.channels_last
    return torch.contiguous_format


@contextmanager
def _intercepting_on_cpu(launch):
    """While Inductor's code is being recorded, the product allocates for it, and asks for "cuda"."""
    empty_strided = torch.empty_strided

    def on_cpu(*args, device=None, **kwargs):
        return empty_strided(*args, **kwargs)

    with patch.object(torch, "empty_strided", on_cpu), torch_private.intercepting_inductor(launch):
        yield


class _Libdevice:
    """③ CUDA's math library, which the interpreter lacks. PyTorch has its functions under the same names."""

    def __getattr__(self, name):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        if name == "fma":
            return tl.fma
        function = getattr(torch, {"nearbyint": "round"}.get(name, name))

        def call(*args):
            values = [torch.tensor(x.handle.data if isinstance(x, tl.tensor) else x) for x in args]
            result = function(*values)
            widest = max((x for x in args if isinstance(x, tl.tensor)), key=lambda x: x.handle.data.size)
            dtype = tl.int1 if result.dtype == torch.bool else widest.dtype
            result_type = tl.block_type(dtype, list(result.shape)) if widest.type.is_block() else dtype
            return tl.tensor(TensorHandle(result.numpy(), dtype), result_type)

        return call


def _skipping_launches():
    from triton.runtime.interpreter import GridExecutor

    return patch.object(GridExecutor, "__call__", partial(_answer, None))
