"""Decide whether an optimizer's step can go on a tape or must stay a host call, and put it on the tape."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import UnavailableError
from ...kernels import availability
from ...kernels.flow import Flow
from ...kernels.layouts import DTYPES_16_BIT
from ...kernels.optimizers.trial import TrialOutcome, compare_updates
from ...tape.tape import Key, Operation, Tape, View
from ..host_calls import parameters_of
from ..source_lines import Owner, owner_of
from .group_config import SUPPORTED_OPTIMIZERS, GroupConfig, ParamGroup, why_unsupported
from .persistent_views import PersistentViews
from .recorded import RecordedUpdate
from .static_state import static_buffer_for

SCALER_MAY_SKIP = "a GradScaler may skip its step"
_NO_KERNELS = "Lanework's kernels cannot run on this GPU"
# The hyperparameters of each step of a trial. The first step only creates the optimizer's state.
_TRIAL_STEPS = (
    {"lr": 0.0123, "weight_decay": 0.07, "momentum": 0.9, "betas": (0.9, 0.999), "eps": 1e-8},
    {"lr": 0.0123, "weight_decay": 0.07, "momentum": 0.9, "betas": (0.9, 0.999), "eps": 1e-8},
    {"lr": 0.31, "weight_decay": 0.013, "momentum": 0.853, "betas": (0.853, 0.95), "eps": 1e-6},
    {"lr": 0.0007, "weight_decay": 0.3, "momentum": 0.37, "betas": (0.37, 0.98), "eps": 1e-3},
)


def why_host_call(optimizer: Optimizer, tape: Tape, host_call: Operation, *, exact: bool) -> str | None:
    """Return why the optimizer's step must stay a host call, or None if it can be recorded.

    With `exact`, and always for 16-bit parameters, the recorded step must be bit-identical to the optimizer's own.
    """
    if reason := why_unsupported_optimizer(optimizer):
        return reason
    if len(host_call.args[1]) > len(parameters_of(optimizer)):
        return SCALER_MAY_SKIP
    gradients = _gradients_at(host_call, optimizer)
    if not gradients:
        return "none of its parameters has a gradient"
    for group in optimizer.param_groups:
        if reason := why_unsupported_group(optimizer, group, gradients, tape, exact=exact):
            return reason
    return None


def why_unsupported_optimizer(optimizer: Optimizer) -> str | None:
    """Return why no part of the optimizer's step can be recorded, or None if that depends on its groups."""
    if type(optimizer) not in SUPPORTED_OPTIMIZERS or not _is_defined_by_pytorch(type(optimizer).step):
        return "only PyTorch's own SGD, Adam and AdamW are recorded"
    parameters = [parameter for parameter in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(parameter)]
    if len({parameter.data_ptr() for parameter in parameters}) < len(parameters):
        return "two of its parameters share their memory"
    return None


def why_unsupported_group(
    optimizer: Optimizer, group: ParamGroup, gradients: Mapping[Tensor, View], tape: Tape, *, exact: bool
) -> str | None:
    """Return why the update of a group's parameters from `gradients` cannot be recorded, or None if it can."""
    if tape.device.type != "cpu" and not _can_run_kernels(tape.device):
        return _NO_KERNELS
    if reason := why_unsupported(group):
        return reason
    config = GroupConfig.of(optimizer, group)
    stepped = [parameter for parameter in group["params"] if parameter in gradients]
    if not _has_supported_tensors(optimizer, config, stepped, gradients, tape):
        return "a parameter, its gradient or its state has an unusual type, layout or device"
    if availability.supports_device(tape.device):
        return _why_trial_fails(config, {parameter.dtype for parameter in stepped}, tape.device, exact=exact)
    return None


def with_update(tape: Tape, host_call: Operation, optimizer: Optimizer) -> tuple[Tape, RecordedUpdate]:
    """Return the tape with the optimizer's step in place of its host call, and that step's RecordedUpdate.

    Each gradient becomes an output, so that the check sees it even if the step then frees it.
    """
    position = next(index for index, operation in enumerate(tape.operations) if operation is host_call)
    gradients = _gradients_at(host_call, optimizer)
    flow = Flow(tape)
    latest_first = sorted(
        gradients, key=lambda parameter: flow.last_writer(gradients[parameter], (position,)) or (), reverse=True
    )
    update = RecordedUpdate(optimizer, latest_first)
    update.gradients = gradients

    outputs = dict(tape.outputs)
    existing = set(outputs.values())
    for name, gradient in zip(*host_call.args, strict=True):
        if gradient and gradient not in existing:
            outputs[Key("gradient", f"{name} at operation {position}")] = gradient
    return update.put(replace(tape, outputs=outputs), position, gradients), update


