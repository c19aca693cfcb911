"""A trace's table of steps, its summary of streams, and why each stream was idle."""

import pytest

from lanework.engine.analysis.traces.gaps import StreamWait, stream_waits
from lanework.engine.analysis.traces.steps import step_times
from lanework.engine.analysis.traces.streams import StreamTotals, stream_totals
from lanework.engine.analysis.traces.summary import summarise
from lanework.workbench.present.charts.trace_panels import trace_timeline
from lanework.workbench.present.sample_traces import SAMPLE_TRACES
from lanework.workbench.present.trace_view import TraceView
from lanework.workbench.store import recorded_run
from tests.traces import MIXED, host, launched, step_marker, trace_of


def trace_with_steps(*lengths_us):
    """Return a trace in which each step runs one kernel of 500 µs."""
    events, start_us = [], 0
    for number, length_us in enumerate(lengths_us):
        events += [
            step_marker(number, start_us, start_us + length_us),
            launched(start_us, start_us + 10, start_us + 510),
        ]
        start_us += length_us
    return trace_of(*events)


@pytest.mark.parametrize(
    ("lengths_us", "outliers"),
    [
        ((5000, 1000, 1010, 990, 1000), ["0"]),
        ((1000, 1000, 600, 1000, 3000), ["2", "4"]),
        ((1000, 1000, 1000, 1030), []),  # Jitter, although the others do not vary at all.
        ((700, 1000, 1300, 1600, 1900), []),  # They all vary.
        ((1000, 9000), []),
    ],
)
def test_a_step_far_from_the_others_is_an_outlier(lengths_us, outliers):
    assert [step.step for step in step_times(trace_with_steps(*lengths_us)) if step.outlier] == outliers


def test_the_table_of_steps_agrees_with_each_steps_own_summary():
    trace = SAMPLE_TRACES["waits-for-data"].load()
    steps = step_times(trace.only_step("6"))
    assert [step.step for step in steps] == trace.steps
    for step in steps:
        own = summarise(trace.only_step(step.step))
        assert (step.duration_us, step.busy_us, step.kernels) == pytest.approx(
            (own.window_us, own.busy_us, own.kernels)
        )


def test_a_long_table_of_steps_keeps_the_outliers_and_says_what_made_them_long():
    view = TraceView.of("t.json", trace_with_steps(*[1000] * 250, 4000), "240")
    rows = view.step_table.rows
    assert len(rows) == 200 and rows[-2][0] == "240 (shown here)"
    assert rows[-1][:2] == ["250", "3.00\xa0ms longer, mostly in idle time"]
    assert "step 250 is an outlier" in view.step_verdict and "leaves out 51 steps" in view.step_verdict


def test_a_stream_overlaps_only_with_the_other_streams_of_its_gpu():
    beside_itself, other_gpu = launched(2, 20, 30), launched(3, 10, 3000, gpu=1)
    main, collectives, alone = stream_totals(trace_of(*MIXED, beside_itself, other_gpu))
    assert main == StreamTotals("0", "7", 4, 1, busy_us=700, overlapped_us=100, longest_gap_us=2000, costliest="gemm")
    assert (collectives.busy_us, collectives.overlapped_us, alone.overlapped_us) == (400, 100, 0)


def test_each_event_says_why_its_own_stream_was_idle():
    synchronise = host("cudaStreamSynchronize", 2900, 3010, "cuda_runtime")
    trace = trace_of(*MIXED, synchronise, launched(3020, 3030, 3040), host("stray", 4000, 4010, "kernel"))
    causes = ["queued", "queued", "another stream", "host", "queued", "synchronisation", "unknown"]
    waits = list(stream_waits(trace, trace.events))
    assert [wait.cause for wait in waits] == causes and waits[2] == StreamWait("another stream", awaited=1)


def test_the_hosts_rows_nest_operators_and_every_kernel_points_at_its_launch():
    trace = SAMPLE_TRACES["waits-for-data"].load()
    payload = trace_timeline(trace, "key")
    threads, gpu = payload["panels"]
    assert [label for label in threads["lanes"] if label.startswith("thread")] == ["thread 676", "thread 703"]
    for event, position in zip(trace.events, gpu["trace"]["launchedBy"], strict=True):
        assert payload["strings"][threads["name"][position]] == event.launch.name
        assert threads["start"][position] == pytest.approx(event.launch.start_us - trace.window.start_us)
    row_ends_us = {}
    for row, start_us, duration_us in zip(threads["lane"], threads["start"], threads["duration"], strict=True):
        assert start_us >= row_ends_us.get(row, 0) - 0.01
        row_ends_us[row] = start_us + duration_us


def test_the_rebuilt_sample_overlaps_as_its_run_did():
    summary = summarise(SAMPLE_TRACES["googlenet-branch-parallel"].load())
    result = recorded_run("googlenet-b32").result("branch-parallel")
    assert summary.overlap_us / summary.busy_us == pytest.approx(result.overlap_share, abs=0.005)
