"""Compile and load Triton kernels ahead of their first launch, in parallel. Triton itself would do one at a time."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from ..device.garbage import no_collections
from ..tape.tape import Operation, View, map_leaves, tensor_over
from ..tape.triton_launches import intercepting_triton


def load_kernels(operations: Sequence[Operation], device: torch.device) -> list[Operation]:
    """Compile and load the Triton kernels that the operations launch, and return those that do not fit the GPU.

    Each operation is called on scratch memory, and its launches are turned into compilations.
    """
    if not operations or not _compiles_for(device):
        return []
    from triton import AsyncCompileMode

    launches: list[list[Any]] = []  # Each operation's kernels, as futures unless they were compiled before.

    def compile_only(launch: Any, args: tuple[Any, ...]) -> None:
        launches[-1].append(launch.run(*args, warmup=True))

    with ThreadPoolExecutor(initializer=torch.get_device_module(device).set_device, initargs=(device,)) as threads:
        with _parsing_safely(), AsyncCompileMode(threads), intercepting_triton(compile_only):
            for operation in operations:
                launches.append([])
                operation.operator(*_scratch_arguments(operation, device), **operation.kwargs)
        kernels = list({_finished(kernel) for launched in launches for kernel in launched})
        fits = dict(zip(kernels, threads.map(_try_load, kernels), strict=True))
    return [
        operation
        for operation, launched in zip(operations, launches, strict=True)
        if not all(fits[_finished(kernel)] for kernel in launched)
    ]


def is_out_of_resources(error: BaseException) -> bool:
    """Return whether this is Triton's error for a kernel that needs more shared memory or registers than there are."""
    triton = sys.modules.get("triton")  # It may not be installed.
    return triton is not None and isinstance(error, triton.OutOfResources)


def _compiles_for(device: torch.device) -> bool:
    """On a CPU only Triton's interpreter can run the kernels, and it compiles nothing."""
    return device.type == "cuda"


def _parsing_safely() -> AbstractContextManager[None]:
    """Let threads parse at once. On Python 3.11, a garbage collection makes that fail (CPython gh-106905)."""
    return no_collections if sys.version_info < (3, 12) else nullcontext()


def _finished(kernel: Any) -> Any:
    return kernel.result() if hasattr(kernel, "result") else kernel


@cache  # Triton checks a kernel's registers only on the first attempt to load it.
def _try_load(kernel: Any) -> bool:
    """Load a compiled kernel and build its launcher. Return False if it needs more than the GPU has."""
    from triton import OutOfResources

    try:
        kernel[1, 1, 1]  # Giving it a grid loads it, and launches nothing.
    except OutOfResources:
        return False
    return True


def _scratch_arguments(operation: Operation, device: torch.device) -> Any:
    def scratch(view: View) -> torch.Tensor:
        return tensor_over(torch.UntypedStorage(view.byte_range[1], device=device), view)

    return map_leaves(operation.args, View, scratch)
