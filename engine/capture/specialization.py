"""A Specialization: the calls of a step function that have the same input signature, modes and guards."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ..device.patches import only_on_this_thread
from ..device.torch_private import has_final_buckets, storage_identity
from ..errors import GraphBreak
from ..runtime.generators import python_random_state
from ..runtime.snapshot import Snapshot
from .arguments import Arguments, InputSignature, stand_in_for
from .data_parallel import ddp_graph_breaks, ddp_modes, ddp_side_effects
from .draws.host_draws import DrawnBuffers
from .guards.builder import StoredTensor, build_guards
from .guards.code_tracer import CodeTracer
from .guards.guard_set import ABSENT, Guard, Guards
from .guards.modes import global_modes, is_under_dispatch_mode
from .guards.python_state import changed_state_break, holds_new_tensors, unguarded_break
from .host_calls import HostCallRecorder, Stepper, hyperparameters_of, parameters_of
from .host_state import Reach
from .recorder import own_failure, uncompiled
from .results import objects_in
from .source_lines import STEP_OWNERS, call_step
from .state_tensors import has_plain_memory, watching_for_changes
from .step_function import StepFunction
from .templates import plain_tensor

Modes = tuple[object, ...]

OTHER_SIGNATURE = "an argument's shape or Python value changes"


@dataclass(eq=False)
class Specialization:
    step: StepFunction
    tracer: CodeTracer  # Knows which code the calls run.
    model: nn.Module
    device: torch.device
    modes: Modes
    ddp_modules: list[DistributedDataParallel]
    stored: list[StoredTensor]
    inputs: list[Tensor]  # The static buffers from which its tapes read the tensor arguments.
    parameters: dict[str, Tensor] = field(default_factory=dict)  # Every persistent tensor that can get a gradient.
    used_names: set[str] = field(default_factory=set)  # The attribute names that occur in the code.
    signature: InputSignature = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    steppers: list[Stepper] = field(default_factory=list)  # The optimizers, and all else that the traced call stepped.
    shared_casts: list[Tensor] = field(default_factory=list)  # Weights; see `passes/autocast_region.py`.
    drawn_buffers: DrawnBuffers = field(default_factory=DrawnBuffers)  # Its copies share them.
    draws_python_random: bool = False  # Whether the traced call did. Finding the line slows a recording down.
    may_hide_writes: bool = True  # False if the same code has been seen to write only through the dispatcher.

    @property
    def can_be_recorded(self) -> bool:
        """False until DistributedDataParallel has rebuilt its buckets, which it does once, early in training.

        It is also false under a dispatch mode, whose own code the tracer does not see.
        """
        return not is_under_dispatch_mode() and all(map(has_final_buckets, self.ddp_modules))

    def copy(self) -> "Specialization":
        """Return one for calls with the same guards, but other gradients to add to or other values read."""
        return replace(self, stored=list(self.stored))

    def matches(self, arguments: Arguments, modes: Modes) -> bool:
        """Return whether a call has this input signature and these modes. The guards are a separate check."""
        return self.modes == modes and self.signature == arguments.signature(self.used_names)

    def why_no_match(self, arguments: Arguments, modes: Modes) -> str | None:
        """Return what differs between this and a call, or None if even the guards hold."""
        if self.signature != arguments.signature(self.used_names):
            return OTHER_SIGNATURE
        if is_under_dispatch_mode():
            return "a TorchDispatchMode is active"
        if self.modes != modes:
            return "a global setting such as autocast, a hook or an optimizer's setup changes"
        changed = next(self.guards.changed(), None)
        return f"'{changed.label}' changes" if changed else None

    def rebuild_guards(self, *calls: Arguments, own_objects: Iterable[object] = ()) -> None:
        """Guard the current values of all that the traced code can reach, other than the calls' own objects."""
        roots = {"the step": self.step.function, **calls[0].objects, **self.step.roots}
        roots[type(self.model).__name__] = self.model
        roots |= {f"optimizer {number}": optimizer for number, optimizer in enumerate(self.step.optimizers, 1)}
        argument_parts = [part for call in calls for part in (*call.containers, *call.tensors)]
        self.guards = build_guards(self.tracer, roots, self.device, self.stored, [*argument_parts, *own_objects])
        self.used_names = self.tracer.names(*STEP_OWNERS)
        self.signature = calls[0].signature(self.used_names, strict=False)
        if not self.step.static_inputs:
            self.step.state.add_reachable(self.reachable_tensors(), self.tracer.scopes)

    def reachable_tensors(self) -> list[Tensor]:
        """Return the tensors that the step can reach other than through its arguments."""
        reached = [value for value in self.guards.reached_arguments if isinstance(value, Tensor)]
        return [*(tensor for tensor, _ in self.guards.tensors), *reached]

    def review_python_state(self, advanced_iterators: Iterable[Guard]) -> list[GraphBreak]:
        """After a recorded call, add the tensors that it stored to `stored`, and return its Python's graph breaks."""
        return self.review_changes(advanced_iterators) + self.tracer.outside_calls

    def review_changes(
        self, advanced_iterators: Iterable[Guard], *, modes_may_differ: bool = False
    ) -> list[GraphBreak]:
        """Do the part of `review_python_state` that needs no trace of the call."""
        codes = self.tracer.scopes
        graph_breaks = []
        for guard in self.guards.changed():
            if guard.holder is not None and holds_new_tensors(guard, self.device):
                self.stored.append(StoredTensor(guard.holder, guard.name))
            else:
                graph_breaks.append(changed_state_break(guard, codes))
        graph_breaks += [changed_state_break(guard, codes) for guard in advanced_iterators]
        graph_breaks += [unguarded_break(unguarded, codes) for unguarded in self.guards.unguarded]
        if not modes_may_differ and global_modes() not in self.modes:
            cause = "it leaves a global setting of PyTorch's changed, and a replay would not. Set it outside the step"
            graph_breaks.append(GraphBreak(cause))
        return graph_breaks

    @contextmanager
    def entries_as_recorded(self) -> Iterator[None]:
        """In the block, undo what was set since the recording, as by `model.eval()`. Its own stores do not last."""
        with Snapshot() as current:
            for place in self.stored:
                if place.name in place.holder:
                    current.add_entry(place.holder, place.name)
            for guard in list(self.guards.changed()):
                if guard.holder is not None and guard.value is not ABSENT and guard.name in guard.holder:
                    current.add_entry(guard.holder, guard.name)
                    guard.holder[guard.name] = guard.value
            yield

    @torch.no_grad()
    def load_inputs(self, arguments: Arguments) -> None:
        for static, tensor in zip(self.inputs, arguments.tensors, strict=True):
            static.copy_(plain_tensor(tensor))

    def on_static_inputs(self, arguments: Arguments) -> Arguments:
        """Load the arguments, and return them with views of the static buffers in place of their tensors.

        The views are new, so nothing that the step does to a tensor object outlasts the call.
        """
        if not self.inputs:
            self.inputs = [torch.empty_like(plain_tensor(tensor), device=self.device) for tensor in arguments.tensors]
        self.load_inputs(arguments)
        pairs = zip(self.inputs, arguments.tensors, strict=True)
        views = {id(tensor): stand_in_for(tensor, static) for static, tensor in pairs}
        for tensor in arguments.tensors:
            views[id(tensor)].grad = views.get(id(tensor.grad), tensor.grad)
        return arguments.with_tensors(list(views.values()))


