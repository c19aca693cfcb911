"""The server's GPUs, asked of NVML, because this process must not import torch."""

import os
from functools import cache

import pynvml

from lanework.engine.spec.settings import Settings

_CPU_STEPS = 10


@cache
def gpu_names() -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return names


def default_steps() -> int:
    """For the page. On a CPU, the command line's default would spend most of a first run on training."""
    return Settings(network="").steps if gpu_names() else _CPU_STEPS
