"""Every private PyTorch API that Lanework relies on. Look here first when torch is upgraded."""

import linecache
import re
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx
from torch._ops import OpOverload
from torch.jit._recursive import ignored_attributes as jit_ignored_attributes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils import _python_dispatch
from torch.utils._pytree import TreeSpec, register_pytree_node, tree_flatten, tree_unflatten

from .patches import SharedContext, intercept, is_internal_hook, only_on_this_thread

__all__ = [
    "Operator",
    "StorageWeakRef",
    "TorchDispatchMode",
    "TreeSpec",
    "register_pytree_node",
    "tree_flatten",
    "tree_unflatten",
]

Operator: TypeAlias = OpOverload
SPIN_KERNEL = "spin_kernel"
# The attributes in which an nn.Module and a tensor keep their hooks.
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The dictionaries in which an nn.Module keeps what looks like its attributes.
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")

_OVERRIDE_ATTRIBUTES = ("_compiled_call_impl", "__getstate__")
_SOURCE_NODES_COMMENT = re.compile(r"# .*Source Nodes: \[(.*?)\]")
_WRITTEN_ARGUMENT_PREFIXES = ("out_ptr", "in_out_ptr", "ws_ptr", "sem_ptr")  # In Inductor's Triton kernels.


# Operators and the dispatcher


@cache
def operator_name(operator: Operator) -> str:
    """Return the bare name: `convolution` for `aten.convolution.default`."""
    return operator._schema.name.split("::")[-1]


@cache
def parameter_names(operator: Operator) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in operator._schema.arguments)


@cache
def declared_writes(operator: Operator) -> frozenset[str]:
    """Return the names of the parameters that the operator's schema marks as written."""
    parameters = operator._schema.arguments
    return frozenset(param.name for param in parameters if param.alias_info and param.alias_info.is_write)


@cache
def parameter_default(operator: Operator, name: str) -> object:
    """Return a parameter's default value, or None if it has none or does not exist."""
    return next((param.default_value for param in operator._schema.arguments if param.name == name), None)


@cache
def is_composite(operator: Operator) -> bool:
    """Return whether the CPU's implementation of the operator only calls other operators."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return _is_in_dispatcher(operator) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def has_cpu_kernel(operator: Operator) -> bool:
    return _is_in_dispatcher(operator) and torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        operator.name(), "CPU"
    )


def _is_in_dispatcher(operator: Operator) -> bool:
    """Some operators, such as `prim.device`, are known only to TorchScript."""
    return torch._C._dispatch_has_kernel(operator.name())


def run_composite(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's own C++ implementation of a composite operator, even if it has been overridden."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operators_registered_for(dispatch_key: str) -> set[Operator]:
    """Return the ATen operators that have a kernel for a dispatch key, such as "AutocastCUDA"."""
    operators = set()
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key):
        namespace, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        if namespace == "aten":
            operators.add(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return operators


@contextmanager
def overriding_kernels(dispatch_key: str, kernels: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """Replace ATen operators' kernels for one dispatch key within the block, on every thread."""
    with torch.library._scoped_library("aten", "IMPL", dispatch_key) as library:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of every override.
            for operator, kernel in kernels.items():
                library.impl(operator, kernel, allow_override=True)
        yield


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """PyTorch's base class, made safe to use on several threads at once.

    A mode applies to one thread, but it saves and restores process-wide flags. If two threads overlap, the flags can
    stay set after both have left, and torch.compile then silently stops compiling.
    """

    def __enter__(self) -> Any:
        _shared_dispatch_mode_flags.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        try:
            super().__exit__(*error)
        finally:
            _shared_dispatch_mode_flags.__exit__()


class EagerDispatchMode(TorchDispatchMode):
    """A mode for use only while torch.compile is off. It saves the wrapper that hides each call from Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def _dispatch_mode_flags() -> Iterator[None]:
    """Set the flags as entering a mode does, but leave this thread's stack of modes as it is."""
    with _python_dispatch.TorchDispatchMode():
        placeholder = _python_dispatch._pop_mode()
        try:
            yield
        finally:
            _python_dispatch._push_mode(placeholder)


_shared_dispatch_mode_flags = SharedContext(_dispatch_mode_flags)


