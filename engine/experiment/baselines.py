"""The step as a user would run it without Lanework: eagerly, in a hand-captured CUDA graph, or with torch.compile.

When torch.compile is among them, every baseline gets `cudnn.benchmark`. That flag alone would do nothing here, because
each thread remembers the algorithm that it first chose for a convolution, and eager has already run them all.
"""

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch

from ..activity import Activity, report
from ..device.cudnn_flags import cudnn_flags
from ..device.hardware import MIB, release_cached_memory
from ..device.streams import capturing, work_stream
from ..device.tf32 import convolution_tf32_flipped
from ..measure.timing import Work
from ..runs.run import COMPILED_IN_GRAPH, PLAIN_GRAPH, REDUCE_OVERHEAD
from ..runtime.executor import Executor
from ..runtime.step import Step
from ..spec.settings import Settings
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .comparison import EagerExecutor, StartedBaseline, timed_step

T = TypeVar("T")

_WARM_UP_STEPS = 4  # reduce-overhead compiles in the first, and records its graphs in the second.


class PlainGraphExecutor(Executor):
    """PyTorch's own recipe for capturing a whole step. It shares no code with the tape."""

    def __init__(self, step: Step) -> None:
        side = work_stream(step.device)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step.run()
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda.empty_cache()
        self._graph = torch.cuda.CUDAGraph()
        with capturing(self._graph, step.device):
            self.outputs = step.run()

    def step(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        super().close()
        self._graph.reset()


class _ReduceOverheadExecutor(EagerExecutor):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.with_losses(partial(torch.compile, mode="reduce-overhead", dynamic=False)))

    def step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        super().step()


def _compiled_in_graph(trainer: Trainer) -> Executor:
    return PlainGraphExecutor(trainer.with_losses(partial(torch.compile, dynamic=False)))


# reduce-overhead comes first: it frees cuBLAS's workspaces, which a graph captured before it would still use.
_BASELINES: dict[str, Callable[[Trainer], Executor]] = {
    REDUCE_OVERHEAD: _ReduceOverheadExecutor,
    COMPILED_IN_GRAPH: _compiled_in_graph,
    PLAIN_GRAPH: PlainGraphExecutor,
}


def start_baselines(
    trainer: Trainer, workload: Workload, settings: Settings, stack: ExitStack
) -> dict[str, StartedBaseline]:
    """Start the baselines that the settings ask for. They really train, and no CUDA graph may be alive beforehand."""
    names = [name for name in _BASELINES if (settings.plain_graph if name == PLAIN_GRAPH else settings.compiled_peers)]
    if trainer.device.type != "cuda" or not names:
        return {}
    graph_thread = stack.enter_context(ThreadPoolExecutor(1))
    choosing_s = 0.0
    if settings.compiled_peers:
        report(Activity.CHOOSING_ALGORITHMS, "choosing the baselines' algorithms")
        started = time.perf_counter()
        graph_thread.submit(_with_cudnn_benchmark, timed_step(trainer, EagerExecutor(trainer)), trainer).result()
        torch.cuda.synchronize()
        choosing_s = time.perf_counter() - started
    release_cached_memory(trainer.device)
    trainer_bytes = torch.cuda.memory_reserved()
    baselines = {}
    for name in names:
        report(Activity.STARTING_BASELINE, f"setting up {name}")
        other_bytes = torch.cuda.memory_reserved()
        if name == PLAIN_GRAPH:
            own_trainer = trainer
            other_bytes -= trainer_bytes
        else:  # Compiled code holds on to autograd's nodes, and so to their stream. It needs a model of its own.
            own_trainer = Trainer(copy.deepcopy(workload), settings, trainer.device)
        started = time.perf_counter()
        start = partial(_start_and_warm_up, name, own_trainer, stack)
        if not settings.compiled_peers:
            work = start()
        elif name == REDUCE_OVERHEAD:
            with _choosing_algorithms_again(trainer):
                work = start()
        else:  # A captured graph makes no more calls to cuDNN, so only its set-up needs the thread.
            work = graph_thread.submit(_with_cudnn_benchmark, start, own_trainer).result()
            started -= choosing_s
        torch.cuda.synchronize()
        setup_s = time.perf_counter() - started
        torch.cuda.empty_cache()  # What is left is its weights and its graphs' pool, as if it had the device alone.
        memory_mib = (torch.cuda.memory_reserved() - other_bytes) / MIB
        baselines[name] = StartedBaseline(work, peak_memory_mib=memory_mib, setup_s=setup_s)
    return baselines


def _start_and_warm_up(name: str, trainer: Trainer, stack: ExitStack) -> Work:
    work = timed_step(trainer, stack.enter_context(_BASELINES[name](trainer)))
    for _ in range(_WARM_UP_STEPS):
        work()
    return work


def _with_cudnn_benchmark(function: Callable[[], T], trainer: Trainer) -> T:
    """Call `function` with `cudnn.benchmark`, keeping its backward pass on this thread."""
    with (
        torch.cuda.device(trainer.device),
        torch.autograd.set_multithreading_enabled(False),
        cudnn_flags(benchmark=True),
    ):
        return function()


@contextmanager
def _choosing_algorithms_again(trainer: Trainer) -> Iterator[None]:
    """Make cuDNN choose anew for reduce-overhead, which must stay on this thread.

    The TF32 flag is part of the key under which PyTorch remembers an algorithm, and means nothing to a 16-bit
    convolution. In fp32 it does matter, so there this baseline keeps eager's algorithms.
    """
    if trainer.precision == "fp32":
        yield
        return
    with cudnn_flags(benchmark=True), convolution_tf32_flipped():
        yield
