"""The training step in ordinary PyTorch. Every schedule is a recording of this, and is checked against it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..device import ranks
from ..errors import InputError
from ..recording.origins import begin_pass
from ..recording.recorder import uncompiled
from ..recording.step import Pass, Step
from ..spec.settings import Settings
from ..tape.tape import LOSS_KEY, Key, Tape, Tensors
from .all_reduce import average_over_ranks
from .data.datasets import load_data
from .data.feed import Feed
from .data.samples import Batch
from .objective import class_scores, classification_loss
from .turns import Turn, make_turns
from .user_code import blaming_user
from .workload import Workload, detailed

MAX_HELD_OUT = 10_000
_LABEL_LOSSES = (classification_loss, functional.cross_entropy, functional.nll_loss)


class Trainer(Step):
    """Holds the model, its optimizers, and the input tensors that every step reads its batch from."""

    owns_device = True
    _compiling = staticmethod(uncompiled)

    def __init__(self, workload: Workload, settings: Settings, device: torch.device) -> None:
        self.device, self.precision, self.samples = device, settings.precision, settings.batch // ranks.count()
        workload = detailed(workload)
        self.notes = list(workload.notes)
        self._other_state: Tensors = {}
        self._loss = workload.loss or classification_loss
        self._turn_losses = [loss for _, loss in workload.turns]
        torch.manual_seed(settings.seed + ranks.own())  # Ranks share their batches' order, but not their masks.
        self.feed = Feed(workload.adapt_data(load_data(workload, settings)), settings.batch, settings.seed, device)
        self.notes += self.feed.data.warnings
        self.model = workload.model.to(device)
        if isinstance(self._loss, nn.Module):
            self._loss.to(device)
        with blaming_user(f"The network fails on a batch of shape {self._batch_shapes()}"):
            self._limit_labels(workload.label_limit)
            if self.precision == "bf16":
                self._try_channels_last()
            self.inputs = tuple(tensor.clone() for tensor in next(self.feed.batches()))
            self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            self.turns = make_turns(workload, settings, lambda *batch: self._loss(self.model(*batch[:-1]), batch[-1]))
            for tensor in self.state().values() if ranks.count() > 1 else ():
                torch.distributed.broadcast(tensor, 0)
            self._create_optimizer_state()

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape[1:]) for tensor in self.inputs[:-1])

    def batches(self) -> Iterator[Batch]:
        return self.feed.batches()

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        """Forward, loss, backward and one update, for each turn. The loss is the batch's mean, summed over turns."""
        losses = []
        try:
            for index, turn in enumerate(self.turns):
                losses.append(_take_pass(passes[index], turn) if passes else self._backward(turn, fragments))
                if ranks.active():
                    losses[-1] = average_over_ranks(losses[-1], turn.parameters)
                turn.optimizer.step()
            gradients = {Key("gradient", name): p.grad for name, p in self.parameters.items() if p.grad is not None}
            return {LOSS_KEY: sum(losses[1:], losses[0]), **gradients}
        finally:
            self._zero_grad()

    def record(self, fragments: int = 1) -> Tape:
        cut = f"The network fails on a batch cut into {fragments} fragments"
        with blaming_user(cut if fragments > 1 else "The step fails"):
            return super().record(fragments)

    def passes(self, fragments: int) -> list[Pass]:
        def one(turn: Turn) -> list[Tensor | None]:
            try:
                return [self._backward(turn, fragments), *(parameter.grad for parameter in turn.parameters)]
            finally:
                self._zero_grad()

        return [partial(one, turn) for turn in self.turns]

    def _backward(self, turn: Turn, fragments: int) -> Tensor:
        """Add up this rank's gradients, each fragment weighted by its size."""
        samples = self.feed.batch_size / ranks.count()
        pieces = zip(*(t.tensor_split(fragments) for t in self.inputs), strict=True) if fragments > 1 else [self.inputs]
        losses = []
        with self._compiling(), self._autocast():  # One region for all fragments, so that each weight is cast once.
            for fragment, piece in enumerate(pieces):
                begin_pass(fragment)
                loss = turn.loss(*piece)
                if len(piece[-1]) != samples:
                    loss = loss * (len(piece[-1]) / samples)
                with torch.autocast(self.device.type, enabled=False):
                    loss.backward(inputs=turn.parameters if len(self.turns) > 1 else None)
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
            parameter.grad = outputs.get(Key("gradient", name))
        for turn in self.turns:
            turn.optimizer.step()
        self._zero_grad()
        return True

    def accuracy(self) -> float | None:
        """The share of held-out samples classified rightly, or None if the task is not to classify."""
        right = total = 0
        for batch in self.feed.held_out(MAX_HELD_OUT):
            scores, labels = self._scores(batch), batch[-1]
            if scores is None or labels.is_floating_point() or labels.shape != scores.shape[:1]:
                return None
            right += int((scores.argmax(1) == labels).sum())
            total += len(labels)
        return right / total if total else None

    def state(self) -> Tensors:
        state = {Key("parameter", name): parameter.detach() for name, parameter in self.model.named_parameters()}
        state |= {Key("buffer", name): buffer for name, buffer in self.model.named_buffers()}
        for name, parameter in self.parameters.items():
            for turn in self.turns:
                for key, value in turn.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        state[Key("optimizer state", f"{name} {key}")] = value
        return state | self._other_state

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def _batch_shapes(self) -> str:
        return ", ".join(str(tuple(tensor.shape)) for tensor in next(self.feed.batches())[:-1])

    def _scores(self, batch: Batch) -> Tensor | None:
        self.model.eval()
        try:
            with torch.no_grad(), self._compiling(), self._autocast():
                for loss in self._turn_losses:
                    loss(*batch)
                return None if self._turn_losses else class_scores(self.model(*batch[:-1]))
        finally:
            self.model.train()

    def _limit_labels(self, known: int | None) -> None:
        scores = self._scores(next(self.feed.batches()))  # Lazy layers take their shapes here.
        takes_labels = self._loss in _LABEL_LOSSES or isinstance(self._loss, nn.CrossEntropyLoss | nn.NLLLoss)
        data, outputs = self.feed.data, scores.shape[1] if scores is not None and takes_labels else known
        if outputs is None:
            return
        if data.classes and data.classes > outputs:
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
            self._scores(next(self.feed.batches()))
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


def _take_pass(one: Pass, turn: Turn) -> Tensor:
    loss, *gradients = one()
    for parameter, gradient in zip(turn.parameters, gradients, strict=True):
        parameter.grad = gradient
    assert loss is not None
    return loss