@contextmanager
def disable_dispatch_modes() -> Iterator[None]:
    """Hide the block from all dispatch modes and function modes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def disable_function_modes() -> AbstractContextManager[None]:
    """Return a context that is hidden from function modes, each of which slows down every access to a tensor."""
    return torch._C.DisableTorchFunction()


# Autograd, tensors and generators


def next_autograd_number() -> int:
    """Return the sequence number that autograd will give to the next node that this thread creates."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    """Return the sequence number of the node whose backward is running, or None outside the backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def autograd_number_of(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def set_autograd_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, a backward pass runs the one with the highest number first."""
    node._set_sequence_nr(number)


def running_backward_pass() -> int | None:
    """Return a number that identifies the backward pass that this thread is running, or None if there is none."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def backward_keeps_graph() -> bool:
    """Return whether the running backward pass was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_has_inputs() -> bool:
    """Return whether the running backward pass is for chosen tensors only, as that of `autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def backward_reaches(node: Any) -> bool:
    """Return whether the running backward pass will run this node."""
    return torch._C._will_engine_execute_node(node)


def is_batched(gradient: torch.Tensor) -> bool:
    """Return whether a gradient stands for several, as under `is_grads_batched` or `vmap`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or torch._C._functorch.is_batchedtensor(gradient)


def outside_batched_backward() -> AbstractContextManager[object]:
    """Return a context in which random operators run, although `is_grads_batched` forbids them."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))


def allowing_reentrant_checkpoints() -> AbstractContextManager[None]:
    """Return a context in which a reentrant checkpoint does not refuse to run under `autograd.grad`."""
    return intercept(torch.autograd, "_is_checkpoint_valid", lambda _original: True)


@contextmanager
def without_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keep the hooks that `register_hook` put on these tensors from running within the block."""
    registered = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in registered:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, functions in registered:
            hooks.update(functions)


def is_being_transformed() -> bool:
    """Return whether operators are being traced or transformed: by TorchScript, FX, vmap or forward-mode autograd."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def autocast_depth() -> int:
    """Return how many autocast regions surround the caller. Leaving the outermost empties the cache of casts."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def cached_cast_of(weight: torch.Tensor) -> torch.Tensor:
    """Return the 16-bit copy that autocast caches of a trainable fp32 tensor, making it if need be."""
    kind = weight.device.type
    was_enabled = torch.is_autocast_enabled(kind)
    torch.set_autocast_enabled(kind, True)
    try:  # This operator casts a tensor of any shape, and saves the cast as it is.
        node: Any = torch.prelu(weight, weight.new_empty(1, dtype=torch.get_autocast_dtype(kind))).grad_fn
    finally:
        torch.set_autocast_enabled(kind, was_enabled)
    return node._saved_self


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled  # The flag in C++ is unset while all threads are profiled.


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor over the same memory that does not keep it allocated. Something else must keep it valid."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    view = empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    return with_lazy_bits(view, conjugate=tensor.is_conj(), negative=tensor.is_neg())


def during_backward(context: AbstractContextManager[object]) -> AbstractContextManager[None]:
    """Return a context in which each backward pass that this thread starts runs within `context`."""

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context:
            return original(*args, **kwargs)

    return intercept(torch.autograd, "_engine_run_backward", run_backward)


def storage_identity(tensor: torch.Tensor) -> int:
    """Return the address of the C++ storage, which is unique while that or a StorageWeakRef to it is alive."""
    return tensor.untyped_storage()._cdata


def tensor_version(tensor: torch.Tensor) -> int:
    """Return the count of in-place changes that the tensor shares with its views. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return `tensor_version` for many tensors at once. None of them may be an inference tensor."""
    return list(map(attrgetter("_version"), tensors))


def set_versions(tensors: Iterable[torch.Tensor], versions: Iterable[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def needed_edges() -> list[bool]:
    """Return, for each edge of the autograd node that is running, whether the backward pass needs its gradient."""

    def is_needed(node: Any) -> bool:
        try:
            return node is not None and backward_reaches(node)
        except RuntimeError:  # PyTorch refuses to answer for a leaf whose gradient `autograd.grad` returns.
            return True

    return [is_needed(node) for node, _ in torch._C._current_autograd_node().next_functions]


def tensor_hooks(tensor: torch.Tensor) -> list[list[Callable[..., Any]]]:
    """Return the tensor's hooks, in one list for each of TENSOR_HOOKS."""
    return [list((getattr(tensor, kind) or {}).values()) for kind in TENSOR_HOOKS]


def live_gradient_hooks(tensor: torch.Tensor) -> Mapping[int, Callable[..., Any]]:
    """Return the mapping that `register_hook` adds to. It stays valid after the tensor has been freed."""
    # Registering a hook would make the mapping too, but after any new hook the guards look at every parameter's.
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        if tensor.grad_fn is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def view_kind(view: torch.Tensor) -> Any:
    """Return how autograd saw the view being made. That decides whether it allows a change in place."""
    return torch._C._autograd._get_creation_meta(view)


def set_view_kind(view: torch.Tensor, kind: Any) -> None:
    torch._C._autograd._set_creation_meta(view, kind)


def generator_identity(generator: torch.Generator) -> int:
    """Return the address of the C++ generator. The dispatcher wraps it in a new Python object for each call."""
    return generator._cdata  # type: ignore[attr-defined]


def with_lazy_bits(tensor: torch.Tensor, *, conjugate: bool, negative: bool) -> torch.Tensor:
    """Return a view of the tensor with its conjugate bit and its negative bit set as given."""
    if conjugate:
        tensor = tensor.conj()
    return torch._neg_view(tensor) if negative else tensor


def suggested_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """Return the memory format that PyTorch's kernels infer from a tensor's strides."""
    return torch._prims_common.suggest_memory_format(tensor)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's class defines `__torch_dispatch__`. Such a tensor, as a DTensor, has no memory."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def copy_all(results: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its result, in one multi-tensor kernel where the tensors allow it."""
    torch._foreach_copy_(results, sources)


def add_to_all(tensors: list[torch.Tensor], number: int) -> None:
    torch._foreach_add_(tensors, number)


# Modules and optimizers


def without_truncated_draws() -> AbstractContextManager[None]:
    """Return a context in which `nn.init.trunc_normal_` draws once, and does not read its draws to repeat some."""

    @torch.no_grad()
    def draw(
        _original: object, tensor: torch.Tensor, mean: float, std: float, low: float, high: float, **_: Any
    ) -> Any:
        return tensor.normal_(mean, std).clamp_(low, high)

    return intercept(torch.nn.init, "_no_grad_trunc_normal_", draw)


def plain_call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Return the method that runs a module's hooks and its `forward`."""
    return module._call_impl


def call_override_of(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Return what calling the module runs in place of `plain_call_of(module)`, as after `module.compile()`."""
    return vars(module).get("_compiled_call_impl")


def module_being_called() -> torch.nn.Module | None:
    """Return the module whose `__call__` called the caller, or None if something else did."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code is torch.nn.Module._wrapped_call_impl.__code__ else None


def set_call_override(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Set what calling the module runs. Its copies, its pickles and its TorchScript do not have that."""
    if "_compiled_call_impl" not in jit_ignored_attributes:
        jit_ignored_attributes.append("_compiled_call_impl")
    for name in _OVERRIDE_ATTRIBUTES:
        vars(module).pop(name, None)
    if call is not None:
        vars(module)["_compiled_call_impl"] = call
        if type(module).__getstate__ is not torch.nn.Module.__getstate__:  # An LSTM's, for one, keeps the override.
            vars(module)["__getstate__"] = partial(_state_without_override, module)


def _state_without_override(module: torch.nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if name not in _OVERRIDE_ATTRIBUTES}


def is_sharded(module: torch.nn.Module) -> bool:
    """Return whether FSDP or DeepSpeed's ZeRO-3 frees any of the module's parameters between its passes."""
    is_under_fsdp = any("_is_fsdp_managed_module" in vars(submodule) for submodule in module.modules())
    return is_under_fsdp or any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def has_final_buckets(module: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Return whether DDP has rebuilt its gradient buckets, which it does once, after its first backward pass."""
    return bool(module._has_rebuilt_buckets)


def has_communication_hook(module: torch.nn.parallel.DistributedDataParallel) -> bool:
    return bool(module._comm_hooks)


def global_hooks() -> list[dict[int, Any]]:
    """Return the user's hooks that every module runs, in one dictionary for each of MODULE_HOOKS."""
    namespace = vars(torch.nn.modules.module)
    return [_user_hooks(namespace[f"_global{kind}"]) for kind in MODULE_HOOKS]


@contextmanager
def after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, args, kwargs, output)` after each module's call. One that raised has no `output`.

    PyTorch's own handle leaves an entry behind, after which torch.compile warns of global hooks for good.
    """
    modules = torch.nn.modules.module
    with modules.register_module_forward_hook(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            modules._global_forward_hooks_with_kwargs.pop(handle.id)


def backend_settings() -> tuple[object, ...]:
    """Return the settings in `torch.backends` that choose kernels. Reading them there takes five times as long."""
    core: Any = torch._C
    return (
        core._get_flash_sdp_enabled(),
        core._get_mem_efficient_sdp_enabled(),
        core._get_cudnn_sdp_enabled(),
        core._get_math_sdp_enabled(),
        core._get_fp32_precision_getter("cuda", "matmul"),
        core._get_fp32_precision_getter("cuda", "conv"),
        core._get_cudnn_enabled(),
        core._get_cudnn_deterministic(),
        core._get_cublas_allow_fp16_reduced_precision_reduction(),
        core._get_cublas_allow_bf16_reduced_precision_reduction(),
    )


def saved_tensor_hooks() -> tuple[Any, ...]:
    """Return the pack and unpack functions of the innermost `saved_tensors_hooks` block, if there is one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) or ()


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def script_attribute_readers(module: torch.jit.ScriptModule) -> dict[str, Callable[[], Any]]:
    """Return a function that reads each attribute, parameter and buffer that a TorchScript module keeps in C++."""
    compiled: Any = module._c
    attributes = torch._C._jit_debug_module_iterators(compiled)["named_attributes"]  # type: ignore[attr-defined]
    return {
        name: partial(compiled.getattr, name)
        for name, value in attributes
        if not isinstance(value, torch._C.ScriptModule)
    }


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `optimizer.step()` would run any hook other than Lanework's."""
    return bool(
        _user_hooks(optimizer._optimizer_step_pre_hooks)
        or _user_hooks(optimizer._optimizer_step_post_hooks)
        or _user_hooks(_global_optimizer_pre_hooks)
        or _user_hooks(_global_optimizer_post_hooks)
    )


