import json
from dataclasses import astuple, replace

import pytest

from lanework.engine.analysis.traces.events import TimeWindow
from lanework.engine.analysis.traces.explanation import explain
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.analysis.traces.summary import summarise
from lanework.workbench.present.trace_view import TraceView
from tests.shared import DATA, needs_shared
from tests.traces import MIXED, content_of, host, launched, trace_of


def savings(found):
    return {finding.title: finding.estimated_saving_us for finding in found.findings}


def test_time_by_kind_gaps_kernels_and_findings():
    found = explain(trace_of(*MIXED))
    assert astuple(found.summary.breakdown) == (600, 300, 100, 2000, 100)
    assert [(gap.start_us, gap.duration_us, gap.cause, gap.evidence) for gap in found.gaps] == [
        (800, 2000, "host", "in enumerate(DataLoader)#__next__"),
        (400, 300, "another stream", "behind ncclDevKernel_AllReduce on stream 20"),
    ]
    assert astuple(found.summary.costliest[0]) == ("gemm", 2, 500, 500 / 1100, ("aten::mm",))
    assert savings(found) == {
        "Waiting for data": 2000,
        "Communication is not hidden": 300,
        "All compute is on one stream": None,
    }


def test_a_launch_bound_step_on_one_stream():
    found = explain(trace_of(*(launched(50 * n, 50 * n + 8, 50 * n + 18) for n in range(11))))
    assert savings(found) == {"Launch-bound": 400, "One stream, so nothing can overlap": None}
    assert "A CUDA graph could save up to 400\xa0µs" in found.findings[0].advice


@pytest.mark.parametrize(
    ("between", "launch_at", "cause"),
    [
        ([host("cudaStreamSynchronize", 20, 1012, "cuda_runtime")], 1190, "synchronisation"),
        ([host("cudaMemcpyAsync", 20, 1012, "cuda_runtime")], 1190, "synchronisation"),
        ([host("cudaStreamSynchronize", 1020, 1024, "cuda_runtime")], 1190, "host"),  # It waited for nothing.
        ([], 1190, "host"),
        ([], 20, "queued"),
    ],
)
def test_the_cause_of_a_gap(between, launch_at, cause):
    item = host("aten::item", 15, 1015)
    found = explain(trace_of(launched(0, 10, 1010), item, *between, launched(launch_at, 1200, 1300)))
    assert found.idle_us_by_cause == {cause: 190}
    assert ("in aten::item" in found.gaps[0].evidence) == (cause == "synchronisation")
    assert ("Launch-bound" in savings(found)) == (cause == "host")


def test_the_operator_is_the_innermost_that_holds_the_launch():
    children = [host("aten::empty", 2 * n + 1, 2 * n + 2) for n in range(600)]
    trace = trace_of(host("outer", 0, 3000), host("aten::_foreach_add_", 0, 2000), children, launched(1500, 1510, 1520))
    assert trace.events[0].operator == "aten::_foreach_add_"


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("void deep_ep::internode::dispatch<false, 8>(int4*)", "kernel"),
        ("Memcpy PtoP (Device -> Device)", "gpu_memcpy"),
    ],
)
def test_communication_is_not_only_nccl(name, category):
    trace = trace_of(launched(1, 10, 410, "gemm"), launched(2, 210, 910, name, stream=20, category=category))
    assert astuple(summarise(trace).breakdown) == (400, 500, 0, 0, 200)


@pytest.mark.parametrize(
    ("extra_events", "cause"),
    [([host("gemm", 20, 50, "cuda_profiler_range")], "1 CUPTI counter range"), ([], "Look for a CUPTI error")],
)
def test_a_trace_that_profiled_cuda_but_has_no_kernels_says_why(extra_events, cause):
    trace = trace_of(host("cudaLaunchKernel", 10, 15, "cuda_runtime", correlation=1), *extra_events)
    page = TraceView.of("t.json", trace, None).html("key")
    assert cause in page and "ProfilerActivity.CUDA" not in page


@needs_shared
def test_it_agrees_with_holistic_trace_analysis():
    path = DATA / "traces" / "a100_2023_cudagraph_6streams.json.gz"
    trace = read_trace(path.read_bytes(), path.name)
    # HTA 0.5.0 leaves out the last step and events with no launch record. These are its figures for the rest.
    kept = [event for event in trace.events if event.launch and event.step != "554"]
    window = TimeWindow(kept[0].start_us, max(event.end_us for event in kept))
    time = summarise(replace(trace, events=kept, window=window)).breakdown
    assert (time.compute_us, time.idle_us, time.hidden_communication_us) == (143_836, 705_853, 1_871)
    assert round(100 * time.hidden_communication_us / time.all_communication_us, 2) == 1.37
    whole, step = summarise(trace), summarise(trace.only_step("552"))
    assert round(whole.breakdown.all_communication_us / whole.busy_us, 2) == 0.43
    assert round(step.busy_us / step.span_us, 2) == 0.34
    assert {summarise(trace.only_step(step)).kernels for step in ("550", "551", "552", "553")} == {1075}


@pytest.mark.parametrize("number", [float, str])
def test_integers_may_be_written_as_floats_or_strings(number):
    rewritten = json.dumps(json.loads(content_of(*MIXED), parse_int=number)).encode()
    assert explain(read_trace(rewritten, "t.json")) == explain(trace_of(*MIXED))
