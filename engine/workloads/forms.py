"""Decide how a batch is passed to the network and to the loss, from its structure and their signatures.

(x, y)                      model(x)                  loss(output, y)
(x, y)                      model(x, y)               if the network needs y to compute its own loss
(x,)                        model(x)                  loss(output), or loss(output, x)
{"ids": …, "labels": …}     model(ids=…)              loss(output, labels); the network gets them too if it takes them
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..device.hardware import is_device_failure
from ..errors import InputError
from ..runtime.snapshot import Snapshot
from .as_given import add_weights, evaluating
from .data.samples import Batch, Data
from .objective import classification_loss, find_logits, find_returned_loss
from .workload import DetailedWorkload

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class NetworkCall:
    """The arguments of the network's `forward` for one batch, and the batch's target."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    sees_target: bool = False  # The target is among the arguments.


CallingConvention = Callable[[Any], NetworkCall]  # Takes a batch with the structure of a sample: a tuple or a mapping.
LossArgument = Literal["target", "batch", "nothing"]  # What a loss function takes after the network's output.


@dataclass(frozen=True)
class Objective:
    """The loss as a function of a batch's tensors."""

    network: Callable[..., Any]
    data: Data
    convention: CallingConvention
    loss: Callable[..., Tensor] | None = None
    loss_argument: LossArgument = "target"

    def __call__(self, *batch: Tensor) -> Tensor:
        return self.loss_of(self.output(batch), batch)

    def call(self, batch: tuple[Any, ...]) -> NetworkCall:
        """Return the network's arguments for a batch."""
        return self.convention(self.data.nested(batch))

    def bind_turn_loss(self, turn_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return a turn's loss as a function of a batch's tensors. Such a loss calls the network itself."""
        return lambda *batch: turn_loss(*self.call(batch).args)

    def output(self, batch: Batch) -> Any:
        """Run the network on a batch."""
        call = self.call(batch)
        return self.network(*call.args, **call.kwargs)

    def loss_of(self, output: Any, batch: Batch) -> Tensor:
        """Return the Workload's loss if it has one, else the loss in the network's output, else cross-entropy."""
        call = self.call(batch)
        if self.loss is None:
            returned_loss = find_returned_loss(output) if self.uses_returned_loss(output, call) else None
            return classification_loss(output, call.target) if returned_loss is None else returned_loss
        if self.loss_argument == "nothing":
            return self.loss(output)
        if not self._loss_takes_batch(call):
            return self.loss(output, call.target)
        nested = self.data.nested(batch)
        is_single_tensor = isinstance(nested, tuple) and len(nested) == 1
        return self.loss(output, nested[0] if is_single_tensor else nested)

    @staticmethod
    def uses_returned_loss(output: Any, call: NetworkCall) -> bool:
        """Return whether a scalar in the output can be the whole loss.

        Beside logits it cannot, unless the network saw the labels.
        """
        return call.sees_target or find_logits(output, call.target) is None

    def target_position(self, batch: Batch) -> int | None:
        """Return the index of the target among the batch's tensors, or None if the target is not one tensor."""
        positions = tuple(range(len(batch)))
        target = self.call(positions).target
        return target if isinstance(target, int) else None

    def unused_keys(self, batch: Batch) -> list[str]:
        """Return the keys of a dictionary batch that reach neither the network nor the loss."""
        nested = self.data.nested(batch)
        call = self.call(batch)
        if not isinstance(nested, Mapping) or not call.kwargs or self._loss_takes_batch(call):
            return []
        return [key for key in nested if key not in call.kwargs and key != _target_key(nested)]

    def _loss_takes_batch(self, call: NetworkCall) -> bool:
        if self.loss is None or self.loss_argument == "nothing":
            return False
        return self.loss_argument == "batch" or call.target is None


def objective_for(workload: DetailedWorkload, data: Data, batch: Batch) -> Objective:
    """Return the workload's Objective. If several calling conventions fit, use the first that gives a loss."""
    model = workload.model
    nested = data.nested(batch)
    if workload.call:
        return Objective(partial(workload.call, model), data, _pass_target_too)
    base = Objective(model, data, _last_is_target, workload.loss, _loss_argument(workload.loss))
    if workload.turns:
        if isinstance(nested, Mapping):
            return replace(base, convention=_pass_whole_dict)
        return replace(base, convention=_pass_target_too if len(nested) > 1 else _no_target)

    if isinstance(nested, Mapping):
        conventions = _dict_conventions(nested, model, has_loss=workload.loss is not None)
    else:
        conventions = _tuple_conventions(nested, model)
    fitting = [replace(base, convention=convention) for convention in conventions if _binds(model, convention(nested))]
    if not fitting:
        if isinstance(nested, Mapping):
            raise InputError(
                f"The samples have the keys {', '.join(nested)}, "
                f"and the network's forward() takes {', '.join(_parameters(model))}."
            )
        return replace(base, convention=conventions[0])  # Calling it shows the user Python's own error.
    if len(fitting) == 1:
        return fitting[0]
    # A trial in eval mode changes nothing. But a detector takes its targets, and returns a loss, only in training.
    takes_target = any(key in _parameters(model) for key in TARGET_KEYS)
    with nullcontext() if takes_target else evaluating(model):
        return next((objective for objective in fitting if _gives_loss(objective, model, batch)), fitting[0])


def _tuple_conventions(batch: tuple[Any, ...], model: nn.Module) -> list[CallingConvention]:
    """Return the ways to call the network with a tuple, most likely first."""
    if len(batch) == 1:
        return [_no_target]
    if isinstance(batch[0], Mapping) and any(key in _parameters(model) for key in batch[0]):
        return [_first_as_keywords, _last_is_target, _pass_target_too]
    return [_last_is_target, _pass_target_too]


def _dict_conventions(batch: Mapping[str, Any], model: nn.Module, *, has_loss: bool) -> list[CallingConvention]:
    """Return the ways to call the network with a dictionary, most likely first."""
    parameters = _parameters(model)
    target_key = _target_key(batch)
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def is_passed(key: str) -> bool:
        is_for_the_loss = has_loss and key == target_key
        return key in parameters or (takes_any_keyword and not is_for_the_loss)

    keys = [key for key in batch if is_passed(key)]
    target_parameter = None
    if target_key and target_key not in parameters:
        target_parameter = next((name for name in TARGET_KEYS if name in parameters), None)
    by_keyword = partial(_pass_by_keyword, keys, target_parameter)
    if any(key != target_key for key in keys) and _binds(model, by_keyword(batch)):
        return [by_keyword]

    conventions: list[CallingConvention] = []
    input_keys = [key for key in batch if key != target_key]
    if len(input_keys) == 1 and "batch" not in parameters:
        conventions.append(partial(_pass_only_input, input_keys[0]))
        if target_key:
            conventions.append(partial(_pass_input_and_target, input_keys[0], target_key))
    return [*conventions, _pass_whole_dict]


def _last_is_target(batch: tuple[Any, ...]) -> NetworkCall:
    return NetworkCall(args=tuple(batch[:-1]), kwargs={}, target=batch[-1])


def _pass_target_too(batch: tuple[Any, ...]) -> NetworkCall:
    return NetworkCall(args=tuple(batch), kwargs={}, target=batch[-1], sees_target=True)


def _no_target(batch: tuple[Any, ...]) -> NetworkCall:
    return NetworkCall(args=tuple(batch), kwargs={})


def _first_as_keywords(batch: tuple[Any, ...]) -> NetworkCall:
    return NetworkCall(args=tuple(batch[1:-1]), kwargs=dict(batch[0]), target=batch[-1])


def _pass_by_keyword(keys: list[str], target_parameter: str | None, batch: Mapping[str, Any]) -> NetworkCall:
    """`target_parameter` is the network's name for the target if the data has another, as `labels` for `label`."""
    target_key = _target_key(batch)
    kwargs = {key: batch[key] for key in keys}
    if target_parameter and target_key:
        kwargs.pop(target_key, None)
        kwargs[target_parameter] = batch[target_key]
    sees_target = target_parameter is not None or target_key in keys
    return NetworkCall(args=(), kwargs=kwargs, target=_target(batch), sees_target=sees_target)


def _pass_only_input(input_key: str, batch: Mapping[str, Any]) -> NetworkCall:
    return NetworkCall(args=(batch[input_key],), kwargs={}, target=_target(batch))


def _pass_input_and_target(input_key: str, target_key: str, batch: Mapping[str, Any]) -> NetworkCall:
    return _pass_target_too((batch[input_key], batch[target_key]))


def _pass_whole_dict(batch: Mapping[str, Any]) -> NetworkCall:
    return NetworkCall(args=(batch,), kwargs={}, target=_target(batch), sees_target=True)


def _target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in batch), None)


