"""Every private PyTorch API that Lanework relies on. Look here first when torch is upgraded."""

import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import torch
from torch import fx
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

__all__ = ["Operator", "StorageWeakRef", "TorchDispatchMode", "TreeSpec", "tree_flatten", "tree_unflatten"]

Operator: TypeAlias = OpOverload
SPIN_KERNEL = "spin_kernel"
_SOURCE_NODES = re.compile(r"# .*Source Nodes: \[(.*?)\]")


@cache
def operator_name(operator: Operator) -> str:
    """`convolution` for `aten.convolution.default`."""
    return operator._schema.name.split("::")[-1]


@cache
def parameter_names(operator: Operator) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in operator._schema.arguments)


@cache
def declared_writes(operator: Operator) -> frozenset[str]:
    return frozenset(p.name for p in operator._schema.arguments if p.alias_info and p.alias_info.is_write)


@cache
def parameter_default(operator: Operator, name: str) -> object:
    return next((p.default_value for p in operator._schema.arguments if p.name == name), None)


def next_autograd_number() -> int:
    """The number that autograd will give to the next node that this thread creates."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    """The number of the node whose backward is running, or None outside the backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def generator_identity(generator: torch.Generator) -> int:
    """The dispatcher hands over a new Python object for the same generator each time."""
    return generator._cdata  # type: ignore[attr-defined]


def with_lazy_bits(tensor: torch.Tensor, *, conjugate: bool, negative: bool) -> torch.Tensor:
    tensor = tensor.conj() if conjugate else tensor
    return torch._neg_view(tensor) if negative else tensor


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Such a subclass, DTensor for one, has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


@contextmanager
def disable_dispatch_modes() -> Iterator[None]:
    """No dispatch mode or function mode sees what runs in this block."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def has_final_buckets(module: torch.nn.parallel.DistributedDataParallel) -> bool:
    """It orders them anew, once, after it has seen a backward pass."""
    return bool(module._has_rebuilt_buckets)


def has_communication_hook(module: torch.nn.parallel.DistributedDataParallel) -> bool:
    return bool(module._comm_hooks)


def global_hooks() -> list[dict[int, Any]]:
    """Those that every module runs."""
    hooks = vars(torch.nn.modules.module)
    return [hooks[f"_global{kind}"] for kind in MODULE_HOOKS]


MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def spin(cycles: int) -> None:
    """Launch a kernel, named SPIN_KERNEL, that does nothing for so many GPU cycles."""
    torch.cuda._sleep(cycles)


def release_blas_workspaces() -> None:
    """Free cuBLAS's scratch memory for each stream. No CUDA graph that uses it may be alive."""
    torch._C._cuda_clearCublasWorkspaces()


def copy_all(results: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one multi-tensor kernel, where the tensors allow it."""
    torch._foreach_copy_(results, sources)


def scaler_state(scaler: torch.amp.GradScaler) -> tuple[torch.Tensor, torch.Tensor]:
    """Its scale and its count of steps without an overflow: the tensors themselves."""
    assert scaler._scale is not None and scaler._growth_tracker is not None
    return scaler._scale, scaler._growth_tracker


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    shared = vars(sys.modules[torch.optim.Optimizer.__module__])
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or shared["_global_optimizer_pre_hooks"]
        or shared["_global_optimizer_post_hooks"]
    )


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler would warn that it was stepped first."""
    vars(optimizer)["_opt_called"] = True


def add_to_all(tensors: list[torch.Tensor], number: int) -> None:
    torch._foreach_add_(tensors, number)


def capture_fx_graph(work: Callable[[], Any]) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(work)()


def outside_fx_graph() -> AbstractContextManager[object]:
    """What runs in this block is left out of the graph that is being captured."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def fx_graph_so_far() -> fx.Graph:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    import torch._inductor
    from torch._inductor.exc import OperatorIssue

    # On meeting an operator that it has no lowering for, torch 2.11 words a log line that nobody reads. It spells out
    # every path to each argument, which after some dozens of forks takes for ever.
    with patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target))):
        compiled: Any = torch._inductor.compile(module, list(inputs), options)
    return compiled


class TritonKernel(NamedTuple):
    launch: Callable[..., None]  # On the current stream.
    parameters: tuple[str, ...]
    writes: frozenset[str]


@contextmanager
def intercepting_inductor(launch: Callable[[TritonKernel, tuple[Any, ...]], None]) -> Iterator[None]:
    """Hand Inductor's Triton launches to `launch`, and send its allocations through the dispatcher."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run = CachingAutotuner.run

    def intercept(tuner: Any, *args: Any, stream: int) -> None:
        def on_current_stream(*tensors: Any) -> None:
            run(tuner, *tensors, stream=torch.cuda.current_stream().cuda_stream)

        names = tuple(tuner.fn.arg_names)
        writes = {name for name in names if name.startswith(("out_ptr", "in_out_ptr", "ws_ptr", "sem_ptr"))}
        launch(TritonKernel(on_current_stream, names, frozenset(writes.union(tuner.mutated_arg_names))), args)

    def allocate(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")

    with ExitStack() as stack:
        stack.enter_context(patch.object(CachingAutotuner, "run", intercept))
        for module in set(PyCodeCache.modules):
            if hasattr(module, "empty_strided_cuda"):
                stack.enter_context(patch.object(module, "empty_strided_cuda", allocate))
        yield


def running_source_nodes() -> list[str]:
    """The FX nodes that Inductor's generated code names in the comment above the line that is now running."""
    frame: Any = sys._getframe()
    while frame and "empty_strided_cuda" not in frame.f_globals:
        frame = frame.f_back
    for number in range(frame.f_lineno - 1, frame.f_lineno - 4, -1) if frame else ():
        if found := _SOURCE_NODES.search(linecache.getline(frame.f_code.co_filename, number)):
            return found[1].split(", ")
    return []
