"""The training step in ordinary PyTorch. Every schedule is a recording of this, and is checked against it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..capture.origins import begin_pass
from ..capture.recorder import uncompiled
from ..capture.step import Pass, Step
from ..device import ranks
from ..errors import InputError, TapeError
from ..spec.settings import DTYPE_NAMES, PRETRAINED, Settings
from ..tape.tape import LOSS_KEY, Key, Tape, Tensors
from .all_reduce import average_over_ranks, require_same_gradients
from .as_given import evaluating, start_training
from .data.datasets import load_data
from .data.feed import Feed
from .data.samples import Batch, Data
from .evaluation import Evaluation, evaluate
from .forms import objective_for
from .loss_scale import LossScale
from .objective import class_scores, own_loss
from .turns import Turn, make_turns
from .user_code import blaming_user
from .weights import load_weights
from .workload import DetailedWorkload, Workload, detailed

MAX_HELD_OUT = 10_000
_LABEL_LOSSES = (None, functional.cross_entropy, functional.nll_loss)
_LABEL_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)
_BATCHES_PROBED = 4  # The recording takes two, and the check the next two.
_LEAST_SCALE, _SCALE_HEADROOM = 2.0**-8, 4
_FIXED_SHAPES = "Pad each batch to one fixed shape."


class Trainer(Step):
    """Holds the model, its optimizers, and the input tensors that every step reads its batch from."""

    owns_device = True
    reads_batch = True  # Until its first step shows otherwise.
    _compiling = staticmethod(uncompiled)

    def __init__(self, workload: Workload, settings: Settings, device: torch.device) -> None:
        self.device, self.precision, self.micro_batches = device, settings.precision, settings.accumulate
        workload = detailed(workload)
        self.model, self._modules = workload.model, workload.modules()
        self._own_losses = workload.loss, *(loss for _, loss in workload.turns)
        self._other_state: Tensors = {}
        _load_first_weights(workload, settings)
        torch.manual_seed(settings.seed + ranks.own())  # Ranks share their batches' order, but not their masks.
        self.feed = Feed(_data_of(workload, settings), settings.batch, settings.seed, device)
        self.notes = [*workload.notes, *self.feed.data.warnings]
        self.samples = settings.batch // ranks.count() if self.feed.data.in_rows else None
        self._require_rows(self.micro_batches)
        for module in self._modules.values():
            start_training(module.to(device))
        first = next(self.feed.batches())
        with blaming_user(f"The network fails on a batch of shape {_shapes(first[:-1] or first)}"):
            with uncompiled():
                self._objective = objective_for(workload, self.feed.data, first)
            self._turn_losses = [self._objective.through(loss) for _, loss in workload.turns]
            self.feed = replace(self.feed, target=self._objective.target_position(first))
            self._look_at_output(workload, first)
            if self.precision != "fp32":
                self._try_channels_last()
            self.inputs = tuple(tensor.clone() for tensor in next(self.feed.batches()))
            self._other_shapes = self._find_other_shapes()
            self.parameters = {name: p for name, p in self._named(nn.Module.named_parameters) if p.requires_grad}
            self.turns = make_turns(workload, settings, self._turn_losses or [self._objective])
            self._scale = LossScale(device, enabled=self.precision == "fp16")
            for tensor in self.state().values() if ranks.count() > 1 else ():
                torch.distributed.broadcast(tensor, 0)
            self._create_optimizer_state()
            self._settle_loss_scale()

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        target = self.feed.target
        return tuple(tuple(tensor.shape[1:]) for at, tensor in enumerate(self.inputs) if at != target)

    def batches(self) -> Iterator[Batch]:
        return self.feed.batches()

    def roots(self) -> dict[str, object]:
        return super().roots() | {"loss": self._own_losses}

    def load(self, batch: Sequence[Tensor]) -> None:
        if self._other_shapes:  # Only eager runs such a step, and it needs no fixed addresses.
            self.inputs = tuple(tensor.clone() for tensor in batch)
        elif [tensor.shape for tensor in batch] != [tensor.shape for tensor in self.inputs]:
            shapes = f"{_shapes(self.inputs)}, then {_shapes(batch)}"
            raise InputError(f"Batches must keep one shape: got {shapes}. {_FIXED_SHAPES}")
        else:
            super().load(batch)

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        """Forward, loss, backward and one update, for each turn. The loss is the batch's mean, summed over turns."""
        losses = []
        try:
            for index, turn in enumerate(self.turns):
                losses.append(_take_pass(passes[index], turn) if passes else self._backward(turn, fragments))
                if ranks.count() > 1 and self.reads_batch:
                    require_same_gradients(turn.parameters)
                if ranks.active():
                    losses[-1] = average_over_ranks(losses[-1], turn.parameters)
                self._scale.step(turn.optimizer)
            self._scale.adjust()
            gradients = {Key("gradient", name): p.grad for name, p in self.parameters.items() if p.grad is not None}
            return {LOSS_KEY: sum(losses[1:], losses[0]), **gradients}
        finally:
            self._zero_grad()

    def record(self, fragments: int = 1) -> Tape:
        if self._other_shapes:
            raise TapeError(
                f"Cannot replay the step: its batches change shape ({self._other_shapes}), "
                f"and a replay is for one shape. {_FIXED_SHAPES}"
            )
        self._require_rows(fragments)
        cut = f"The network fails on a batch cut into {fragments} fragments"
        with blaming_user(cut if fragments > 1 else "The step fails"):
            return replace(super().record(fragments), drops_gradients=True)

    def passes(self, fragments: int) -> list[Pass]:
        def one(turn: Turn) -> list[Tensor | None]:
            try:
                return [self._backward(turn, fragments), *(parameter.grad for parameter in turn.parameters)]
            finally:
                self._zero_grad()

        return [partial(one, turn) for turn in self.turns]

    def _backward(self, turn: Turn, fragments: int) -> Tensor:
        """Add up this rank's gradients, each micro-batch or fragment weighted by its size."""
        count, batch = self.micro_batches * fragments, self.feed.batch_size
        pieces = zip(*(t.tensor_split(count) for t in self.inputs), strict=True) if count > 1 else [self.inputs]
        own, losses = _share(batch, ranks.count(), ranks.own()), []
        with self._compiling(), self._autocast():  # One region for all pieces, so that each weight is cast once.
            for fragment, piece in enumerate(pieces):
                begin_pass(fragment)
                loss = turn.loss(*piece)
                if (size := _share(own, count, fragment)) != batch / ranks.count():
                    loss = loss * (size / (batch / ranks.count()))
                with torch.autocast(self.device.type, enabled=False):
                    self._scale.scaled(loss).backward(inputs=turn.parameters if len(self.turns) > 1 else None)
                losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def with_losses(self, change: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> "Trainer":
        """The same weights, optimizers and batch, with each turn's loss passed through `change`."""
        twin = copy.copy(self)
        twin._compiling = nullcontext
        twin.turns = [replace(turn, loss=change(turn.loss)) for turn in self.turns]
        return twin

    def _zero_grad(self) -> None:
        for turn in self.turns:
            turn.optimizer.zero_grad()

    def update_with(self, outputs: Tensors) -> bool:
        for name, parameter in self.parameters.items():
            gradient = outputs.get(Key("gradient", name))
            parameter.grad = None if gradient is None else self._scale.scaled(gradient.to(parameter.dtype))
        for turn in self.turns:
            self._scale.step(turn.optimizer)
        self._scale.adjust()
        self._zero_grad()
        return True

    def evaluate(self) -> Evaluation:
        if self._turn_losses:
            return Evaluation()
        with self._evaluating(), blaming_user("The network fails on the held-out samples"):
            return evaluate(self._objective, self.feed.held_out(MAX_HELD_OUT), self.feed.outputs)

    def state(self) -> Tensors:
        state = {Key("parameter", name): p.detach() for name, p in self._named(nn.Module.named_parameters)}
        state |= {Key("buffer", name): buffer for name, buffer in self._named(nn.Module.named_buffers)}
        for name, parameter in self.parameters.items():
            for turn in self.turns:
                for key, value in turn.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        state[Key("optimizer state", f"{name} {key}")] = value
        return state | self._scale.state | self._other_state

    def _named(self, members: Callable[..., Iterator[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
        """The model's parameters or buffers, then those that its losses alone have."""
        named: dict[int, tuple[str, Any]] = {}
        for prefix, module in self._modules.items():
            for name, tensor in members(module, prefix):
                named.setdefault(id(tensor), (name, tensor))
        return iter(named.values())

    def _autocast(self) -> torch.autocast:
        on = self.precision != "fp32"
        return torch.autocast(self.device.type, getattr(torch, DTYPE_NAMES[self.precision]) if on else None, on)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with evaluating(*self._modules.values()), torch.no_grad(), self._compiling(), self._autocast():
            yield

    def _output(self, batch: Batch) -> Any:
        with self._evaluating():
            for loss in self._turn_losses:
                loss(*batch)
            return None if self._turn_losses else self._objective.output(batch)

    def _require_rows(self, pieces: int) -> None:
        if pieces > 1 and self.samples is None:
            raise InputError(
                "The batch cannot be cut: the DataLoader's collate_fn does not give each sample a row of each tensor."
            )

    def _find_other_shapes(self) -> str | None:
        probed = () if self.feed.data.one_shape else islice(self.feed.batches(), 1, _BATCHES_PROBED)
        first = _shapes(self.inputs)
        return next((f"{first}, then {_shapes(batch)}" for batch in probed if _shapes(batch) != first), None)

    def _look_at_output(self, workload: DetailedWorkload, batch: Batch) -> None:
        """Learn how many classes the labels may have, and note what is left unused. Lazy layers get shapes here."""
        data, loss, outputs = self.feed.data, workload.loss, workload.label_limit
        self._limit_labels(data, outputs)  # A network that is given the labels would fault on a GPU.
        output, call = self._output(next(self.feed.batches())), self._objective.call(batch)
        scores, own = class_scores(output, call.target), own_loss(output)
        uses_own = loss is None and own is not None and self._objective.trusts_own_loss(output, call)
        if scores is not None and not uses_own and (loss in _LABEL_LOSSES or isinstance(loss, _LABEL_MODULES)):
            self._limit_labels(data, scores.shape[1])
        if loss is None and own is not None and not uses_own:
            self.notes.append(
                "The loss is cross-entropy on the network's first output. The number that it also returns is left "
                "out; to train on that, give the Workload a loss."
            )
        if unused := self._objective.unused_keys(batch):
            self.notes.append(f"The network's forward() does not take {', '.join(unused)}, which the samples have.")
        if not any(module.training for module in self.model.modules()):
            self.notes.append("The network trains in eval mode, as it was given. For dropout, call its train() first.")

    def _limit_labels(self, data: Data, outputs: int | None) -> None:
        if outputs and data.classes and data.classes > outputs:
            raise InputError(
                f"The data ({data.name}) has {data.classes} classes, but the network has {outputs} outputs. "
                "Give it more outputs, or choose other data, such as synthetic."
            )
        self.feed = replace(self.feed, outputs=outputs)

    def _try_channels_last(self) -> None:
        contiguous = self.feed
        self._lay_out_weights(torch.channels_last)
        self.feed = replace(self.feed, channels_last=True)
        try:
            self._output(next(self.feed.batches()))
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            self._lay_out_weights(torch.contiguous_format)
            self.feed = contiguous
            self.notes.append("Channels-last is off: the network calls .view() where it needs .reshape().")

    def _lay_out_weights(self, layout: torch.memory_format) -> None:
        for parameter in self.model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=layout)

    def _create_optimizer_state(self) -> None:
        """A first step differs from later ones, as it creates the state. Zeroed state acts as none."""
        self._zero_grad()
        with self.preserved():
            self._other_state = self.find_other_state()

    def _settle_loss_scale(self) -> None:
        """Start well below where the first batches overflow. A skipped update would leave the check nothing to see."""
        if (factor := self._scale.factor) is None:
            return
        for batch in islice(self.batches(), _BATCHES_PROBED):
            self.load(batch)
            while float(factor) > _LEAST_SCALE:
                with self.preserved():
                    self.run()
                    after = float(factor)
                if after >= float(factor):
                    break
                factor.fill_(after)
        factor.div_(_SCALE_HEADROOM)


def _load_first_weights(workload: DetailedWorkload, settings: Settings) -> None:
    if settings.weights == PRETRAINED and not workload.pretrained:
        raise InputError(f"Only torchvision:, timm: and hf: networks have {PRETRAINED} weights. Give a file instead.")
    if settings.weights not in (None, PRETRAINED):
        load_weights(workload.model, str(settings.weights))


def _data_of(workload: DetailedWorkload, settings: Settings) -> Data:
    return workload.read_data(settings) if workload.read_data else workload.adapt_data(load_data(workload, settings))


def _shapes(batch: Sequence[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in batch)


def _share(total: int, pieces: int, index: int) -> int:
    """The length of one of `tensor_split`'s pieces."""
    return total // pieces + (index < total % pieces)


def _take_pass(one: Pass, turn: Turn) -> Tensor:
    loss, *gradients = one()
    for parameter, gradient in zip(turn.parameters, gradients, strict=True):
        parameter.grad = gradient
    assert loss is not None
    return loss