def read_modes(step: StepFunction, ddp_modules: Iterable[DistributedDataParallel] = ()) -> Modes:
    """Return the settings outside the step's own Python that decide which operators it runs."""
    return (
        [len(group["params"]) for optimizer in step.optimizers for group in optimizer.param_groups],
        hyperparameters_of(step.optimizers) if step.constant_hyperparameters else None,
        global_modes(),
        ddp_modes(ddp_modules),
    )


def trace_call(
    step: StepFunction, arguments: Arguments, modes: Modes
) -> tuple[Any, Specialization | None, list[GraphBreak]]:
    """Call the step eagerly, to learn which code and modules it runs. Return its result, and what was learnt.

    This call also lets optimizers create their state and lazy modules their parameters, before anything is recorded.
    If Lanework itself fails after the step, that is a graph break, and there is no specialization.
    """
    tracer = CodeTracer(may_skip_output=step.may_skip_output)
    called: dict[int, nn.Module] = {}

    def note_module(module: nn.Module, _: object) -> None:
        called[id(module)] = module

    random_state = python_random_state()
    host_calls = HostCallRecorder(tracer, parameter_names={})
    with warnings.catch_warnings(), register_module_forward_pre_hook(only_on_this_thread(note_module)), uncompiled():
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        with (
            watching_for_changes(arguments.tensors) as changed_arguments,
            host_calls.intercepting(step.optimizers, inline_fused=step.constant_hyperparameters),
            tracer.watching(),
        ):
            result = call_step(lambda: step.function(*arguments.args, **arguments.kwargs))
    draws_python_random = random_state != python_random_state()
    try:
        tracer.forget(objects_in(result))
        trace = _Trace(tracer, list(called.values()), host_calls, changed_arguments, draws_python_random)
        return result, *_specialize(step, arguments, modes, trace)
    except Exception as error:  # noqa: BLE001  The step has been taken, so its result must reach the caller.
        return result, None, [own_failure(error)]


