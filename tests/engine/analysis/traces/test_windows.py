"""Steps tile a trace, so that the time in which a GPU waited is counted exactly once."""

import time
from dataclasses import astuple
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanework.engine.analysis.traces.events import BEFORE_FIRST_STEP
from lanework.engine.analysis.traces.explanation import explain
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.analysis.traces.summary import summarise
from lanework.sample_nets import RECORDED_TRACES
from lanework.workbench.present.trace_view import TraceView
from tests.shared import DATA, needs_shared
from tests.traces import DATA_LOADER, host, launched, step_marker, trace_of


def read_file(path):
    return read_trace(path.read_bytes(), path.name)


def step_totals(trace):
    summaries = {step: summarise(trace.only_step(step)) for step in trace.steps}
    return {step: (summary.span_us, summary.busy_us, summary.kernels) for step, summary in summaries.items()}


def titles(trace):
    return [finding.title for finding in explain(trace).findings]


def assert_steps_tile(trace):
    windows = list(trace.step_windows.values())
    assert (windows[0].start_us, windows[-1].end_us) == astuple(trace.window)
    assert all(first.end_us == second.start_us for first, second in pairwise(windows))
    whole, steps = summarise(trace), [explain(trace.only_step(step)) for step in trace.steps]
    for figure in ("window_us", "busy_us", "overlap_us", "kernels"):
        assert sum(getattr(step.summary, figure) for step in steps) == pytest.approx(getattr(whole, figure), abs=0.01)
    for step in steps:
        if step.summary.gpus:
            assert sum(astuple(step.summary.breakdown)[:4]) == pytest.approx(step.summary.window_us, abs=0.01)
            assert sum(step.idle_us_by_cause.values()) == pytest.approx(step.summary.breakdown.idle_us, abs=0.01)


def data_bound_step(start):
    """Return the events of 10 ms, of which the first 9 are in the DataLoader, mostly in one operator."""
    loading = [host(DATA_LOADER, start, start + 8990, "user_annotation"), host("aten::stack", start + 9, start + 8000)]
    return [*loading, *launched(start + 8992, start + 9000, start + 10_000)]


@pytest.mark.parametrize("steps", [1, 3])
def test_every_step_includes_its_wait_for_data(steps):
    markers = [step_marker(n, 10_000 * n, 10_000 * n + 9010) for n in range(steps)]
    trace = trace_of(*markers, *(data_bound_step(10_000 * n) for n in range(steps)))
    assert_steps_tile(trace)
    assert summarise(trace).breakdown.idle_us == 9000 * steps
    for step in trace.steps:
        assert step_totals(trace)[step] == (10_000, 1000, 1)
        assert titles(trace.only_step(step)) == ["Waiting for data"]


def test_without_step_markers_the_hosts_events_set_the_window():
    view = TraceView.of("t.json", trace_of(data_bound_step(500)), None)
    assert "busy 10% of the time" in view.verdict
    assert titles(view.trace) == ["Waiting for data"]


def test_work_from_before_the_first_step_does_not_lengthen_it():
    trace = trace_of(data_bound_step(0), step_marker(1, 9500, 19_010), data_bound_step(10_000))
    assert step_totals(trace) == {"before": (10_000, 1000, 1), "1": (10_000, 1000, 1)}
    assert titles(trace.only_step("before")) == ["Waiting for data"]


def test_a_host_event_with_no_time_does_not_stretch_the_window():
    trace = trace_of(host("aten::mm", 0, 0), launched(17e14, 17e14 + 10, 17e14 + 110))
    assert trace.window.duration_us == 100


def test_a_gpu_that_lags_the_host_sets_the_length_of_each_step():
    markers = [step_marker(n, 10 * n, 10 * n + 10) for n in range(3)]
    trace = trace_of(*markers, *(launched(10 * n, 5 + 1000 * n, 1005 + 1000 * n) for n in range(3)))
    assert step_totals(trace) == {"0": (1005, 1000, 1), "1": (1000, 1000, 1), "2": (1000, 1000, 1)}
    assert titles(trace.only_step("1")) == ["The GPU is kept busy"]


def test_a_prefetch_counts_in_the_step_during_which_it_ran():
    markers = [step_marker(n, 100 * n, 100 * n + 99) for n in (0, 1)]
    trace = trace_of(*markers, launched(0, 50, 300), launched(100, 110, 120, stream=8), launched(110, 400, 450))
    assert step_totals(trace) == {"0": (300, 250, 2), "1": (150, 50, 1)}
    first = summarise(trace.only_step("0"))
    assert (first.other_steps_events, first.costliest[0].calls, first.costliest[0].total_us) == (1, 2, 260)


