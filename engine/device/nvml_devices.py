"""Finding cards in NVML, which sees them whether or not PyTorch can use them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class SeenCard:
    name: str
    driver: str
    newest_cuda: tuple[int, int]  # That the driver supports.


@dataclass(frozen=True)
class Handle:
    device: Any
    whole_card: Any = None  # Only if `device` is a MIG slice.


def first_card() -> SeenCard | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if pynvml.nvmlDeviceGetCount():
                name, cuda = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)), _driver_cuda()
                return SeenCard(name, pynvml.nvmlSystemGetDriverVersion(), cuda)
        finally:
            pynvml.nvmlShutdown()
    return None


def find(uuid: str) -> Handle:
    """CUDA and NVML number the devices differently, but agree on the UUID. NVML must have been started.

    CUDA's has no prefix, so it does not say whether it is a card's or a MIG slice's.
    """
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    try:
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare}")
    except pynvml.NVMLError:
        piece = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare}")
        return Handle(piece, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(piece))
    slices = list(_slices(card))  # Some drivers give a slice its card's UUID.
    ours = slices if len(slices) < 2 else [piece for piece in slices if _runs_this_process(piece)]
    if slices and not ours:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return Handle(ours[0], card) if ours else Handle(card)


def _driver_cuda() -> tuple[int, int]:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return major, rest // 10


def _slices(card: Any) -> Iterator[Any]:
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # Most places are empty.
                yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _runs_this_process(piece: Any) -> bool:
    return any(process.pid == os.getpid() for process in pynvml.nvmlDeviceGetComputeRunningProcesses(piece))