def user_step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Return the hooks, other than Lanework's, that `optimizer.step()` would run."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    kinds = *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return [hook for hooks in kinds for hook in _user_hooks(hooks).values()]


def _user_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    if not hooks:  # The usual case, and this runs before every replay.
        return {}
    return {key: hook for key, hook in hooks.copy().items() if not is_internal_hook(hook)}


@contextmanager
def optimizer_step_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Call `before` and `after`, with `(optimizer, args, kwargs)`, around each optimizer step on this thread."""

    def copied(values: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        yield from list(values())

    def own_first(values: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """The user's hooks are part of the optimizer's step, and so must come after `before`."""
        yield from sorted(values(), key=lambda hook: not is_internal_hook(hook))

    with (
        # A step loops over these dictionaries themselves, and would raise if another thread added a hook meanwhile.
        intercept(_global_optimizer_pre_hooks, "values", own_first, all_threads=True),
        intercept(_global_optimizer_post_hooks, "values", copied, all_threads=True),
        register_optimizer_step_pre_hook(only_on_this_thread(before)),
        register_optimizer_step_post_hook(only_on_this_thread(after)),
    ):
        yield


def running_optimizer_steps() -> int:
    """Return how many calls of an optimizer's `step()` are on this thread's stack."""
    wrapper = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
    return sum(frame.f_code is wrapper for frame, _ in traceback.walk_stack(sys._getframe()))


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Mark the optimizer as stepped. Otherwise its scheduler warns that it was called before the optimizer."""
    vars(optimizer)["_opt_called"] = True


