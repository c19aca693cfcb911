"""Fits a Workload's network and data to each other, before any training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..capture.recorder import uncompiled
from ..device import ranks
from ..errors import InputError
from ..spec.settings import DTYPE_NAMES, PRETRAINED, Settings
from .as_given import evaluating, start_training
from .data.datasets import load_data
from .data.feed import Feed
from .data.samples import Batch, Data
from .evaluation import Evaluation, evaluate
from .forms import objective_for
from .objective import find_logits, find_returned_loss
from .user_code import as_input_error
from .weights import load_weights
from .workload import DetailedWorkload

MAX_HELD_OUT = 10_000
BATCHES_PROBED = 4

_LABEL_LOSSES = (None, functional.cross_entropy, functional.nll_loss)
_LABEL_LOSS_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)


class PreparedWorkload:
    """A network on its device with its first weights, its batches, and each turn's loss as a function of a batch."""

    def __init__(self, workload: DetailedWorkload, settings: Settings, device: torch.device) -> None:
        self._workload = workload
        self._precision = settings.precision
        self._device = device
        self.modules = workload.modules()
        _load_first_weights(workload, settings)
        torch.manual_seed(settings.seed + ranks.rank())  # Ranks share the order of batches, but not dropout's masks.
        self.feed = Feed(_load_data(workload, settings), settings.batch, settings.seed, device)
        self.notes = [*workload.notes, *self.feed.data.warnings]
        require_rows(self.feed.data, settings.accumulate)
        for module in self.modules.values():
            start_training(module.to(device))
        first = next(self.feed.batches())
        self.failure_subject = f"The network fails on a batch of shape {describe_shapes(first[:-1] or first)}"
        with as_input_error(self.failure_subject):
            with uncompiled():
                self._objective = objective_for(workload, self.feed.data, first)
            self._turn_losses = [self._objective.bind_turn_loss(loss) for _, loss in workload.turns]
            self.feed = replace(self.feed, target=self._objective.target_position(first))
            self._inspect_output(first)
            if settings.precision != "fp32":
                self._try_channels_last()
        self.losses = self._turn_losses or [self._objective]

    def autocast(self) -> torch.autocast:
        if self._precision == "fp32":
            return torch.autocast(self._device.type, enabled=False)
        return torch.autocast(self._device.type, getattr(torch, DTYPE_NAMES[self._precision]))

    def evaluate(self) -> Evaluation:
        if self._turn_losses:
            return Evaluation()
        with self._evaluating(), as_input_error("The network fails on the held-out samples"):
            return evaluate(self._objective, self.feed.held_out(MAX_HELD_OUT), self.feed.outputs)

    def varying_shapes(self) -> str | None:
        """Return two different shapes among the first batches, in words, or None if all are the same."""
        if self.feed.data.fixed_shapes:
            return None
        first, *others = map(describe_shapes, islice(self.feed.batches(), BATCHES_PROBED))
        return next((f"{first}, then {other}" for other in others if other != first), None)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with evaluating(*self.modules.values()), torch.no_grad(), uncompiled(), self.autocast():
            yield

    def _first_output(self) -> Any:
        batch = next(self.feed.batches())
        with self._evaluating():
            for loss in self._turn_losses:
                loss(*batch)
            return None if self._turn_losses else self._objective.output(batch)

    def _inspect_output(self, batch: Batch) -> None:
        """Learn how many classes the labels may have, and note what goes unused. Lazy layers get their shapes here."""
        loss = self._workload.loss
        self._limit_labels(self._workload.label_limit)  # A network that is given the labels would fault on a GPU.
        output = self._first_output()
        call = self._objective.call(batch)
        logits = find_logits(output, call.target)
        returns_loss = loss is None and find_returned_loss(output) is not None
        trains_on_own_loss = returns_loss and self._objective.uses_returned_loss(output, call)
        takes_labels = loss in _LABEL_LOSSES or isinstance(loss, _LABEL_LOSS_MODULES)
        if logits is not None and takes_labels and not trains_on_own_loss:
            self._limit_labels(logits.shape[1])
        if returns_loss and not trains_on_own_loss:
            self.notes.append(
                "The loss is cross-entropy on the network's first output. The number that it also returns is left "
                "out; to train on that, give the Workload a loss."
            )
        if unused := self._objective.unused_keys(batch):
            self.notes.append(f"The network's forward() does not take {', '.join(unused)}, which the samples have.")
        if not any(module.training for module in self._workload.model.modules()):
            self.notes.append("The network trains in eval mode, as it was given. For dropout, call its train() first.")

    def _limit_labels(self, outputs: int | None) -> None:
        data = self.feed.data
        if outputs and data.classes and data.classes > outputs:
            raise InputError(
                f"The data ({data.name}) has {data.classes} classes, but the network has {outputs} outputs. "
                "Give it more outputs, or choose other data, such as synthetic."
            )
        self.feed = replace(self.feed, outputs=outputs)

    def _try_channels_last(self) -> None:
        self._use_memory_format(torch.channels_last)
        try:
            self._first_output()
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):  # PyTorch has no exception class for this.
                raise
            self._use_memory_format(torch.contiguous_format)
            self.notes.append("Channels-last is off: the network calls .view() where it needs .reshape().")

    def _use_memory_format(self, memory_format: torch.memory_format) -> None:
        self.feed = replace(self.feed, channels_last=memory_format == torch.channels_last)
        for parameter in self._workload.model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=memory_format)


def require_rows(data: Data, pieces: int) -> None:
    if pieces > 1 and not data.splittable:
        raise InputError(
            "The batch cannot be cut: the DataLoader's collate_fn does not give each sample a row of each tensor."
        )


def describe_shapes(batch: Sequence[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in batch)


def _load_first_weights(workload: DetailedWorkload, settings: Settings) -> None:
    if settings.weights == PRETRAINED and not workload.pretrained:
        raise InputError(f"Only torchvision:, timm: and hf: networks have {PRETRAINED} weights. Give a file instead.")
    if settings.weights not in (None, PRETRAINED):
        load_weights(workload.model, str(settings.weights))


def _load_data(workload: DetailedWorkload, settings: Settings) -> Data:
    return workload.read_data(settings) if workload.read_data else workload.adapt_data(load_data(workload, settings))
