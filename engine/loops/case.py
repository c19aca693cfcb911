"""A case: the calls that one replay can serve, and what has been learnt of them so far."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..capture.guards.builder import StoredTensor, build_guards
from ..capture.guards.code_tracer import CodeTracer
from ..capture.guards.guard_set import Guards
from ..capture.host_calls import HostCalls, parameters_of
from ..capture.recorder import uncompiled
from ..capture.source_lines import STEP_OWNERS, call_step
from ..device.torch_private import global_hooks, has_final_buckets
from ..errors import GraphBreak
from .arguments import Arguments, Path
from .data_parallel import blockers_of, stashes_of, switches_of


@dataclass(eq=False)
class Case:
    step: Callable[..., Any]
    optimizers: Sequence[Optimizer]
    code: CodeTracer
    model: nn.Module  # It names the layers.
    device: torch.device
    modes: tuple[object, ...]
    parameters: dict[str, Tensor] = field(default_factory=dict)  # Whatever can get a gradient, and outlasts a call.
    names: set[str] = field(default_factory=set)
    outline: dict[Path, object] = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    stashes: list[StoredTensor] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)  # Its tapes read the arguments from these.

    parallel: list[DistributedDataParallel] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return all(map(has_final_buckets, self.parallel))

    def sibling(self) -> "Case":
        """For calls with the same Python, but other gradients to add to, or other answers from their tensors."""
        return replace(self, stashes=[*self.stashes])

    def takes(self, arguments: Arguments, modes: tuple[object, ...]) -> bool:
        return self.modes == modes and self.outline == arguments.outline(self.names)

    def renew_guards(self, *calls: Arguments) -> None:
        """From what the code has been seen to run, and as everything stands now."""
        roots = {"the step": self.step, **calls[0].objects}
        roots |= {type(self.model).__name__: self.model}
        roots |= {f"optimizer {number + 1}": optimizer for number, optimizer in enumerate(self.optimizers)}
        own = [part for call in calls for part in (*call.containers, *call.tensors)]
        self.guards = build_guards(self.code, roots, self.device, self.stashes, own)
        self.names = self.code.names(*STEP_OWNERS)
        self.outline = calls[0].outline(self.names, strict=False)


def read_modes(optimizers: Sequence[Optimizer], parallel: Iterable[DistributedDataParallel] = ()) -> tuple[object, ...]:
    """The switches outside the step's own Python that decide which operators it runs."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups],
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")],
        (torch.is_grad_enabled(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled, cudnn.deterministic),  # type: ignore[attr-defined]
        [tuple(hooks) for hooks in global_hooks()],
        switches_of(parallel),
    )


def first_look(
    step: Callable[..., Any], optimizers: Sequence[Optimizer], arguments: Arguments, modes: tuple[object, ...]
) -> tuple[Any, Case, list[GraphBreak]]:
    """An ordinary call, in which optimizers and lazy layers settle, and the step shows its code and its modules."""
    code, called, (args, kwargs) = CodeTracer(), dict[int, nn.Module](), arguments.given
    with (
        warnings.catch_warnings(),
        register_module_forward_pre_hook(lambda module, _: called.update({id(module): module})),
        uncompiled(),
    ):
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        with HostCalls(optimizers, lambda _, starting: code.ignore(starting)).watching(), code.watching():
            result = call_step(lambda: step(*args, **kwargs))
    model = _model_of(list(called.values()))
    trained = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    names: dict[Tensor, str] = {parameter: f"parameter {number}" for number, parameter in enumerate(trained)}
    names |= {parameter: name for name, parameter in model.named_parameters()}
    device, *others = {parameter.device for parameter in names}
    parallel = [module for module in called.values() if isinstance(module, DistributedDataParallel)]
    graph_breaks = list(blockers_of(parallel))
    if DistributedDataParallel.forward.__code__ in code.scopes and not parallel:
        graph_breaks.append(
            GraphBreak("it calls a DistributedDataParallel's forward() directly. Call the module itself")
        )
    if others or device.type not in ("cpu", "cuda"):
        graph_breaks.append(GraphBreak("its parameters must all be on one CUDA device, or all on the CPU"))
    case = Case(step, optimizers, code, model, device, modes, stashes=stashes_of(parallel), parallel=parallel)
    case.renew_guards(arguments)
    for tensor, guard in case.guards.tensors:
        if tensor.requires_grad and tensor.is_leaf and tensor.device == device:
            names.setdefault(tensor, f"{guard.label} {len(names)}")
    case.parameters = {name: tensor for tensor, name in names.items()}
    return result, case, graph_breaks


def _model_of(called: list[nn.Module]) -> nn.Module:
    """The outermost module with weights that was called, or a dictionary of them."""
    inner = {id(child) for module in called for child in module.modules() if child is not module}
    roots = [module for module in called if id(module) not in inner]
    named = {f"{type(root).__name__}{f'#{n}' if n else ''}": root for n, root in enumerate(roots)}
    weighty = {name: root for name, root in named.items() if root.state_dict()}
    return next(iter(weighty.values())) if len(weighty) == 1 else nn.ModuleDict(weighty)