def select_stepped_parameters(
    optimizer: torch.optim.Optimizer, select: Callable[[dict[str, Any]], list[torch.Tensor]] | None
) -> None:
    """Have a stock optimizer's `step()` update only `select(group)` of each group's parameters. None undoes that.

    `select` runs after the step's pre-hooks and its closure. A copy or a pickle of the optimizer does not have it.
    """
    if select is None:
        vars(optimizer).pop("_init_group", None)
        return

    def init_group(group: dict[str, Any], *lists: Any) -> Any:
        selected = group | {"params": select(group)}
        return type(optimizer)._init_group(optimizer, selected, *lists)  # type: ignore[attr-defined]

    vars(optimizer)["_init_group"] = init_group


def set_update_callback(optimizer: torch.optim.Optimizer, callback: Callable[[], None] | None) -> None:
    """Have `step()` call this after its update. Unlike a hook, it may be set or removed while the hooks are running."""
    if callback is None:
        vars(optimizer).pop("_optimizer_step_code", None)
    else:
        vars(optimizer)["_optimizer_step_code"] = callback


def is_under_dynamo() -> bool:
    """Return whether torch.compile is compiling the caller, or would compile the next function that it calls."""
    if torch.compiler.is_compiling() or torch._guards.CompileContext.try_get():
        return True
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