def _gradients_at(host_call: Operation, optimizer: Optimizer) -> dict[Tensor, View]:
    """Return the gradient that the host call reads for each parameter that has one."""
    pairs = zip(parameters_of(optimizer), host_call.args[1], strict=False)
    return {parameter: gradient for parameter, gradient in pairs if gradient}


def _is_defined_by_pytorch(function: Any) -> bool:
    """Return whether the function, and every function that it wraps, is PyTorch's."""
    if not hasattr(function, "__code__") or owner_of(function.__code__.co_filename) is not Owner.TORCH:
        return False
    return not hasattr(function, "__wrapped__") or _is_defined_by_pytorch(function.__wrapped__)


def _can_run_kernels(device: torch.device) -> bool:
    try:
        availability.require_triton(device)
    except UnavailableError:
        return False
    return availability.supports_device(device)


def _has_supported_tensors(
    optimizer: Optimizer, config: GroupConfig, parameters: list[Tensor], gradients: Mapping[Tensor, View], tape: Tape
) -> bool:
    """Return whether the update operations support these parameters, with their gradients and their state."""
    state: dict[str, list[Any]] = {}
    for key in config.state_keys:
        state[key] = [static_buffer_for(optimizer, parameter, key) for parameter in parameters]
    for tensors in (parameters, *state.values()):
        if not all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_complex() for tensor in tensors):
            return False
    if config.counts_steps_on_host:
        host_steps = state.pop("step")
        if not all(step.is_cpu for step in host_steps):
            return False
    if not availability.supports_device(tape.device):
        return True
    views = PersistentViews(replace(tape, operations=()))
    update_tensors = views.update_tensors(parameters, gradients, state)
    flow = Flow(views.tape)
    return all(update_tensors.is_supported(flow, index) for index in range(len(parameters)))


def _why_trial_fails(config: GroupConfig, dtypes: set[torch.dtype], device: torch.device, *, exact: bool) -> str | None:
    """Return why the trial rules out the kernels for parameters of these dtypes, or None if it does not."""
    outcomes = {dtype: _try_kernels(config, device, dtype) for dtype in dtypes}
    if TrialOutcome.OUT_OF_RESOURCES in outcomes.values():
        return _NO_KERNELS
    inexact = {dtype for dtype, outcome in outcomes.items() if outcome is TrialOutcome.ROUNDS_DIFFERENTLY}
    if inexact.intersection(DTYPES_16_BIT):  # One bit of such a weight is more than the step's check allows.
        return "its 16-bit parameters would be rounded differently"
    if exact and inexact:
        return "its results would differ in the last bits, which fuse=True allows"
    return None


@cache
def _try_kernels(config: GroupConfig, device: torch.device, dtype: torch.dtype) -> TrialOutcome:
    with_pytorch = partial(_train_on_samples, config, recorded=False)
    with_kernels = partial(_train_on_samples, config, recorded=True)
    return compare_updates(with_pytorch, with_kernels, device, dtype)


def _train_on_samples(config: GroupConfig, samples: Tensor, *, recorded: bool) -> list[Tensor]:
    """Take the trial's steps with a new optimizer, and return its parameters, their gradients and its state."""
    weights, *gradients_by_step = samples
    parameters = [weight.clone() for weight in weights]
    options = ("dampening", "nesterov", "decoupled_weight_decay", "foreach", "fused", "capturable")
    group = {"params": parameters} | {name: getattr(config, name) for name in options}
    optimizer = config.optimizer_class([group])  # type: ignore[call-arg]
    for step, (hyperparameters, gradients) in enumerate(zip(_TRIAL_STEPS, gradients_by_step, strict=True)):
        optimizer.param_groups[0].update(hyperparameters)
        if not config.has_weight_decay:
            optimizer.param_groups[0]["weight_decay"] = 0.0
        if not config.has_momentum:
            optimizer.param_groups[0]["momentum"] = 0.0
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        if recorded and step > 0:
            update = RecordedUpdate(optimizer, parameters)
            update.load()
            update.apply({parameter: parameter.grad for parameter in parameters})
            update.count()
        else:
            with warnings.catch_warnings(action="ignore"), torch.device("cpu"):
                inspect.unwrap(config.optimizer_class.step)(optimizer)  # Unwrapped, so that no global hook sees it.
    state = [value for parameter in parameters for value in optimizer.state[parameter].values()]
    return [*parameters, *(parameter.grad for parameter in parameters), *state]
