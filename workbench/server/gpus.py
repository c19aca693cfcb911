"""List the server's GPUs through NVML, because the server's process must not import torch."""

import os
from functools import cache

import pynvml

from lanework.engine.spec.settings import Settings

_CPU_STEPS = 10


@cache
def gpu_names() -> list[str]:
    """Return the names of this machine's GPUs, or an empty list if it has none or they are hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        names = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return names


def default_steps() -> int:
    """Return the sidebar's initial Steps. On a CPU, the command line's default would make a first run too slow."""
    return Settings(network="").steps if gpu_names() else _CPU_STEPS
