"""Batches on the device, ready for the step."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ...device import ranks
from ...errors import InputError
from .samples import IGNORED_LABEL, Batch, Data, fit_images

_BATCHES_AHEAD = 3


@dataclass(frozen=True)
class Delivery:
    batch: Batch
    load_ms: float  # Spent reading it, beside the training.
    wait_ms: float  # Spent by the training, waiting for it.
    rest: Callable[[], None]  # Waits until the reader has ended what it began.


@dataclass(frozen=True)
class Feed:
    data: Data
    batch_size: int
    seed: int
    device: torch.device
    channels_last: bool = False
    target: int | None = None  # Which of a batch's tensors it is.
    outputs: int | None = None  # If set, labels must lie below it.

    def batches(self) -> Iterator[Batch]:
        """The same endless order on every call."""
        for indices in self._orders():
            yield self._prepare(self._upload(self._read(indices)))

    def streamed(self, steps: int) -> Generator[Delivery, None, None]:
        """`batches()`, read ahead on another thread and copied to a GPU on another stream."""
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def load(indices: Tensor) -> tuple[Batch, float]:
            started = time.perf_counter()
            batch = self._read(indices)
            if stream is not None:
                with torch.cuda.stream(stream):
                    batch = tuple((t.pin_memory() if t.is_cpu else t).to(self.device, non_blocking=True) for t in batch)
                stream.synchronize()
            return batch, (time.perf_counter() - started) * 1e3

        orders = islice(self._orders(), steps)
        with ThreadPoolExecutor(1, "feed") as reader:
            ahead: deque[Future[tuple[Batch, float]]] = deque()

            def rest() -> None:
                wait(ahead)

            for _ in range(steps):
                ahead.extend(reader.submit(load, order) for order in islice(orders, _BATCHES_AHEAD - len(ahead)))
                started = time.perf_counter()
                batch, load_ms = ahead.popleft().result()
                wait_ms = (time.perf_counter() - started) * 1e3
                if stream is not None:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                yield Delivery(self._prepare(batch), load_ms, wait_ms, rest)

    def held_out(self, limit: int) -> Iterator[Batch]:
        for indices in torch.arange(min(len(self.data.held_out), limit)).split(self.batch_size):
            if len(indices):
                yield self._prepare(self._upload(self.data.held_out.take(indices)))

    def _orders(self) -> Iterator[Tensor]:
        """A replay needs full batches, so what is left of one epoch starts the next batch.

        Each rank takes its share of the same batch.
        """
        generator = torch.Generator().manual_seed(self.seed)
        pending = torch.empty(0, dtype=torch.long)
        while True:
            while len(pending) < self.batch_size:
                pending = torch.cat([pending, torch.randperm(len(self.data.train), generator=generator)])
            yield pending[: self.batch_size].tensor_split(ranks.count())[ranks.own()]
            pending = pending[self.batch_size :]

    def _read(self, indices: Tensor) -> Batch:
        batch = self.data.train.take(indices)
        if self.outputs and self.target is not None and not (labels := batch[self.target]).is_floating_point():
            # On a GPU such a label is a device-side assert, which ends the process's use of it.
            wrong = labels[((labels < 0) | (labels >= self.outputs)) & (labels != IGNORED_LABEL)]
            if len(wrong):
                raise InputError(f"The data has label {int(wrong[0])}, and the network {self.outputs} outputs.")
        return batch

    def _upload(self, batch: Batch) -> Batch:
        return tuple(tensor.to(self.device) for tensor in batch)

    def _prepare(self, batch: Batch) -> Batch:
        inputs = list(batch)
        if self.data.fit_to:
            inputs[0] = fit_images(inputs[0], self.data.fit_to)
        if (self.data.zero, self.data.gain) != (0, 1):
            inputs[0] = (inputs[0] - self.data.zero) * self.data.gain
        return tuple(t.contiguous() if at == self.target else self._lay_out(t) for at, t in enumerate(inputs))

    def _lay_out(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.dim() == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.contiguous()
