"""Small profiler traces, written as the host's and the GPU's events."""

import itertools
import json

from lanework.engine.analysis.traces.reader import read_trace

_numbers = itertools.count(1)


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


def launched(at, start, end, name="k", stream=7, category="kernel"):
    """The call, which takes 5 µs, and what it launched."""
    number = next(_numbers)
    work = host(name, start, end, category, correlation=number) | {"pid": 0, "tid": stream}
    return [host("cudaLaunchKernel", at, at + 5, "cuda_runtime", correlation=number), work]


def content_of(*events):
    flat = [one for event in events for one in (event if isinstance(event, list) else [event])]
    return json.dumps({"traceEvents": flat, "deviceProperties": [{"id": 0, "name": "Card 9"}]}).encode()


def trace_of(*events):
    return read_trace(content_of(*events), "t.json")


# Compute 600 µs, of which 100 hide communication; communication alone 300, a copy 100, and idle 2,000.
MIXED = [
    host("aten::mm", 0, 8),
    launched(1, 10, 410, "gemm"),
    launched(10, 310, 710, "ncclDevKernel_AllReduce", stream=20),
    launched(20, 710, 810, "gemm"),
    host("enumerate(DataLoader)#__next__", 30, 2790, "user_annotation"),
    launched(2800, 2810, 2910, "Memcpy HtoD (Pageable -> Device)", category="gpu_memcpy"),
    launched(2820, 2910, 3010, "relu"),
]
