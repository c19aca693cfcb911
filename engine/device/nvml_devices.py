"""Finds GPUs through NVML, which sees them whether or not PyTorch can use them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class InstalledGpu:
    name: str
    driver_version: str
    max_cuda_version: tuple[int, int]  # The newest that the driver supports.


@dataclass(frozen=True)
class NvmlHandle:
    device: Any
    mig_parent: Any = None  # If `device` is a MIG slice, the GPU that it is part of.


def first_gpu() -> InstalledGpu | None:
    """Return the machine's first NVIDIA GPU, or None if it has none or NVML does not work."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if pynvml.nvmlDeviceGetCount():
                return InstalledGpu(
                    name=pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)),
                    driver_version=pynvml.nvmlSystemGetDriverVersion(),
                    max_cuda_version=_max_cuda_version(),
                )
        finally:
            pynvml.nvmlShutdown()
    return None


def find(uuid: str) -> NvmlHandle:
    """Return the handle of the GPU or MIG slice with this UUID. NVML must be initialized.

    CUDA and NVML number the devices differently, but agree on the UUID. CUDA leaves out the prefix that tells a GPU
    from a MIG slice, so both are tried.
    """
    bare_uuid = uuid.removeprefix("GPU-").removeprefix("MIG-")
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare_uuid}")
    except pynvml.NVMLError:
        mig_slice = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare_uuid}")
        return NvmlHandle(mig_slice, mig_parent=pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig_slice))
    mig_slices = list(_mig_slices(gpu))  # Some drivers give a slice the UUID of its GPU.
    if not mig_slices:
        return NvmlHandle(gpu)
    if len(mig_slices) > 1:
        mig_slices = list(filter(_runs_this_process, mig_slices))
    if not mig_slices:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return NvmlHandle(mig_slices[0], mig_parent=gpu)


def _max_cuda_version() -> tuple[int, int]:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)  # 12020 is 12.2.
    return major, rest // 10


def _mig_slices(gpu: Any) -> Iterator[Any]:
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            with suppress(pynvml.NVMLError):  # Most indices have no slice.
                yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)


def _runs_this_process(device: Any) -> bool:
    return any(process.pid == os.getpid() for process in pynvml.nvmlDeviceGetComputeRunningProcesses(device))