@dataclass(frozen=True)
class _Trace:
    tracer: CodeTracer
    modules: list[nn.Module]  # Those that were called.
    host_calls: HostCallRecorder
    changed_arguments: list[Tensor]
    draws_python_random: bool


def _specialize(
    step: StepFunction, arguments: Arguments, modes: Modes, trace: _Trace
) -> tuple[Specialization, list[GraphBreak]]:
    tracer, host_calls = trace.tracer, trace.host_calls
    model = step.model if step.model is not None else outermost_model(trace.modules)
    trained = [parameter for optimizer in step.optimizers for parameter in parameters_of(optimizer)]
    names: dict[Tensor, str] = {parameter: f"parameter {number}" for number, parameter in enumerate(trained)}
    names |= {parameter: name for name, parameter in model.named_parameters()}
    names |= step.parameter_names
    device, *other_devices = {parameter.device for parameter in names}
    ddp_modules = [module for module in trace.modules if isinstance(module, DistributedDataParallel)]

    graph_breaks = list(ddp_graph_breaks(ddp_modules))
    if DistributedDataParallel.forward.__code__ in tracer.scopes and not ddp_modules:
        graph_breaks.append(GraphBreak("it calls DistributedDataParallel's forward() directly. Call the module itself"))
    if other_devices or device.type not in ("cpu", "cuda"):
        graph_breaks.append(GraphBreak("its parameters must all be on one CUDA device, or all on the CPU"))

    stored = ddp_side_effects(ddp_modules)
    specialization = Specialization(step, tracer, model, device, modes, ddp_modules, stored, list(step.static_inputs))
    specialization.draws_python_random = trace.draws_python_random
    specialization.steppers = list(dict.fromkeys([*step.optimizers, *host_calls.steppers]))
    specialization.rebuild_guards(arguments)
    reaches = {id(stepper): Reach(stepper) for stepper in specialization.steppers}
    for continuation in host_calls.continuations:
        reach = reaches[id(continuation.stepper)]
        graph_breaks += continuation.graph_breaks(reach, list(tracer.scopes), specialization.guards)
    _note_state(specialization, reaches.values(), trace.changed_arguments)
    for tensor, guard in specialization.guards.tensors:
        if tensor.requires_grad and tensor.is_leaf and tensor.device == device:
            names.setdefault(tensor, f"{guard.label} {len(names)}")
    specialization.parameters = {name: tensor for tensor, name in names.items() if not nn.parameter.is_lazy(tensor)}
    return specialization, graph_breaks


def _note_state(specialization: Specialization, reaches: Iterable[Reach], changed_arguments: list[Tensor]) -> None:
    """Add to the step's state what its host calls can change, and what it reaches that changed with an argument."""
    step = specialization.step
    step.state.add_trained(parameter for stepper in specialization.steppers for parameter in parameters_of(stepper))
    changed = [tensor for reach in reaches for tensor in reach.tensors]
    if changed_arguments and not step.static_inputs:
        reachable = set(map(storage_identity, filter(has_plain_memory, specialization.reachable_tensors())))
        changed += [tensor for tensor in changed_arguments if storage_identity(tensor) in reachable]
    step.state.add_memory(tensor.untyped_storage() for tensor in changed)


def outermost_model(called: Iterable[nn.Module]) -> nn.Module:
    """Return the outermost of these modules that has weights or buffers, or a ModuleDict if there are several."""
    modules = list(called)
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    roots = [module for module in modules if id(module) not in inner]
    named = {
        f"{type(root).__name__}#{number}" if number else type(root).__name__: root
        for number, root in enumerate(roots)
        if root.state_dict()
    }
    return next(iter(named.values())) if len(named) == 1 else nn.ModuleDict(named)
