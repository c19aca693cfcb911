"""Triton compiles a kernel when it is first launched, and so one after another. A tape's can be built side by side."""

from concurrent.futures import ThreadPoolExecutor
from threading import current_thread
from typing import Any

import torch

from ..tape.tape import ExternKernel, Operation, Tape, View, map_leaves, tensor_over
from ..tape.triton_launches import intercepting_triton
from .rule import Kernel


def precompile(tape: Tape) -> None:
    """Each of Lanework's operations is called on scratch memory, with its launches held back."""
    own = list(filter(_is_own, tape.operations))
    if tape.device.type != "cuda" or not own:
        return
    from triton import AsyncCompileMode

    caller, pending = current_thread(), set[Any]()

    def hold_back(launch: Any, args: tuple[Any, ...]) -> None:
        if current_thread() is not caller:
            launch(*args)
        else:
            pending.add(launch.run(*args, warmup=True))

    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(tape.device,)) as threads:
        with AsyncCompileMode(threads), intercepting_triton(hold_back):
            for operation in own:
                operation.operator(*_scratch_arguments(operation, tape), **operation.kwargs)
        compiled = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in pending}
        list(threads.map(lambda kernel: kernel.run, compiled))  # Reading that loads it, and builds its launcher in C.


def _scratch_arguments(operation: Operation, tape: Tape) -> Any:
    def scratch(view: View) -> torch.Tensor:
        return tensor_over(torch.UntypedStorage(view.byte_range[1], device=tape.device), view)

    return map_leaves(operation.args, View, scratch)


def _is_own(operation: Operation) -> bool:
    operator = operation.operator
    return isinstance(operator, Kernel) if isinstance(operator, ExternKernel) else operator.namespace == "lanework"
