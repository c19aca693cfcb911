"""Chooses the device, describes it for the Run, and manages its cores and memory."""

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
    """Return the device for "auto", "cpu", "cuda" or "cuda:N". A GPU is checked, and made the current device."""
    if name == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and gpu_count == 0:
        return torch.device("cpu")
    if given_index := name.partition(":")[2]:
        index = int(given_index)
    elif gpu_count and ranks.active():  # Each rank has already been given its GPU.
        index = torch.cuda.current_device()
    else:
        index = 0
    if index >= gpu_count:
        advice = why_gpu_is_unseen() or "Try --device auto."
        raise InputError(f"Cannot use {name}: PyTorch sees {gpu_count} CUDA devices. {advice}")
    device = torch.device("cuda", index)
    require_usable(device, precision)
    torch.cuda.set_device(index)
    return device


def device_notes(name: str, device: torch.device) -> list[str]:
    """Return a warning if "auto" fell back to the CPU on a machine that has a GPU."""
    cause = why_gpu_is_unseen() if name == "auto" and device.type == "cpu" else None
    return [f"This run used the CPU. {cause}"] if cause else []


def describe_device(device: torch.device) -> Device:
    cores = torch.get_num_threads()
    if device.type == "cpu":
        return Device(type="cpu", name=_processor_name(), cores=cores)
    properties = torch.cuda.get_device_properties(device)
    return Device(
        type="cuda",
        name=properties.name,
        cores=cores,
        memory_mib=properties.total_memory / MIB,
        compute_capability=compute_capability(device),
        sm_count=properties.multi_processor_count,
        threads_per_sm=properties.max_threads_per_multi_processor,
        registers_per_sm=getattr(properties, "regs_per_multiprocessor", None),
        shared_bytes_per_sm=getattr(properties, "shared_memory_per_multiprocessor", None),
    )


def versions(device: torch.device) -> dict[str, str]:
    """Return the versions of the software that a run on this device uses."""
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
    """Set PyTorch's number of intra-op threads within the block."""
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
    """Free cached GPU memory and cuBLAS workspaces. No CUDA graph may be alive, including the user's."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        release_blas_workspaces()
        torch.cuda.empty_cache()


def reset_memory_peak(device: torch.device) -> None:
    """Start a new peak from the memory that is really in use. No CUDA graph may be alive, including the user's."""
    if device.type == "cuda":
        gc.collect()
        release_cached_memory(device)
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mib(device: torch.device) -> float | None:
    """Return the most GPU memory that PyTorch has reserved since the last reset, or None on a CPU."""
    return torch.cuda.max_memory_reserved(device) / MIB if device.type == "cuda" else None


def memory_limit_bytes(device: torch.device) -> int:
    """Return the GPU's memory, or the share of it that `set_per_process_memory_fraction` allows."""
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))


def has_room_for(size_bytes: int, device: torch.device) -> bool:
    """Return whether PyTorch could reserve this much more of a GPU's memory. A CPU always has room."""
    if device.type != "cuda":
        return True
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return size_bytes <= min(free_bytes, memory_limit_bytes(device) - torch.cuda.memory_reserved(device))


def available_bytes(device: torch.device) -> int:
    """Return the GPU memory that PyTorch may use, including what it has already reserved."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(free_bytes + torch.cuda.memory_reserved(device), memory_limit_bytes(device))


def unallocated_bytes(device: torch.device) -> int:
    """Return the GPU memory that PyTorch may use and that no tensor holds. It includes the idle memory of graphs."""
    return available_bytes(device) - torch.cuda.memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_device_failure(error: BaseException) -> bool:
    """Return whether the device ran out of memory or reported an error. Callers must not blame that on their input."""
    return is_out_of_memory(error) or isinstance(error, torch.AcceleratorError)


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