@contextmanager
def hiding_from_dynamo(package: str) -> Iterator[None]:
    """Have torch.compile run a package's functions as they are, as it does the standard library's."""
    from torch._dynamo import trace_rules

    trace_rules.add(package)
    folder = trace_rules.SKIP_DIRS[-1]
    try:
        yield
    finally:
        trace_rules.SKIP_DIRS.remove(folder)
        trace_rules._recompile_re()


def is_compile_wrapper(module: torch.nn.Module) -> bool:
    """Return whether the module is one that `torch.compile(module)` returns."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return eval_frame is not None and isinstance(module, eval_frame.OptimizedModule)


def replace_compiler(wrapper: Any, replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have a module from `torch.compile` use `replace(compile)` in place of `compile`, which maps function to function.

    Lightning takes that function from the wrapper, and applies it to `training_step`.
    """
    wrapper.dynamo_ctx = replace(wrapper.dynamo_ctx)
    wrapper._initialize()


def wrapped_module(function: Callable[..., Any]) -> torch.nn.Module | None:
    """Return the module that a method is bound to, or that Dynamo's `wrap_inline` has made into a function."""
    owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", None) or function
    return owner if isinstance(owner, torch.nn.Module) else None


def scaler_state(scaler: torch.amp.GradScaler) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scaler's own tensors for its scale and for its count of steps without an overflow."""
    assert scaler._scale is not None and scaler._growth_tracker is not None
    return scaler._scale, scaler._growth_tracker


# The profiler


def profiling_all_threads() -> Any:
    """Return the `experimental_config` with which the profiler also sees threads that PyTorch did not start."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


# CUDA


def intercepting_cuda_start(handler: Callable[..., None]) -> AbstractContextManager[None]:
    """Intercept the function that PyTorch calls before it first uses a GPU."""
    return intercept(torch.cuda, "_lazy_init", handler)


def spin(cycles: int) -> None:
    """Launch a kernel, named SPIN_KERNEL, that does nothing for this many GPU cycles."""
    torch.cuda._sleep(cycles)


def release_blas_workspaces() -> None:
    """Free the cuBLAS workspace of every stream. No CUDA graph that uses one may be alive, including the user's."""
    torch._C._cuda_clearCublasWorkspaces()


# FX and Inductor. Their modules are imported on first use, because that takes seconds.


def capture_fx_graph(work: Callable[[], Any]) -> fx.GraphModule:
    """Run `work`, and return its ATen operators as an FX graph."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental import proxy_tensor

    fake_mode = FakeTensorMode(allow_fallback_kernels=True)

    def describe(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch makes a new mode for each node's value, which takes half of the time to trace."""
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return original(value, *args, **kwargs)
        with disable_dispatch_modes():
            layout = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return FakeTensor(fake_mode, layout, value.device)

    with intercept(proxy_tensor, "extract_val", describe):
        return proxy_tensor.make_fx(work)()


def fx_graph_so_far() -> fx.Graph:
    """Return the FX graph that is being captured."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """Compile an FX graph with Inductor."""
    import torch._inductor
    from torch._inductor import ir
    from torch._inductor.exc import OperatorIssue

    def view_of_frozen_layout(create: Callable[..., Any], cls: type, source: Any, sizes: Any) -> Any:
        """Torch 2.11 takes a view's strides from a padded buffer, and may then store the buffer in another order."""
        if ir.is_storage_and_layout(source) and not ir.is_contiguous_storage_and_layout(source):
            ir.as_storage_and_layout(source, freeze=True)
        return create(cls, source, sizes)

    # For an operator that has no lowering, torch 2.11 formats a log message even if logging is off. The message spells
    # out every path to each argument, which takes exponential time in a network with dozens of branches.
    with (
        intercept(OperatorIssue, "operator_str", lambda _original, target, *_: str(target)),
        intercept(ir.View, "create", view_of_frozen_layout),
    ):
        compiled: Any = torch._inductor.compile(module, list(inputs), options)
    return compiled


