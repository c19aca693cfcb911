"""Choosing the device, and describing it and the software for the Run."""

import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch

from ..errors import InputError
from ..runs.run import Device
from . import ranks
from .readiness import compute_capability, require_usable, why_gpu_is_unseen
from .torch_private import release_blas_workspaces

MIB = 2**20


def choose_device(name: str, precision: str = "fp32") -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and count == 0):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or (torch.cuda.current_device() if count and ranks.active() else 0))
    if index >= count:
        raise InputError(
            f"Cannot use {name}: PyTorch sees {count} CUDA devices. {why_gpu_is_unseen() or 'Try --device auto.'}"
        )
    require_usable(torch.device("cuda", index), precision)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_notes(name: str, device: torch.device) -> list[str]:
    """Falling back to the CPU must not pass in silence on a machine that has a GPU."""
    cause = why_gpu_is_unseen() if name == "auto" and device.type == "cpu" else None
    return [f"This run used the CPU. {cause}"] if cause else []


def describe_device(device: torch.device) -> Device:
    cores = torch.get_num_threads()
    if device.type == "cpu":
        return Device(type="cpu", name=_processor_name(), cores=cores)
    card = torch.cuda.get_device_properties(device)
    return Device(
        type="cuda",
        name=card.name,
        cores=cores,
        memory_mib=card.total_memory / MIB,
        compute_capability=compute_capability(device),
        sm_count=card.multi_processor_count,
        threads_per_sm=card.max_threads_per_multi_processor,
        registers_per_sm=getattr(card, "regs_per_multiprocessor", None),
        shared_bytes_per_sm=getattr(card, "shared_memory_per_multiprocessor", None),
    )


def versions(device: torch.device) -> dict[str, str]:
    found = {
        "lanework": metadata.version("lanework"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    if ranks.active():
        found["ranks' backend"] = str(torch.distributed.get_backend())
    return found


@contextmanager
def using_cores(cores: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(cores)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_cached_memory(device: torch.device) -> None:
    """Give back all that earlier work left cached. Call it only while no CUDA graph is alive."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        release_blas_workspaces()
        torch.cuda.empty_cache()


def reset_memory_peak(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        release_cached_memory(device)
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mib(device: torch.device) -> float | None:
    return torch.cuda.max_memory_reserved(device) / MIB if device.type == "cuda" else None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