def _target(batch: Mapping[str, Any]) -> Any:
    key = _target_key(batch)
    return None if key is None else batch[key]


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    function = getattr(function, "_orig_mod", function)  # The module inside torch.compile's wrapper.
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # A function written in C may have no signature.
        return inspect.signature(lambda *args: None)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return _signature(function).parameters


def _binds(function: Callable[..., Any], call: NetworkCall) -> bool:
    """Return whether the function's signature accepts these arguments."""
    try:
        _signature(function).bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def _loss_argument(loss: Callable[..., Tensor] | None) -> LossArgument:
    if loss is None:
        return "target"
    if not _binds(loss, NetworkCall(args=(None, None), kwargs={})):
        return "nothing"
    return "batch" if list(_parameters(loss))[1:2] == ["batch"] else "target"


def _gives_loss(objective: Objective, model: nn.Module, batch: Batch) -> bool:
    """Return whether the network runs this way, with an output that a loss can be computed from.

    The loss itself is not computed, because a label out of range would be a device-side assert on a GPU.
    """
    device = batch[0].device
    with add_weights(Snapshot(), [model]), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            output = objective.output(batch)
        except Exception as error:  # If no convention works, the first one is run again, and its error is shown.
            if is_device_failure(error):
                raise
            return False
    logits = find_logits(output, objective.call(batch).target)
    return objective.loss is not None or logits is not None or find_returned_loss(output) is not None