def test_background_work_does_not_hold_a_step_open():
    markers = [step_marker(n, 100 * n, 100 * n + 100) for n in range(3)]
    compute = [launched(100 * n, 100 * n + 10, 100 * n + 90) for n in range(3)]
    trace = trace_of(*markers, launched(1, 20, 290, "Memcpy DtoH", stream=9, category="gpu_memcpy"), *compute)
    assert [span_us for span_us, _, _ in step_totals(trace).values()] == [110, 90, 100]
    assert "Memcpy DtoH" in TraceView.of("t.json", trace, "1").html("key")


def test_a_gpu_that_runs_nothing_in_a_step_is_idle_throughout():
    markers = [step_marker(n, 100 * n, 100 * n + 100) for n in range(3)]
    trace = trace_of(*markers, launched(0, 10, 90), launched(5, 10, 30, gpu=1), launched(100, 110, 190))
    assert [gpu.breakdown.idle_us for gpu in summarise(trace.only_step("1")).gpus] == [20, 100]
    assert "No GPU ran anything during this step." in TraceView.of("t.json", trace, "2").html("key")


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(*(st.integers(0, limit) for limit in (450, 300, 200, 1, 1))), min_size=1, max_size=8))
def test_steps_tile_any_trace(kernels):
    markers = [step_marker(n, 100 * n, 100 * n + 98) for n in (1, 2, 3)]
    events = [
        launched(launch, launch + delay, launch + delay + length, stream=stream, gpu=gpu)
        for launch, delay, length, stream, gpu in sorted(kernels)
    ]
    assert_steps_tile(trace_of(*markers, *events))


def record_data_bound_loop(path, device):
    """Profile three steps of a loop whose DataLoader takes 50 ms per batch, and return the trace."""
    import torch
    from torch.profiler import ProfilerActivity, profile, schedule

    def slow_collate(samples):
        time.sleep(0.05)
        return torch.stack(samples)

    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if device == "cuda" else [ProfilerActivity.CPU]
    with profile(activities=activities, schedule=schedule(wait=0, warmup=1, active=3, repeat=1)) as profiler:
        for batch in torch.utils.data.DataLoader(list(torch.ones(4, 8)), collate_fn=slow_collate):
            batch.to(device).mul(2).sum()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return read_file(path)


def assert_every_step_waits_for_data(trace, wait_us):
    assert_steps_tile(trace)
    assert len(trace.steps) >= 3
    for step, (span_us, busy_us, kernels) in step_totals(trace).items():
        if step == BEFORE_FIRST_STEP:  # On a busy machine, the profiler's own start-up gets a window.
            continue
        assert span_us >= wait_us and busy_us < 0.1 * span_us and kernels > 0
        findings = explain(trace.only_step(step)).findings
        assert findings[0].title == "Waiting for data" and findings[0].estimated_saving_us >= 0.9 * wait_us
        assert "The GPU is kept busy" not in [finding.title for finding in findings]


def test_a_recorded_gpu_trace_of_a_loop_that_waits_for_its_data_loader():
    """It was recorded on an H200, with a dataset that takes 40 ms per batch."""
    trace = read_file(RECORDED_TRACES / "waits-for-data.json.gz")
    assert len(trace.steps) == 4
    assert_every_step_waits_for_data(trace, wait_us=40_000)


def test_a_live_cpu_trace_of_a_loop_that_waits_for_its_data_loader(tmp_path):
    trace = record_data_bound_loop(tmp_path / "t.json", "cpu")
    assert trace.steps == ["1", "2", "3"]
    assert_steps_tile(trace)
    assert all(span_us >= 50_000 for span_us, _, _ in step_totals(trace).values())
    assert "ProfilerActivity.CUDA" in TraceView.of("t.json", trace, "2").verdict


@pytest.mark.gpu
def test_a_live_gpu_trace_of_a_loop_that_waits_for_its_data_loader(tmp_path):
    assert_every_step_waits_for_data(record_data_bound_loop(tmp_path / "t.json", "cuda"), wait_us=50_000)


@needs_shared
@pytest.mark.parametrize(
    ("file", "step", "window_ms", "busy_percent", "first_finding"),
    [
        ("small/waits_for_data.json", "4", 100, 10, "Waiting for data"),
        ("traces/a100_2024_triton.json.gz", None, 13_336, 0, "The CPU was busy elsewhere"),
        ("traces/v100_2021_resnet50_legacy.json.gz", "5", 182.3, 57, "The CPU was busy elsewhere"),
        ("traces/a100_2023_cudagraph_6streams.json.gz", "552", 216.5, 34, "Communication is not hidden"),
    ],
)
def test_public_traces(file, step, window_ms, busy_percent, first_finding):
    trace = read_file(DATA / file)
    assert_steps_tile(trace)
    found = TraceView.of(file, trace, step).found
    assert found.summary.window_us / 1e3 == pytest.approx(window_ms, rel=1e-3)
    assert round(100 * found.summary.busy_us / found.summary.window_us) == busy_percent
    assert found.findings[0].title == first_finding
