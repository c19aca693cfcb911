"""What a user would do without Lanework: a hand-captured graph, and torch.compile in its two fastest forms.

Beside torch.compile, every peer gets `cudnn.benchmark`. That flag alone would do nothing here: PyTorch remembers, for
each thread, the algorithm that it first chose for a convolution, and eager has run them all already.
"""

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch

from ..compiler.compiler import Untimed
from ..device.hardware import MIB, release_cached_memory
from ..measure.timing import Work
from ..runs.run import COMPILED_IN_GRAPH, PLAIN_GRAPH, REDUCE_OVERHEAD
from ..runtime.executor import Executor
from ..spec.settings import Settings
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload
from .alone import steady_work
from .baselines import EagerExecutor, PlainGraphExecutor
from .side_by_side import StartedPeer

Result = TypeVar("Result")
_WARM_UP_STEPS = 4  # reduce-overhead compiles in the first, and records its graphs in the second.


class _ReduceOverhead(EagerExecutor):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.with_losses(partial(torch.compile, mode="reduce-overhead", dynamic=False)))

    def step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        super().step()


def _compiled_in_graph(trainer: Trainer) -> Executor:
    return PlainGraphExecutor(trainer.with_losses(partial(torch.compile, dynamic=False)))


# reduce-overhead comes first: it frees cuBLAS's scratch memory, which a graph captured before it would still use.
PEERS: dict[str, Callable[[Trainer], Executor]] = {
    REDUCE_OVERHEAD: _ReduceOverhead,
    COMPILED_IN_GRAPH: _compiled_in_graph,
    PLAIN_GRAPH: PlainGraphExecutor,
}


def start_peers(
    trainer: Trainer, workload: Workload, settings: Settings, stack: ExitStack, on_activity: Callable[[str], None]
) -> dict[str, StartedPeer]:
    """The steps really run. Call it only while no CUDA graph is alive."""
    wanted = [name for name in PEERS if (settings.plain_graph if name == PLAIN_GRAPH else settings.compiled_peers)]
    if trainer.device.type != "cuda" or not wanted:
        return {}
    thread, choosing_s = stack.enter_context(ThreadPoolExecutor(1)), 0.0
    if settings.compiled_peers:  # The graphs' thread chooses first, while nothing else may use the device.
        on_activity("choosing the peers' algorithms")
        started = time.perf_counter()
        thread.submit(_choosing_on_this_thread, steady_work(trainer, EagerExecutor(trainer)), trainer).result()
        torch.cuda.synchronize()
        choosing_s = time.perf_counter() - started
    release_cached_memory(trainer.device)
    resident = torch.cuda.memory_reserved()
    peers: dict[str, StartedPeer] = {}
    for name in wanted:
        on_activity(Untimed(f"setting up {name}"))
        before, own = torch.cuda.memory_reserved() - resident, trainer
        if name != PLAIN_GRAPH:  # Compiled code holds on to autograd's nodes, and so to the stream that they were on.
            before, own = before + resident, Trainer(copy.deepcopy(workload), settings, trainer.device)
        started = time.perf_counter()
        start = partial(_warmed_up, name, own, stack)
        if not settings.compiled_peers:
            work = start()
        elif name == REDUCE_OVERHEAD:
            with _choosing_anew(trainer):
                work = start()
        else:  # A captured graph calls cuDNN no more, so only its set-up needs the thread.
            work, started = thread.submit(_choosing_on_this_thread, start, own).result(), started - choosing_s
        torch.cuda.synchronize()
        setup_s = time.perf_counter() - started
        torch.cuda.empty_cache()  # What is left is its weights and its graphs' pool, as if it had the device alone.
        peers[name] = StartedPeer(
            work, {"peak_memory_mib": (torch.cuda.memory_reserved() - before) / MIB, "setup_s": setup_s}
        )
    return peers


def _warmed_up(name: str, trainer: Trainer, stack: ExitStack) -> Work:
    work = steady_work(trainer, stack.enter_context(PEERS[name](trainer)))
    for _ in range(_WARM_UP_STEPS):
        work()
    return work


def _choosing_on_this_thread(start: Callable[[], Result], trainer: Trainer) -> Result:
    with torch.cuda.device(trainer.device), torch.autograd.set_multithreading_enabled(False), _cudnn(benchmark=True):
        return start()


def _choosing_anew(trainer: Trainer) -> AbstractContextManager[None]:
    """reduce-overhead must stay on this thread. What PyTorch remembers is also kept apart by the flag for TF32.

    That flag means nothing to a 16-bit convolution. In fp32 it does, so there this peer keeps eager's algorithms.
    """
    if trainer.precision == "fp32":
        return nullcontext()
    return _cudnn(benchmark=True, allow_tf32=not torch.backends.cudnn.allow_tf32)


@contextmanager
def _cudnn(**flags: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        yield
