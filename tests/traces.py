"""Build small profiler traces from host and GPU events. Times are in microseconds."""

import itertools
import json

from lanework.engine.analysis.traces.reader import read_trace

DATA_LOADER = "enumerate(DataLoader)#__next__"
_correlations = itertools.count(1)


def host(name, start, end, category="cpu_op", **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 99,
        "tid": 99,
        "ts": start,
        "dur": end - start,
        "args": args,
    }


def step_marker(number, start, end):
    return host(f"ProfilerStep#{number}", start, end, "user_annotation")


def launched(launch_time, start, end, name="k", stream=7, category="kernel", gpu=0):
    """Return a launch call that takes 5 µs, and the GPU event that it launched."""
    correlation = next(_correlations)
    call = host("cudaLaunchKernel", launch_time, launch_time + 5, "cuda_runtime", correlation=correlation)
    return [call, host(name, start, end, category, correlation=correlation) | {"pid": gpu, "tid": stream}]


def content_of(*events):
    """Return the bytes of a trace file. Each argument is an event or a list of events."""
    flat = []
    for event in events:
        flat += event if isinstance(event, list) else [event]
    return json.dumps({"traceEvents": flat, "deviceProperties": [{"id": 0, "name": "Card 9"}]}).encode()


def trace_of(*events):
    return read_trace(content_of(*events), "t.json")


# 600 µs of compute (100 of them overlapping communication), 300 of communication alone, 100 of copy and 2,000 idle.
MIXED = [
    host("aten::mm", 0, 8),
    launched(1, 10, 410, "gemm"),
    launched(10, 310, 710, "ncclDevKernel_AllReduce", stream=20),
    launched(20, 710, 810, "gemm"),
    host(DATA_LOADER, 30, 2790, "user_annotation"),
    launched(2800, 2810, 2910, "Memcpy HtoD (Pageable -> Device)", category="gpu_memcpy"),
    launched(2820, 2910, 3010, "relu"),
]
