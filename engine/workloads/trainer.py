"""The training step in ordinary PyTorch. Every schedule is a recording of this, and is checked against it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..device import ranks
from ..errors import InputError
from ..recording.origins import begin_pass
from ..recording.snapshot import Snapshot, restore_snapshot, take_snapshot
from ..spec.settings import Settings
from ..tape.tape import Tape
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


class Trainer:
    """Holds the model, its optimizers, and the input tensors that every step reads its batch from."""

    def __init__(self, workload: Workload, settings: Settings, device: torch.device) -> None:
        self.device = device
        workload = detailed(workload)
        self.notes = list(workload.notes)
        self.fused_tapes: dict[int, Tape | str] = {}  # By fragments: the step as compiled, or why it could not be.
        self._bf16 = settings.precision == "bf16"
        self._loss = workload.loss or classification_loss
        self._turn_losses = [loss for _, loss in workload.turns]
        torch.manual_seed(settings.seed + ranks.own())  # Ranks share their batches' order, but not their masks.
        self.feed = Feed(workload.adapt_data(load_data(workload, settings)), settings.batch, settings.seed, device)
        self.model = workload.model.to(device)
        if isinstance(self._loss, nn.Module):
            self._loss.to(device)
        with blaming_user(f"The network fails on a batch of shape {self._batch_shapes()}"):
            self._limit_labels(workload.label_limit)
            if self._bf16:
                self._try_channels_last()
            self.inputs = tuple(tensor.clone() for tensor in next(self.feed.batches()))
            self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            self.turns = make_turns(workload, settings, lambda *batch: self._loss(self.model(*batch[:-1]), batch[-1]))
            for tensor in self.state().values() if ranks.count() > 1 else ():
                torch.distributed.broadcast(tensor, 0)
            self._create_optimizer_state()
        self.start = self.snapshot(torch.device("cpu"))

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape[1:]) for tensor in self.inputs[:-1])

    def load(self, batch: Batch) -> None:
        for static, tensor in zip(self.inputs, batch, strict=True):
            if static.shape != tensor.shape:
                raise InputError(f"Batches must keep one shape: got {tuple(static.shape)}, then {tuple(tensor.shape)}.")
            static.copy_(tensor)

    def step(self, fragments: int = 1, backward: Callable[[Turn, int], Tensor] | None = None) -> Tensor:
        """Forward, loss, backward and one update, for each turn. Gives the batch's mean loss, summed over turns."""
        self.zero_grad()
        losses = []
        for turn in self.turns:
            losses.append((backward or self.backward)(turn, fragments))
            if ranks.active():
                losses[-1] = average_over_ranks(losses[-1], turn.parameters)
            turn.optimizer.step()
        return sum(losses[1:], losses[0])

    def backward(self, turn: Turn, fragments: int) -> Tensor:
        """Add up this rank's gradients, each fragment weighted by its size."""
        samples = self.feed.batch_size / ranks.count()
        pieces = zip(*(t.tensor_split(fragments) for t in self.inputs), strict=True) if fragments > 1 else [self.inputs]
        losses = []
        with self._autocast():  # One region for all fragments, so that each weight is cast once.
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
        twin.turns = [replace(turn, loss=change(turn.loss)) for turn in self.turns]
        return twin

    def zero_grad(self) -> None:
        for turn in self.turns:
            turn.optimizer.zero_grad()

    def named(self, outputs: Sequence[Tensor | None]) -> dict[tuple[str, str], Tensor]:
        """An executor's outputs, by kind and name."""
        keys = [("loss", "loss"), *(("gradient", name) for name in self.parameters)]
        return {key: tensor for key, tensor in zip(keys, outputs, strict=True) if tensor is not None}

    def update_with(self, outcome: Mapping[tuple[str, str], Tensor]) -> bool:
        """Step the optimizers on the gradients among these."""
        for name, parameter in self.parameters.items():
            parameter.grad = outcome.get(("gradient", name))
        for turn in self.turns:
            turn.optimizer.step()
        self.zero_grad()
        return True

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.parameters.values()]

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

    def state(self) -> dict[tuple[str, str], Tensor]:
        """Every tensor that a step may change, by kind and name."""
        state = {("parameter", name): parameter.detach() for name, parameter in self.model.named_parameters()}
        state |= {("buffer", name): buffer for name, buffer in self.model.named_buffers()}
        for name, parameter in self.parameters.items():
            for turn in self.turns:
                for key, value in turn.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        state["optimizer state", f"{name} {key}"] = value
        return state

    def snapshot(self, keep_on: torch.device | None = None) -> Snapshot:
        return take_snapshot(self.state(), self.device, keep_on)

    def restore(self, snapshot: Snapshot) -> None:
        restore_snapshot(self.state(), snapshot, self.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16)

    def _batch_shapes(self) -> str:
        return ", ".join(str(tuple(tensor.shape)) for tensor in next(self.feed.batches())[:-1])

    def _scores(self, batch: Batch) -> Tensor | None:
        self.model.eval()
        try:
            with torch.no_grad(), self._autocast():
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
        before = self.snapshot()
        self.step()
        self.zero_grad()
        self.restore(before)
