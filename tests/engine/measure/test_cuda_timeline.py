"""From a profiler's file to a labelled timeline. The file is made up, so this needs no GPU."""

import json

from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.measure import cuda_timeline
from tests.training import compile_for, make_trainer, two_branches


def trace_of(launches):
    """Return the events of kernels that run back to back. Each launch is a name, a duration and a correlation id."""
    events, now = [], 7_319_380_492_933
    for name, duration_us, correlation in launches:
        args = {"stream": 7, "device": 0, "correlation": correlation, "grid": [1, 1, 1], "block": [32, 1, 1]}
        events.append({"ph": "X", "cat": "kernel", "name": name, "ts": now + 0.174, "dur": duration_us, "args": args})
        now += duration_us
    return read_trace(json.dumps({"traceEvents": events}).encode(), "t").events


def test_a_typical_later_step_is_kept_and_labelled(monkeypatch):
    trainer, settings = make_trainer(two_branches(), "cpu")
    compiled = compile_for(trainer, "branch-parallel", settings)
    marker, launches = ("at::cuda::spin_kernel(long)", 1, 0), compiled.plan.launches

    def step(duration_us):
        kernels = [(f"k{launch.operation}", duration_us, 3) for launch in launches]
        return [marker, ("copy", 1, 1), ("copy", 1, 2), *kernels]

    trace = trace_of([*step(3), *step(9), *step(2), *step(4)])
    monkeypatch.setattr(cuda_timeline, "trace_events", lambda *_: trace)
    events = cuda_timeline.trace_step(None, 0, None)
    expected = [trace_of([(f"k{operation}", 2, 0)]) for operation in range(len(launches))]
    kernels = cuda_timeline.label_events(events, expected, compiled.tape, compiled.plan, inputs=2)

    assert [(kernel.layer, kernel.start_us) for kernel in kernels[:2]] == [("(batch)", 0), ("(batch)", 1)]
    assert [(k.operation, k.lane, k.duration_us, k.alone_us) for k in kernels[2:]] == [
        (launch.operation, launch.lane, 4, 2) for launch in launches
    ]