@contextmanager
def watching_host_only_compiles(set_host_only: Callable[[bool], bool]) -> Iterator[None]:
    """Report when torch.compile begins and ends work that needs no GPU. The callback returns its previous setting."""
    from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
    from torch._inductor.runtime.benchmarking import benchmarker

    def on_start(args: CallbackArgs) -> None:
        set_host_only(args.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD))

    def on_end(_: CallbackArgs) -> None:
        set_host_only(False)

    def benchmark(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        previous = set_host_only(False)  # Inductor times matrix products to decide whether to pad them.
        try:
            return original(*args, **kwargs)
        finally:
            set_host_only(previous)

    callback_handler.register_start_callback(on_start)
    callback_handler.register_end_callback(on_end)
    try:
        with intercept(type(benchmarker), "benchmark_gpu", benchmark, all_threads=True):
            yield
    finally:
        callback_handler.remove_start_callback(on_start)
        callback_handler.remove_end_callback(on_end)


class TritonKernel(NamedTuple):
    """A kernel that Inductor generated."""

    launch: Callable[..., None]  # Launches it on the current stream.
    parameters: tuple[str, ...]
    writes: frozenset[str]


@contextmanager
def intercepting_inductor(launch: Callable[[TritonKernel, tuple[Any, ...]], None]) -> Iterator[None]:
    """On this thread, pass Inductor's Triton launches to `launch`, and send its allocations through the dispatcher."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def on_run(run: Callable[..., Any], autotuner: Any, *args: Any, stream: int) -> None:
        def launch_on_current_stream(*tensors: Any) -> None:
            run(autotuner, *tensors, stream=torch.cuda.current_stream().cuda_stream)

        names = tuple(autotuner.fn.arg_names)
        writes = {name for name in names if name.startswith(_WRITTEN_ARGUMENT_PREFIXES)}
        writes.update(autotuner.mutated_arg_names)
        launch(TritonKernel(launch_on_current_stream, names, frozenset(writes)), args)

    def allocate(_original: object, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")

    with ExitStack() as stack:
        stack.enter_context(intercept(CachingAutotuner, "run", on_run))
        for module in set(PyCodeCache.modules):
            if hasattr(module, "empty_strided_cuda"):
                stack.enter_context(intercept(module, "empty_strided_cuda", allocate))
        yield


def running_source_nodes() -> list[str]:
    """Return the FX nodes behind the running line of Inductor's generated code, which a comment above it names."""
    frame: Any = sys._getframe()
    while frame and "empty_strided_cuda" not in frame.f_globals:  # Only a generated module has this global.
        frame = frame.f_back
    if frame is None:
        return []
    for lines_above in (1, 2, 3):
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno - lines_above)
        if match := _SOURCE_NODES_COMMENT.search(line):
            return match[1].split(", ")
    return []


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Return how many tensors and storage objects refer to a storage."""
    return torch._C._storage_Use_Count(storage._cdata)


def storage_use_counts(storages: Iterable[torch.UntypedStorage]) -> list[int]:
    """Return `storage_use_count` for many storages at once."""
    return list(map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), storages)))


def has_views(tensor: torch.Tensor) -> bool:
    """Return whether a view of the tensor is alive. Each holds a reference to its base."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


class _ReseedingCounter:
    """Counts the calls of torch.cuda's functions that seed a generator or set its state, from its first use on."""

    def __init__(self) -> None:
        self._count = 0
        self._patch: ExitStack | None = None

    def __call__(self) -> int:
        if self._patch is None:
            self._patch = ExitStack()
            self._patch.enter_context(intercept(torch.cuda.random, "_lazy_call", self._note, all_threads=True))
        return self._count

    def _note(self, lazy_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._count += 1
        return lazy_call(*args, **kwargs)


# After each of those calls, the next cuDNN RNN with dropout gets a new buffer for its random state.
count_cuda_reseedings = _ReseedingCounter()
