"""Deliver a data set's batches on the device, ready for the training step."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from ...device import ranks
from ...errors import InputError
from .samples import IGNORED_LABEL, Batch, Data, fit_images

_BATCHES_PREFETCHED = 3


@dataclass(frozen=True)
class Delivery:
    """A prefetched batch, and the time that it cost."""

    batch: Batch
    load_ms: float  # Spent reading it on the prefetch thread, while training went on.
    wait_ms: float  # Spent by the training thread, waiting for it.
    wait_until_idle: Callable[[], None]  # Blocks until the prefetch thread is idle.


@dataclass(frozen=True)
class Feed:
    """Draws shuffled batches from `data`, moves them to the device, and resizes and normalises their images."""

    data: Data
    batch_size: int
    seed: int
    device: torch.device
    channels_last: bool = False
    target: int | None = None  # The target's position among a batch's tensors.
    outputs: int | None = None  # If set, every label must be less than this.

    def batches(self) -> Iterator[Batch]:
        """Yield training batches without end, in the same order on every call."""
        for indices in self._batch_indices():
            yield self._prepare(self._to_device(self._read(indices)))

    def prefetched(self, steps: int) -> Generator[Delivery, None, None]:
        """Yield the first `steps` of `batches()`, prefetched on another thread and copied on another CUDA stream."""
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def load(indices: Tensor) -> tuple[Batch, float]:
            started = time.perf_counter()
            batch = self._read(indices)
            if stream is not None:
                with torch.cuda.stream(stream):
                    pinned = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in batch]
                    batch = tuple(tensor.to(self.device, non_blocking=True) for tensor in pinned)
                stream.synchronize()
            return batch, (time.perf_counter() - started) * 1e3

        remaining = islice(self._batch_indices(), steps)
        with ThreadPoolExecutor(max_workers=1, thread_name_prefix="feed") as reader:
            pending: deque[Future[tuple[Batch, float]]] = deque()

            def wait_until_idle() -> None:
                wait(pending)

            for _ in range(steps):
                for indices in islice(remaining, _BATCHES_PREFETCHED - len(pending)):
                    pending.append(reader.submit(load, indices))
                started = time.perf_counter()
                batch, load_ms = pending.popleft().result()
                wait_ms = (time.perf_counter() - started) * 1e3
                if stream is not None:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                yield Delivery(self._prepare(batch), load_ms, wait_ms, wait_until_idle)

    def held_out(self, limit: int) -> Iterator[Batch]:
        """Yield the first `limit` held-out samples in batches, the last of which may be smaller."""
        for indices in torch.arange(min(len(self.data.held_out), limit)).split(self.batch_size):
            if len(indices):
                yield self._prepare(self._to_device(self.data.held_out.take(indices)))

    def _batch_indices(self) -> Iterator[Tensor]:
        """Yield this rank's share of each batch's sample indices.

        A replay needs full batches, so the samples left over from one epoch start the next batch.
        """
        generator = torch.Generator().manual_seed(self.seed)
        pending = torch.empty(0, dtype=torch.long)
        while True:
            while len(pending) < self.batch_size:
                pending = torch.cat([pending, torch.randperm(len(self.data.train), generator=generator)])
            yield pending[: self.batch_size].tensor_split(ranks.world_size())[ranks.rank()]
            pending = pending[self.batch_size :]

    def _read(self, indices: Tensor) -> Batch:
        """Return a training batch on the host, after checking its labels."""
        batch = self.data.train.take(indices)
        if self.outputs and self.target is not None and not batch[self.target].is_floating_point():
            # On a GPU, a label out of range is a device-side assert, after which the process cannot use the GPU.
            labels = batch[self.target]
            invalid = labels[((labels < 0) | (labels >= self.outputs)) & (labels != IGNORED_LABEL)]
            if len(invalid):
                raise InputError(f"The data has label {int(invalid[0])}, and the network {self.outputs} outputs.")
        return batch

    def _to_device(self, batch: Batch) -> Batch:
        return tuple(tensor.to(self.device) for tensor in batch)

    @cached_property
    def _normalize(self) -> Callable[[Tensor], Tensor] | None:
        data = self.data
        if data.normalization is None or data.fit_to is None or data.pixel_range is None:
            return None
        return data.normalization.transform(data.fit_to, data.pixel_range, self.device)

    def _prepare(self, batch: Batch) -> Batch:
        """Resize and scale the images, and give each tensor its memory format."""
        tensors = list(batch)
        if self.data.fit_to:
            tensors[0] = fit_images(tensors[0], self.data.fit_to)
        if self._normalize is not None:
            tensors[0] = self._normalize(tensors[0])
        if self.data.zero != 0 or self.data.gain != 1:
            tensors[0] = (tensors[0] - self.data.zero) * self.data.gain
        for position, tensor in enumerate(tensors):
            channels_last = self.channels_last and tensor.dim() == 4 and position != self.target
            memory_format = torch.channels_last if channels_last else torch.contiguous_format
            tensors[position] = tensor.contiguous(memory_format=memory_format)
        return tuple(tensors)
