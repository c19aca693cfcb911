"""A Plan replayed once over CUDA streams inside a graph capture. After that, Python is out of the way."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import TapeError, UnavailableError, first_line
from ..planning.plan import Plan
from ..tape.tape import ExternKernel, Tape, View, map_leaves, tensor_over
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .buffers import Buffers
from .executor import Executor, LaunchHook
from .memsets import replace_memsets
from .sm_partitions import partitioned_stream

# On torch 2.14, resetting a graph frees the cuBLAS workspace of the stream that its capture began on, even if other
# graphs use that memory (PyTorch issue 193402). So no capture may begin on a lane's stream. Ours begin on one that runs
# no operation, and lanes keep out of PyTorch's pool of priority 0, from which everyone else takes their streams.
_CAPTURE_PRIORITY, _LANE_PRIORITY, _URGENT_PRIORITY = 0, -1, -2  # CUDA runs lower numbers first.
_POOLED_STREAMS = 32  # PyTorch has no more of one priority.


class CudaGraphExecutor(Executor):
    def __init__(self, tape: Tape, plan: Plan, before_launch: LaunchHook | None = None, pool: Any = None) -> None:
        edited = tape.own_memsets and not plan.sm_share  # A partition's kernels belong to its own context.
        self._graph = torch.cuda.CUDAGraph(keep_graph=edited)
        streams = [_stream(tape.device, plan, lane) for lane in range(plan.lanes)]
        origin = torch.cuda.Stream(tape.device, priority=_CAPTURE_PRIORITY)
        buffers = Buffers(tape)
        with warnings.catch_warnings(action="ignore"):  # Later versions of torch do this unasked, and say so.
            for generator in tape.generators:
                self._graph.register_generator_state(generator)
        if torch.backends.cudnn.benchmark:
            _let_cudnn_choose(tape)
        if any(operation.kind in MATRIX_PRODUCTS for operation in tape.operations):
            torch.cuda.current_blas_handle()  # A thread cannot make its first in a capture.
        torch.cuda.synchronize(tape.device)
        with torch.cuda.stream(origin), _explaining_partitions(plan):
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                _issue(tape, plan, buffers, streams, before_launch)
            except BaseException:
                # Ending a broken capture fails too, and that error would hide the cause.
                with suppress(RuntimeError):
                    self._graph.capture_end()
                raise
            self._graph.capture_end()
            if edited:
                replace_memsets(self._graph, _URGENT_PRIORITY if plan.urgent_lanes else _LANE_PRIORITY)
                self._graph.instantiate()
        self.outputs = buffers.take_outputs()
        self._tape = tape  # The graph holds bare addresses; the tape keeps its constants alive.

    def step(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        super().close()
        self._graph.reset()


def _let_cudnn_choose(tape: Tape) -> None:
    """With `cudnn.benchmark`, each thread times a convolution when it first meets it, which a capture forbids.

    The backward pass was recorded on autograd's thread, so this one has not met it.
    """

    def zeros(view: View) -> Tensor:
        storage = torch.zeros(view.byte_range[1], dtype=torch.uint8, device=tape.device).untyped_storage()
        return tensor_over(storage, view)

    for operation in tape.operations:
        if operation.kind in CONVOLUTIONS and not isinstance(operation.operator, ExternKernel):
            operation.operator(*map_leaves(operation.args, View, zeros), **operation.kwargs)


@contextmanager
def _explaining_partitions(plan: Plan) -> Iterator[None]:
    """CUDA refuses such a graph before any of it has run, so the process is sound."""
    try:
        yield
    except torch.AcceleratorError as error:
        if not (plan.sm_share and "cluster misconfiguration" in str(error)):
            raise
        raise UnavailableError(
            "a kernel needs more neighbouring SMs than its partition has; another --sm-share may fit"
        ) from error


def _stream(device: torch.device, plan: Plan, lane: int) -> torch.cuda.Stream:
    if plan.sm_share:
        return partitioned_stream(device, plan.sm_share, lane)
    streams = _streams(device, _URGENT_PRIORITY if lane in plan.urgent_lanes else _LANE_PRIORITY)
    return streams[lane % len(streams)]


@cache
def _streams(device: torch.device, priority: int) -> list[torch.cuda.Stream]:
    """The same ones for every capture, because cuBLAS keeps scratch memory for each stream that it has seen."""
    return [torch.cuda.Stream(device, priority=priority) for _ in range(_POOLED_STREAMS)]


def _issue(tape: Tape, plan: Plan, buffers: Buffers, streams: list[torch.cuda.Stream], hook: LaunchHook | None) -> None:
    awaited = {operation for launch in plan.launches for operation in launch.waits}
    ended: dict[int, torch.cuda.Event] = {}
    first = torch.cuda.current_stream(tape.device)
    for stream in streams:
        stream.wait_stream(first)
    try:
        for launch in plan.launches:
            stream, operation = streams[launch.lane], tape.operations[launch.operation]
            torch.cuda.set_stream(stream)
            for other in launch.waits:
                stream.wait_event(ended[other])
            buffers.free(launch.frees)
            if hook:
                hook(launch)
            try:
                buffers.run(operation)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise TapeError(f"Cannot capture {operation.label} in a CUDA graph: {first_line(error)}") from error
            if launch.operation in awaited:
                ended[launch.operation] = stream.record_event()
    finally:
        torch.cuda.set_stream(first)
        with suppress(RuntimeError):  # Only a broken capture refuses, and capture_end reports that.
            for stream in streams:
                first.wait_stream(stream)
