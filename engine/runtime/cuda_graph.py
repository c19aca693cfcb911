"""Runs a Plan as a CUDA graph. The plan is issued once, on several streams, inside a capture; each step replays it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from ..device.streams import capturing, work_stream
from ..errors import TapeError, UnavailableError, first_line
from ..planning.plan import Plan
from ..tape.tape import ExternKernel, Operation, Tape, View, map_leaves, tensor_over
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .buffers import Buffers
from .executor import MIN_RELEASED_BYTES, Executor, LaunchHook
from .memsets import replace_memsets
from .sm_partitions import partitioned_stream

# CUDA runs lower numbers first.
_LANE_PRIORITY = -1
_URGENT_PRIORITY = -2
_MAX_STREAMS = 32  # Of each priority. Further lanes share them, since each stream may cost a cuBLAS workspace.


class GraphPool:
    """Working memory for CUDA graphs that never run at the same time. PyTorch ends a pool with its last graph."""

    _all: ClassVar[WeakSet["GraphPool"]] = WeakSet()

    def __init__(self) -> None:
        GraphPool._all.add(self)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._handle: Any = None
        self.size_bytes = 0  # Its graphs add what they reserve.

    @classmethod
    def total_bytes(cls) -> int:
        """Return the memory that all of Lanework's graphs have reserved."""
        return sum(pool.size_bytes for pool in cls._all if not pool.is_empty)

    @property
    def is_empty(self) -> bool:
        return not self._graphs

    def join(self, graph: torch.cuda.CUDAGraph) -> Any:
        """Return the handle to capture this graph with."""
        if not self._graphs:
            self._handle = torch.cuda.graph_pool_handle()
        self._graphs.add(graph)
        return self._handle

    def leave(self, graph: torch.cuda.CUDAGraph) -> None:
        self._graphs.discard(graph)
        if not self._graphs:
            self.size_bytes = 0


class CudaGraphExecutor(Executor):
    """Captures a plan into a CUDA graph, with one stream for each lane.

    A graph's memory is reserved for it alone. So `release_memory` deletes the graph, and the next step captures it
    again, with its outputs at new addresses.
    """

    def __init__(
        self,
        tape: Tape,
        plan: Plan,
        before_launch: LaunchHook | None = None,
        pool: GraphPool | None = None,
        *,
        buffers: Buffers | None = None,
    ) -> None:
        self._buffers = buffers
        self._tape = tape  # The graph holds bare addresses, so the tape must keep its constants alive.
        self._plan = plan
        self._before_launch = before_launch
        self._pool = pool or GraphPool()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._capture()

    def step(self) -> None:
        (self._graph or self._capture()).replay()

    def release_memory(self) -> None:
        super().release_memory()
        if self._graph:
            self._graph.reset()
            self._pool.leave(self._graph)
            self._graph = None
            if self.memory_bytes >= MIN_RELEASED_BYTES:
                torch.cuda.empty_cache()

    @property
    def is_released(self) -> bool:
        return self._graph is None

    def reserve_memory(self) -> None:
        if self._graph is None:
            self._capture()

    def make_room(self) -> None:
        if self.memory_bytes >= MIN_RELEASED_BYTES:
            self.release_memory()

    def close(self) -> None:
        self.release_memory()

    def _capture(self) -> torch.cuda.CUDAGraph:
        tape, plan = self._tape, self._plan
        # Under SM partitions the memsets stay, because a partition's kernels must belong to its own context.
        replaces_memsets = tape.own_memsets and not plan.sm_share
        graph = torch.cuda.CUDAGraph(keep_graph=replaces_memsets)
        streams = [_stream_for_lane(tape.device, plan, lane) for lane in range(plan.lanes)]
        buffers = self._buffers or Buffers(tape)
        with warnings.catch_warnings(action="ignore"):  # Later versions of torch register them anyway, and warn.
            for generator in tape.generators:
                graph.register_generator_state(generator)
        with torch.cuda.device(tape.device), torch.autocast("cuda", enabled=False), ExitStack() as on_failure:
            if torch.backends.cudnn.benchmark:
                _run_cudnn_benchmarks(tape)
            if any(operation.kind in MATRIX_PRODUCTS for operation in tape.operations):
                torch.cuda.current_blas_handle()  # A thread cannot create its first cuBLAS handle during a capture.
            torch.cuda.empty_cache()  # A capture can neither use cached memory nor free it.
            reserved_bytes = torch.cuda.memory_reserved()
            on_failure.callback(self._pool.leave, graph)
            on_failure.callback(buffers.drop_temporaries)
            with _explaining_partition_errors(plan):
                with capturing(graph, tape.device, pool=self._pool.join(graph)):
                    _issue_plan(tape, plan, buffers, streams, self._before_launch)
                if replaces_memsets:
                    replace_memsets(graph, _URGENT_PRIORITY if plan.urgent_lanes or plan.lanes == 1 else _LANE_PRIORITY)
                    graph.instantiate()
            self.memory_bytes = torch.cuda.memory_reserved() - reserved_bytes
            self._pool.size_bytes += self.memory_bytes
            on_failure.pop_all()
        self.outputs = buffers.take_outputs()
        self._graph = graph
        return graph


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
    # A single lane takes the critical path's stream, and so shares its cuBLAS workspace.
    priority = _URGENT_PRIORITY if lane in plan.urgent_lanes or plan.lanes == 1 else _LANE_PRIORITY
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
