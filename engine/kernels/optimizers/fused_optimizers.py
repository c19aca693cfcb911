"""The rule that replaces a call of PyTorch's fused SGD, Adam or AdamW with Lanework's bucketed updates."""

from dataclasses import fields, replace
from functools import cache, partial

import torch
from torch import Tensor

from ...device.torch_private import Operator, parameter_names
from ...tape.tape import Operation, View
from ...tape.work import FUSED_OPTIMIZERS
from ..flow import Flow, Position
from ..rule import KernelRule, call
from .bucketed_update import UpdateTensors, build_bucketed_update
from .trial import TrialOutcome, compare_updates
from .updates import UpdateSettings, adam_powers, adam_update, sgd_update

_UNSUPPORTED_OPTIONS = ("maximize", "amsgrad", "is_first_step", "grad_scale", "found_inf")
_TRIAL_LR = 0.01  # For an optimizer whose learning rate is a tensor.
_TRIAL_STEPS = (1.0, 7.0, 900.0)


def _replace_fused_optimizer(flow: Flow, position: Position) -> None:
    """Bucket the weights by when their gradients are ready. Those that the kernels do not support stay PyTorch's."""
    fused = flow[position]
    tensors = _tensors_of(fused)
    if not tensors or not _has_supported_options(flow, fused):
        return
    indices = range(len(tensors.weights))
    dtype = tensors.weights[0].dtype  # PyTorch's optimizers make a separate call for each dtype.
    supported = [i for i in indices if tensors.weights[i].dtype == dtype and tensors.is_supported(flow, i)]
    if not supported:
        return
    unsupported = sorted(set(indices).difference(supported))
    lr = fused.argument("lr")
    names = [setting.name for setting in fields(UpdateSettings)]
    settings = UpdateSettings(**{name: fused.kwargs[name] for name in names if name in fused.kwargs})
    trial_lr = _TRIAL_LR if isinstance(lr, View) else lr
    if _try_kernels(fused.kind, trial_lr, settings, flow.device, dtype) is not TrialOutcome.BIT_IDENTICAL:
        return

    supported.sort(key=lambda index: flow.last_writer(tensors.gradients[index], position) or (), reverse=True)
    latest_first = tensors.select(supported)
    operations = []
    powers = None
    if steps := latest_first.steps:
        powers = flow.new_matrix(2, len(steps))
        operations.append(call(adam_powers, fused.origin, [powers], steps=steps, settings=settings, powers=powers))
    operations += build_bucketed_update(flow, position, latest_first, lr=lr, settings=settings, corrections=powers)
    if unsupported:
        operations.append(with_only_weights(fused, unsupported))
    flow.put(position, *operations)


def with_only_weights(fused: Operation, indices: list[int]) -> Operation:
    """Return a fused optimizer's call for only the weights with these indices."""
    return replace(fused, args=tuple([views[index] for index in indices] if views else views for views in fused.args))


def _tensors_of(fused: Operation) -> UpdateTensors | None:
    """Return the call's tensors, or None for SGD without momentum, which is left alone."""
    if fused.kind == "_fused_sgd_":
        weights, gradients, momentum_buffers = fused.args
        return UpdateTensors(weights, gradients, momentum_buffers) if momentum_buffers else None
    weights, gradients, exp_avgs, exp_avg_sqs, _, steps = fused.args
    return UpdateTensors(weights, gradients, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs, steps=steps)


def _has_supported_options(flow: Flow, fused: Operation) -> bool:
    if any(fused.argument(name) for name in _UNSUPPORTED_OPTIONS):
        return False
    if fused.kind == "_fused_adam_" and fused.argument("weight_decay"):  # This rule uses only AdamW's weight decay.
        return False
    lr = fused.argument("lr")
    return not isinstance(lr, View) or (lr.dtype == torch.float32 and flow.is_on_device(lr))


@cache
def _try_kernels(
    kind: str, lr: float, settings: UpdateSettings, device: torch.device, dtype: torch.dtype
) -> TrialOutcome:
    operator = getattr(torch.ops.aten, kind).default
    with_pytorch = partial(_step_with_pytorch, operator, lr, settings)
    with_kernels = partial(_step_with_kernels, operator, lr, settings)
    return compare_updates(with_pytorch, with_kernels, device, dtype)


def _step_with_pytorch(operator: Operator, lr: float, settings: UpdateSettings, samples: Tensor) -> list[Tensor]:
    weights, gradients, first_moments, second_moments, steps = _trial_tensors(samples)
    known = vars(settings) | dict.fromkeys(("maximize", "amsgrad", "is_first_step"), False)
    options = {name: value for name, value in known.items() if name in parameter_names(operator)}
    if operator == torch.ops.aten._fused_sgd_.default:
        operator(weights, gradients, first_moments, lr=lr, **options)
    else:
        operator(weights, gradients, first_moments, second_moments, [], steps, lr=lr, **options)
    return [*weights, *first_moments, *second_moments]


def _step_with_kernels(operator: Operator, lr: float, settings: UpdateSettings, samples: Tensor) -> list[Tensor]:
    weights, gradients, first_moments, second_moments, steps = _trial_tensors(samples)
    no_copies = [None] * len(weights)
    if operator == torch.ops.aten._fused_sgd_.default:
        sgd_update(weights, gradients, no_copies, first_moments, lr, settings)
    else:
        powers = samples.new_empty(2, len(steps), dtype=torch.float32)
        adam_powers(steps, settings, powers)
        adam_update(weights, gradients, no_copies, first_moments, second_moments, powers, lr, settings)
    return [*weights, *first_moments, *second_moments]


def _trial_tensors(samples: Tensor) -> tuple[list[Tensor], ...]:
    """Return weights, gradients, first moments, second moments and step counts."""
    steps = [samples.new_full((), step, dtype=torch.float32) for step in _TRIAL_STEPS]
    return list(samples[0]), list(samples[1]), list(samples[2]), list(samples[3].square()), steps


RULE = KernelRule(FUSED_OPTIMIZERS, _replace_fused_optimizer)
