"""CUDA streams that only Lanework uses, and graph capture on them.

cuBLAS has one workspace for each stream, and a graph keeps the bare address of the workspaces that it used. On torch
2.14, resetting or deleting a graph frees the workspace of the stream that its capture began on, even if other graphs
use it (PyTorch issue 193402). Two rules keep every graph safe, both the user's and Lanework's:

1. No stream comes from `torch.cuda.Stream()`, which hands the same 32 streams to all callers in turn.
2. Every capture begins on `capture_stream`, and no operation runs there, so it has no workspace to free.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import RLock
from typing import Any

import torch

from ..errors import UnavailableError
from .cuda_driver import Driver
from .garbage import no_collections

_log = logging.getLogger(__name__)
_capture_lock = RLock()  # A stream can be in only one capture at a time.


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which every capture begins. Run no operation on it: `capturing` sees to that."""
    return _cached_stream(_index_of(device), "capture", 0)


def work_stream(device: torch.device, number: int = 0, *, priority: int = 0) -> torch.cuda.Stream:
    """Return a private stream to run operations on, inside or outside a capture. CUDA runs lower priorities first.

    The same arguments give the same stream, because cuBLAS keeps a workspace for each stream that it has seen.
    """
    return _cached_stream(_index_of(device), number, priority)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, device: torch.device, *, pool: Any = None) -> Iterator[None]:
    """Capture the block into `graph`. Within the block, the current stream is `work_stream(device)`.

    No garbage is collected meanwhile. It may hold a dropped model's CUDA graph, and freeing that would end the capture.
    """
    origin = capture_stream(device)
    work = work_stream(device)
    with _capture_lock, no_collections, torch.cuda.stream(origin):
        torch.cuda.synchronize(device)
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work.wait_stream(origin)
            try:
                with torch.cuda.stream(work):
                    yield
            finally:
                with suppress(RuntimeError):  # Only a broken capture refuses, and capture_end reports that.
                    origin.wait_stream(work)
        except BaseException:
            with suppress(RuntimeError):  # Ending a broken capture fails too, and that error would hide the cause.
                graph.capture_end()
            raise
        graph.capture_end()
        # capture_begin zeroes the random offset of all graphs on this stream, which must not overtake a replay's own.
        torch.cuda.synchronize(device)


@contextmanager
def allocating_apart(device: torch.device) -> Iterator[None]:
    """Keep the tensors that the block makes out of the memory that a step has left cached. Use it for long-lived ones.

    The allocator caches memory for each stream. Otherwise a small tensor could land in a large segment that had held
    activations, and keep all of that segment from a CUDA graph.
    """
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(_cached_stream(_index_of(device), "long-lived", 0)):
        yield
    torch.cuda.synchronize(device)


def is_capturing() -> bool:
    """Return whether this thread's current stream is being captured. It never initialises CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@cache
def _cached_stream(device_index: int, name: str | int, priority: int) -> torch.cuda.Stream:
    """Create the stream with this name. It is never destroyed, because cached memory and workspaces belong to it."""
    try:
        return _create_stream(device_index, priority)
    except UnavailableError as error:
        # ROCm has no CUDA driver. PyTorch has a pool for each priority, so rule 2 at least can be kept.
        _log.info("Taking a stream from PyTorch's shared pool: %s", error)
        return torch.cuda.Stream(device_index, priority=0 if name == "capture" else min(priority, -1))


def _create_stream(device_index: int, priority: int) -> torch.cuda.Stream:
    driver = Driver("create a stream")
    torch.cuda.init()
    (device,) = driver.call("cuDeviceGet", device_index)
    (context,) = driver.call("cuDevicePrimaryCtxRetain", device)  # PyTorch's; this thread may not have used it yet.
    driver.call("cuCtxPushCurrent", context)
    try:
        # Capturing on a blocking stream would make other threads' work on the default stream fail.
        flags = driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        (stream,) = driver.call("cuStreamCreateWithPriority", flags, priority)
    finally:
        driver.call("cuCtxPopCurrent")
    return torch.cuda.ExternalStream(int(stream), device_index)
