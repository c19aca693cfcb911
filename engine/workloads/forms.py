"""How a batch reaches the network and the loss. The batch's form and the network's signature decide.

(x, y)                      model(x)                  loss(output, y)
(x, y)                      model(x, y)               if the network needs y to give its own loss
(x,)                        model(x)                  loss(output), or loss(output, x)
{"ids": …, "labels": …}     model(ids=…)              loss(output, labels); the network gets them too if it asks
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..device.hardware import is_out_of_memory
from ..errors import InputError
from .as_given import evaluating, weights_put_back
from .data.samples import Batch, Data
from .objective import class_scores, classification_loss, own_loss
from .workload import DetailedWorkload

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    sees_target: bool = False  # The network gets it too.


Form = Callable[[Any], Call]  # Of a batch, nested as its samples are.


@dataclass(frozen=True)
class Objective:
    """The loss as a function of a batch's tensors."""

    network: Callable[..., Any]
    data: Data
    form: Form
    loss: Callable[..., Tensor] | None = None
    loss_takes: str = "target"  # After the output: the target, the batch, or nothing.

    def __call__(self, *batch: Tensor) -> Tensor:
        return self.loss_of(self.output(batch), batch)

    def call(self, batch: tuple[Any, ...]) -> Call:
        return self.form(self.data.nested(batch))

    def through(self, turn_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A turn's loss takes the whole sample, in place of the network."""
        return lambda *batch: turn_loss(*self.call(batch).args)

    def output(self, batch: Batch) -> Any:
        call = self.call(batch)
        return self.network(*call.args, **call.kwargs)

    def loss_of(self, output: Any, batch: Batch) -> Tensor:
        call = self.call(batch)
        if self.loss is None:
            own = own_loss(output) if self.trusts_own_loss(output, call) else None
            return classification_loss(output, call.target) if own is None else own
        if self.loss_takes == "nothing":
            return self.loss(output)
        if self.loss_takes == "target" and call.target is not None:
            return self.loss(output, call.target)
        whole = self.data.nested(batch)
        return self.loss(output, whole[0] if isinstance(whole, tuple) and len(whole) == 1 else whole)

    @staticmethod
    def trusts_own_loss(output: Any, call: Call) -> bool:
        """A number beside class scores cannot be the whole loss, if the network never saw the labels."""
        return call.sees_target or class_scores(output, call.target) is None

    def target_position(self, batch: Batch) -> int | None:
        """Which of the batch's tensors is the target, if one alone is."""
        target = self.call(tuple(range(len(batch)))).target
        return target if isinstance(target, int) else None

    def unused_keys(self, batch: Batch) -> list[str]:
        """A dictionary's entries that reach neither the network nor the loss."""
        whole, call = self.data.nested(batch), self.call(batch)
        gets_all = self.loss and (self.loss_takes == "batch" or (self.loss_takes == "target" and call.target is None))
        if gets_all or not isinstance(whole, Mapping) or not call.kwargs:
            return []
        return [key for key in whole if key not in call.kwargs and key != _target_key(whole)]


def objective_for(workload: DetailedWorkload, data: Data, batch: Batch) -> Objective:
    """Where the signature allows several forms, the first that gives a loss on this batch."""
    model, whole = workload.model, data.nested(batch)
    if workload.call:
        return Objective(partial(workload.call, model), data, _with_target)
    first = Objective(model, data, _target_last, workload.loss, _second_argument(workload.loss))
    if workload.turns:
        form = _whole_sample if isinstance(whole, Mapping) else _with_target if len(whole) > 1 else _no_target
        return replace(first, form=form)
    forms = list(_forms(whole, model, has_loss=workload.loss is not None))
    fitting = [replace(first, form=form) for form in forms if _binds(model, form(whole))]
    if not fitting and isinstance(whole, Mapping):
        takes = ", ".join(_parameters(model))
        raise InputError(f"The samples have the keys {', '.join(whole)}, and the network's forward() takes {takes}.")
    usual = fitting[0] if fitting else replace(first, form=forms[0])
    if len(fitting) < 2:
        return usual
    # A trial in eval mode changes nothing. But a detector wants its targets, and gives a loss, only in training.
    with nullcontext() if set(TARGET_KEYS) & set(_parameters(model)) else evaluating(model):
        return next((one for one in fitting if _gives_loss(one, model, batch)), usual)


def _forms(whole: Any, model: nn.Module, *, has_loss: bool) -> Iterator[Form]:
    if not isinstance(whole, Mapping):
        if len(whole) > 1 and isinstance(whole[0], Mapping) and set(whole[0]) & set(_parameters(model)):
            yield lambda sample: Call(tuple(sample[1:-1]), dict(sample[0]), sample[-1])
        yield from (_target_last, _with_target) if len(whole) > 1 else (_no_target,)
        return
    parameters, target = _parameters(model), _target_key(whole)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    keys = [key for key in whole if key in parameters or (takes_any and (key != target or not has_loss))]
    inputs = [key for key in whole if key != target]
    renamed = next((name for name in TARGET_KEYS if name in parameters and target and target not in parameters), None)
    if set(keys) - {target} and _binds(model, _by_name(keys, renamed, whole)):
        yield partial(_by_name, keys, renamed)
        return
    if len(inputs) == 1 and "batch" not in parameters:
        yield lambda sample: Call((sample[inputs[0]],), {}, sample.get(target))
        if target:
            yield lambda sample: Call((sample[inputs[0]], sample[target]), {}, sample[target], sees_target=True)
    yield _whole_sample


def _target_last(sample: tuple[Any, ...]) -> Call:
    return Call(tuple(sample[:-1]), {}, sample[-1])


def _with_target(sample: tuple[Any, ...]) -> Call:
    return Call(tuple(sample), {}, sample[-1], sees_target=True)


def _no_target(sample: tuple[Any, ...]) -> Call:
    return Call(tuple(sample), {})


def _by_name(keys: list[str], target_as: str | None, sample: Mapping[str, Any]) -> Call:
    """`target_as` is the network's name for the target, if the data has another: `labels` for `label`."""
    target = _target_key(sample)
    kwargs = {key: sample[key] for key in keys if not (target_as and key == target)}
    if target_as and target:
        kwargs[target_as] = sample[target]
    return Call((), kwargs, sample[target] if target else None, sees_target=bool(target_as) or target in keys)


def _whole_sample(sample: Mapping[str, Any]) -> Call:
    target = _target_key(sample)
    return Call((sample,), {}, sample[target] if target else None, sees_target=True)


def _target_key(sample: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in sample), None)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    function = getattr(function, "_orig_mod", function)  # Beneath torch.compile.
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # Compiled code tells nothing.
        return inspect.signature(lambda *args: None)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return _signature(function).parameters


def _binds(function: Callable[..., Any], call: Call) -> bool:
    try:
        _signature(function).bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def _second_argument(loss: Callable[..., Tensor] | None) -> str:
    if loss is not None and not _binds(loss, Call((None, None), {})):
        return "nothing"
    return "batch" if loss is not None and list(_parameters(loss))[1:2] == ["batch"] else "target"


def _gives_loss(objective: Objective, model: nn.Module, batch: Batch) -> bool:
    """The loss is not computed: on a GPU, a label out of range would be a fault."""
    device = batch[0].device
    with weights_put_back(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            output = objective.output(batch)
        except Exception as error:  # If no form works, the first is run again, and its error shown.
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            return False
    scores = class_scores(output, objective.call(batch).target)
    return objective.loss is not None or scores is not None or own_loss(output) is not None
