"""The traces that the Traces page offers to someone who has none at hand."""

from collections.abc import Callable
from dataclasses import dataclass

from lanework.engine.analysis.traces.events import DeviceEvent, EventKind, GpuProperties, TimeWindow, Trace
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.runs.run import Kernel
from lanework.sample_nets import RECORDED_TRACES

from ..store import recorded_run


@dataclass(frozen=True)
class SampleTrace:
    title: str
    origin: str  # Where it comes from, in whole sentences.
    load: Callable[[], Trace]


def _waits_for_data() -> Trace:
    path = RECORDED_TRACES / "waits-for-data.json.gz"
    return read_trace(path.read_bytes(), path.name)


def _branch_parallel_step() -> Trace:
    """Return a recorded run's timeline as a trace. Each planned lane becomes a stream."""
    run = recorded_run("googlenet-b32")
    result = run.result("branch-parallel")
    assert result and result.timeline
    kernels = sorted(result.timeline, key=lambda kernel: kernel.start_us)
    return Trace(
        events=[_as_event(kernel) for kernel in kernels],
        window=TimeWindow(0.0, round(max(kernel.end_us for kernel in kernels), 3)),
        gpus={"0": GpuProperties(run.device.name, run.device.sm_count)},
    )


def _as_event(kernel: Kernel) -> DeviceEvent:
    kinds: dict[str, EventKind] = {"memcpy": "memcpy", "memset": "memset"}
    return DeviceEvent(
        name=kernel.name,
        kind=kinds.get(kernel.name[: len("memcpy")].lower(), "kernel"),
        start_us=kernel.start_us,
        duration_us=kernel.duration_us,
        stream="unmatched" if kernel.lane is None else str(kernel.lane),
        grid=kernel.grid,
        block=kernel.block,
        registers=kernel.registers,
        shared_bytes=kernel.shared_bytes,
    )


SAMPLE_TRACES = {
    "waits-for-data": SampleTrace(
        "A loop that waits for data",
        "PyTorch's profiler recorded this sample on an H200: four steps of a small network, whose dataset sleeps for "
        "40 ms per batch.",
        _waits_for_data,
    ),
    "googlenet-branch-parallel": SampleTrace(
        "GoogLeNet on several streams",
        "This sample is rebuilt from the kernels of Lanework's recorded run of GoogLeNet under branch-parallel. Its "
        "streams are those of the schedule's plan, and it has no CPU events.",
        _branch_parallel_step,
    ),
}
