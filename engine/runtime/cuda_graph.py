"""Runs a Plan as a CUDA graph. The plan is issued once, on several streams, inside a capture; each step replays it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ..device.streams import capturing, work_stream
from ..errors import TapeError, UnavailableError, first_line
from ..planning.plan import Plan
from ..tape.tape import ExternKernel, Operation, Tape, View, map_leaves, tensor_over
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .buffers import Buffers
from .executor import Executor, LaunchHook
from .memsets import replace_memsets
from .sm_partitions import partitioned_stream

# CUDA runs lower numbers first.
_LANE_PRIORITY = -1
_URGENT_PRIORITY = -2
_MAX_STREAMS = 32  # Of each priority. Further lanes share them, since each stream may cost a cuBLAS workspace.


class CudaGraphExecutor(Executor):
    """Captures a plan into a CUDA graph, with one stream for each lane. `pool` is a graph memory pool to share."""

    def __init__(self, tape: Tape, plan: Plan, before_launch: LaunchHook | None = None, pool: Any = None) -> None:
        # Under SM partitions the memsets stay, because a partition's kernels must belong to its own context.
        replaces_memsets = tape.own_memsets and not plan.sm_share
        self._graph = torch.cuda.CUDAGraph(keep_graph=replaces_memsets)
        streams = [_stream_for_lane(tape.device, plan, lane) for lane in range(plan.lanes)]
        buffers = Buffers(tape)
        with warnings.catch_warnings(action="ignore"):  # Later versions of torch register them anyway, and warn.
            for generator in tape.generators:
                self._graph.register_generator_state(generator)
        if torch.backends.cudnn.benchmark:
            _run_cudnn_benchmarks(tape)
        if any(operation.kind in MATRIX_PRODUCTS for operation in tape.operations):
            torch.cuda.current_blas_handle()  # A thread cannot create its first cuBLAS handle during a capture.
        with torch.cuda.device(tape.device), _explaining_partition_errors(plan):
            with capturing(self._graph, tape.device, pool=pool):
                _issue_plan(tape, plan, buffers, streams, before_launch)
            if replaces_memsets:
                replace_memsets(self._graph, _URGENT_PRIORITY if plan.urgent_lanes else _LANE_PRIORITY)
                self._graph.instantiate()
        self.outputs = buffers.take_outputs()
        self._tape = tape  # The graph holds bare addresses, so the tape must keep its constants alive.

    def step(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        super().close()
        self._graph.reset()


def _run_cudnn_benchmarks(tape: Tape) -> None:
    """Run each convolution once on zeros, so that cuDNN has chosen its algorithm before the capture.

    With `cudnn.benchmark`, each thread times a convolution when it first meets it, which a capture forbids. This thread
    may not have met the backward pass, which normally runs on autograd's thread.
    """

    def zeros(view: View) -> Tensor:
        storage = torch.zeros(view.byte_range[1], dtype=torch.uint8, device=tape.device).untyped_storage()
        return tensor_over(storage, view)

    for operation in tape.operations:
        if operation.kind in CONVOLUTIONS and not isinstance(operation.operator, ExternKernel):
            operation.operator(*map_leaves(operation.args, View, zeros), **operation.kwargs)


@contextmanager
def _explaining_partition_errors(plan: Plan) -> Iterator[None]:
    """Turn CUDA's refusal of a kernel that does not fit its SM partition into an UnavailableError.

    CUDA refuses such a graph before any of it has run, so the process can go on.
    """
    try:
        yield
    except torch.AcceleratorError as error:
        if not (plan.sm_share and "cluster misconfiguration" in str(error)):
            raise
        raise UnavailableError(
            "a kernel needs more neighbouring SMs than its partition has; another --sm-share may fit"
        ) from error


def _stream_for_lane(device: torch.device, plan: Plan, lane: int) -> torch.cuda.Stream:
    if plan.sm_share:
        return partitioned_stream(device, plan.sm_share, lane)
    priority = _URGENT_PRIORITY if lane in plan.urgent_lanes else _LANE_PRIORITY
    return work_stream(device, lane % _MAX_STREAMS, priority=priority)


def _issue_plan(
    tape: Tape, plan: Plan, buffers: Buffers, streams: list[torch.cuda.Stream], before_launch: LaunchHook | None
) -> None:
    """Fork the lanes' streams from the current one, launch each operation on its lane, and join the streams again."""
    awaited = {operation for launch in plan.launches for operation in launch.waits}
    end_events: dict[int, torch.cuda.Event] = {}
    parent = torch.cuda.current_stream(tape.device)
    for stream in streams:
        stream.wait_stream(parent)
    try:
        for launch in plan.launches:
            stream = streams[launch.lane]
            torch.cuda.set_stream(stream)
            for dependency in launch.waits:
                stream.wait_event(end_events[dependency])
            buffers.free(launch.frees)
            if before_launch:
                before_launch(launch)
            _capture_operation(tape.operations[launch.operation], buffers)
            if launch.operation in awaited:
                end_events[launch.operation] = stream.record_event()
    finally:
        torch.cuda.set_stream(parent)
        with suppress(RuntimeError):  # Only a broken capture refuses, and capture_end reports that.
            for stream in streams:
                parent.wait_stream(stream)


def _capture_operation(operation: Operation, buffers: Buffers) -> None:
    try:
        buffers.run(operation)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TapeError(f"Cannot capture {operation.label} in a CUDA graph: {first_line(error)}") from error
