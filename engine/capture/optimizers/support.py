"""Which of a call's optimizers go on its tape, and why each other one stays a host call."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import UnavailableError
from ...kernels import availability, updates
from ...kernels.flow import Flow
from ...tape.tape import Key, Operation, Tape, View
from ..host_calls import parameters_of
from ..source_lines import Owner, owner_of
from .forms import KINDS, Form, form_of
from .recorded import Lasting, RecordedUpdate
from .static_state import home_of

_TRIED = (
    {"lr": 0.0123, "weight_decay": 0.07, "momentum": 0.9, "betas": (0.9, 0.999), "eps": 1e-8},
    {"lr": 0.31, "weight_decay": 0.013, "momentum": 0.853, "betas": (0.853, 0.95), "eps": 1e-6},
    {"lr": 0.0007, "weight_decay": 0.3, "momentum": 0.37, "betas": (0.37, 0.98), "eps": 1e-3},
)


def _gradients_at(host_call: Operation, optimizer: Optimizer) -> dict[Tensor, View]:
    return {p: view for p, view in zip(parameters_of(optimizer), host_call.args[1], strict=False) if view}


def why_host_call(optimizer: Optimizer, tape: Tape, host_call: Operation, *, exact: bool) -> str | None:
    """None if its step can be recorded. With `exact`, that must give the very bits that it gives."""
    if type(optimizer) not in KINDS or not _is_pytorchs(type(optimizer).step):
        return "only PyTorch's own SGD, Adam and AdamW are recorded"
    if len(host_call.args[1]) > len(parameters := parameters_of(optimizer)):
        return "a GradScaler may skip its step"
    if not (gradients := _gradients_at(host_call, optimizer)):
        return "none of its parameters has a gradient"
    if len({parameter.data_ptr() for parameter in parameters}) < len(parameters):
        return "two of its parameters are the same memory"
    if tape.device.type != "cpu" and not _has_kernels(tape.device):
        return "Lanework's kernels cannot run on this GPU"
    for group in optimizer.param_groups:
        if isinstance(form := form_of(optimizer, group), str):
            return form
        if not _is_covered(optimizer, form, {p: gradients[p] for p in group["params"] if p in gradients}, tape):
            return "a parameter, its gradient or its state has an unusual type, layout or device"
        if exact and availability.covers(tape.device) and not _gives_pytorchs_bits(form, tape.device):
            return "its results would differ in the last bits, which fuse=True allows"
    return None


def with_update(tape: Tape, host_call: Operation, optimizer: Optimizer) -> tuple[Tape, RecordedUpdate]:
    """Each gradient becomes an output, so that the check sees it even if the step then lets go of it."""
    position = next(at for at, operation in enumerate(tape.operations) if operation is host_call)
    gradients, flow = _gradients_at(host_call, optimizer), Flow(tape)
    latest_first = sorted(gradients, key=lambda p: flow.last_writer(gradients[p], (position,)) or (), reverse=True)
    update, known = RecordedUpdate(optimizer, latest_first), {None, *tape.outputs.values()}
    update.gradients, named = gradients, zip(*host_call.args, strict=True)
    more = {Key("gradient", f"{name} at operation {position}"): view for name, view in named if view not in known}
    return update.put(replace(tape, outputs={**tape.outputs, **more}), position, gradients), update


def _is_pytorchs(function: Any) -> bool:
    """With all that it wraps."""
    own = hasattr(function, "__code__") and owner_of(function.__code__.co_filename) is Owner.TORCH
    return own and (not hasattr(function, "__wrapped__") or _is_pytorchs(function.__wrapped__))


def _has_kernels(device: torch.device) -> bool:
    try:
        availability.require_triton(device)
    except UnavailableError:
        return False
    return availability.covers(device)


def _is_covered(optimizer: Optimizer, form: Form, gradients: Mapping[Tensor, View], tape: Tape) -> bool:
    lasting, lists = Lasting(replace(tape, operations=())), {"gradients": list(gradients.values())}
    tensors: dict[str, list[Tensor | None]] = {"weights": list(gradients)}
    tensors |= {ours: [home_of(optimizer, p, name) for p in gradients] for ours, name in form.state_names.items()}
    for name, some in tensors.items():
        if not all(type(one) in (Tensor, nn.Parameter) and not one.is_complex() for one in some):  # type: ignore[union-attr]
            return False
        if name == "steps" and form.counts_on_host:
            if not all(one.is_cpu for one in some):  # type: ignore[union-attr]
                return False
        else:
            lists[name] = list(map(lasting.view, some))  # type: ignore[arg-type]
    if not availability.covers(tape.device):
        return True
    flow = Flow(lasting.tape)
    return all(updates.covers(flow, lists, index) for index in range(len(gradients)))


@cache
@torch.no_grad()
def _gives_pytorchs_bits(form: Form, device: torch.device) -> bool:
    """Try both. PyTorch's arithmetic depends on its version and on the optimizer's options."""
    weights, *gradients = torch.randn(
        2 + len(_TRIED), 3, 10_000, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.float32
    )
    off = {"weight_decay": 0.0} if not form.decays else {}
    off |= {"momentum": 0.0} if not form.momentum else {}
    outcomes = []
    for recorded in (False, True):
        parameters = [weight.clone() for weight in weights]
        optimizer = form.kind([asdict(form) | {"params": parameters}])  # type: ignore[call-arg]
        for number, (settings, given) in enumerate(zip((_TRIED[0], *_TRIED), gradients, strict=True)):
            optimizer.param_groups[0].update(settings | off)
            for parameter, gradient in zip(parameters, given, strict=True):
                parameter.grad = gradient.clone()
            if recorded and number:  # The first step makes the state.
                (update := RecordedUpdate(optimizer, parameters)).load()
                update.apply({parameter: parameter.grad for parameter in parameters})
                update.count()
            else:
                with warnings.catch_warnings(action="ignore"), torch.device("cpu"):
                    inspect.unwrap(form.kind.step)(optimizer)  # No global hook is to see it.
        state = (value for parameter in parameters for value in optimizer.state[parameter].values())
        outcomes.append([*parameters, *(parameter.grad for parameter in parameters), *state])
    return all(map(torch.equal, *outcomes))
