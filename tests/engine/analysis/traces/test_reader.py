import gzip
import json

import pytest

from lanework.engine import InputError
from lanework.engine.analysis.traces.reader import read_trace
from lanework.engine.analysis.traces.summary import summarise
from lanework.engine.runs.input_files import unpack
from tests.shared import expectations


def kernel(ts, dur, tid=7, **more):
    return {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": tid, "ts": ts, "dur": dur} | more


def read(*events, **more):
    return read_trace(json.dumps({"traceEvents": events} | more).encode(), "t.json")


def totals(trace):
    summary = summarise(trace)
    return summary.kernels, summary.streams, summary.span_us, summary.busy_us, summary.overlap_us


@pytest.mark.parametrize(("path", "expected"), expectations("traces"))
def test_public_traces(path, expected):
    summary = summarise(read_trace(path.read_bytes(), path.name))
    assert {key: getattr(summary, key) for key in expected} == expected


def test_old_categories_and_named_streams():
    trace = read(kernel(0, 4, "stream 7", cat="Kernel"), kernel(2, 4, 7.0), kernel(9, 1, "stream 8", cat="Memcpy"))
    assert totals(trace) == (2, 2, 10, 7, 2)


def test_times_are_microseconds_whatever_the_display_unit():
    assert totals(read(kernel(0, 1500), displayTimeUnit="ns")) == (1, 1, 1500, 1500, 0)


def test_epoch_timestamps_keep_their_fractions():
    text = json.dumps([kernel("A", 0.05), kernel("B", 0.05, 8)])
    text = text.replace('"A"', "1700000000000000.101").replace('"B"', "1700000000000000.141")
    assert totals(read_trace(text.encode(), "t.json")) == (2, 2, 0.09, 0.09, 0.01)


def test_overlap_on_one_stream_counts():
    assert totals(read(kernel(0, 10), kernel(8, 7))) == (2, 1, 15, 15, 2)


def test_kernels_that_only_touch_do_not_overlap():
    assert totals(read(kernel(100.7, 0.2), kernel(100.9, 0.2, 8))) == (2, 2, 0.4, 0.4, 0)


def test_a_cpu_event_with_a_stream_argument_is_not_counted():
    assert totals(read(kernel(0, 5), kernel(0, 50, cat="cuda_runtime", args={"stream": 3}))) == (
        1,
        1,
        5,
        5,
        0,
    )


@pytest.mark.parametrize("name", [r"C:\Users\me\x.py", r"C:\new\train.py", r"D:\users\tools", "C:\\work\\"])
def test_unescaped_windows_paths(name):
    trace = read_trace(json.dumps([kernel(0, 1, name="NAME")]).replace("NAME", name).encode(), "t.json")
    assert trace.events[0].name == name


def test_two_gpus_at_once_are_not_overlap():
    trace = read(
        kernel(0, 10),
        kernel(5, 10, pid=1),
        kernel(12, 1, 8, pid=1),
        deviceProperties=[{"id": 1, "name": "B"}],
    )
    assert totals(trace) == (3, 3, 15, 15, 1)
    assert [(gpu.name, gpu.busy_us, gpu.overlap_us) for gpu in summarise(trace).gpus] == [
        (None, 10, 0),
        ("B", 10, 1),
    ]


def test_no_gpu_events():
    assert totals(read(kernel(0, 5, cat="cpu_op"))) == totals(read()) == (0, 0, 0, 0, 0)


def test_a_kernel_belongs_to_the_step_that_launched_it():
    steps = [kernel(10 * n, 10, cat="user_annotation", name=f"ProfilerStep#{n}") for n in (0, 1)]
    launch = kernel(9, 1, cat="cuda_runtime", args={"correlation": 4})
    trace = read(*steps, launch, kernel(12, 1, args={"correlation": 4}), kernel(15, 2))
    assert [totals(trace.only_step(step))[3] for step in trace.steps] == [1, 2]
    with pytest.raises(InputError, match="Its steps: 0, 1"):
        trace.only_step("7")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings(encoding, pack):
    text = json.dumps([kernel(0, 1, name="café")], indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    assert read_trace(pack(text.encode(encoding)), "t").events[0].name == "café"


def test_a_byte_that_is_not_unicode_spoils_only_its_own_character():
    trace = read_trace(json.dumps([kernel(0, 3, name="café")], ensure_ascii=False).encode("cp1252"), "t")
    assert [(event.name, event.duration_us) for event in trace.events] == [("caf\ufffd", 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a PyTorch profiler trace: it is empty"),
        (b'{"traceEvents": [{"ph": "X"', "cut short"),
        (b'{"format": 1}', "not a PyTorch profiler trace"),
        (b"[1, 2]", "not a PyTorch profiler trace"),
        (b"\x89PNG\r\n\x1a\n", "not a PyTorch profiler trace"),
        (b'{"Type": 79}\n{"Type": 79}\n', "not a PyTorch profiler trace"),
        (json.dumps({"traceEvents": [kernel(0, 1, cat=None)]}).encode(), "not a PyTorch profiler trace"),
        (b'{"traceEvents": [{"ph": "X", "name": "void a<b, c', "cut short"),
        (b'{"traceEvents": []}\n{"traceEvents": []}', "not valid JSON: Extra data at line 2"),
        (b"[" * 100_000, "nested too deeply"),
        (gzip.compress(b"[]")[:-6], "damaged gzip"),
        (json.dumps([kernel(0, -1)]).encode(), "bad dur -1"),
        (json.dumps([kernel("soon", 1)]).encode(), "bad ts soon"),
        (json.dumps([kernel(float("nan"), 1)]).encode(), "bad ts nan"),
        (json.dumps([kernel("1e999999999", 1)]).encode(), "bad ts"),
    ],
    ids=range(15),
)
def test_a_bad_file_gets_an_error_that_names_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_trace(content, "t.json")


def test_unpacking_stops_at_the_limit():
    with pytest.raises(InputError, match="limit of 1 MiB"):
        unpack(gzip.compress(bytes(3 * 2**20)), "t", 2**20)


@pytest.mark.parametrize(
    "broken",
    [
        '"name": "k", "pid": 9, "args": {"memory bandwidth (GB/s)": inf, "other": -nan(ind)}',
        '"name": "opts = pick("fast")(1): <module>", "pid": 9',
        '"name": "f({"a": "b", "c": 1})(1): g",\n "pid": 9',
        '"name": "f", "pid": 9, "args": {\n"CallFrom": "pick({"fast": "x", "y": 2}):2", "Python parent id": 1}',
        '"name": "f", "pid": 9, "args": {"who": "me /"x/"", "path": "C:\\Users\\", "sound": "{\\"a\\": \\"b\\"}"}',
    ],
    ids=range(5),
)
def test_the_profilers_invalid_json_is_repaired(broken):
    frame = f'{{"ph": "X", "cat": "python_function", {broken}, "ts": 0, "dur": 1}}'
    text = json.dumps([kernel(0, 10, name='a "b"'), "FRAME", kernel(5, 10, 8)]).replace('"FRAME"', frame)
    trace = read_trace(text.encode(), "t.json")
    assert totals(trace) == (2, 2, 15, 15, 5) and trace.events[0].name == 'a "b"'


def test_a_live_trace_of_code_with_quotes_in_its_file_name(tmp_path):
    from torch.profiler import ProfilerActivity, profile, record_function

    with profile(activities=[ProfilerActivity.CPU], with_stack=True) as profiler, record_function("mine"):
        exec(compile("def f(): return len([])\nf()", 'pick({"fast": "x", "y": 2})', "exec"))
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    trace = read_trace((tmp_path / "t.json").read_bytes(), "t.json")
    assert [activity.name for activity in trace.activities] == ["mine"]


def test_events_with_no_time_are_left_out_with_a_note():
    trace = read(kernel(0, 0), kernel(0, 17e14), kernel(17e14, 10), kernel(17e14 + 5, 10, 8), kernel(17e14, -1))
    assert totals(trace) == (2, 2, 15, 15, 5) and "3 kernels or copies had no time" in trace.notes[0]


def test_an_unfinished_step_keeps_its_kernels():
    trace = read(
        kernel(0, -1, cat="user_annotation", name="ProfilerStep#3"), kernel(1, -1, cat="cpu_op"), kernel(5, 10)
    )
    assert trace.steps == ["3"] and "stopped inside a step" in trace.notes[0]


def test_merged_ranks_keep_their_own_gpus_launches_and_steps():
    def rank(number, step):
        host, gpu, args = f"[rank {number}] 99", f"[rank {number}] 0", {"device": 0, "correlation": 1}
        yield kernel(0, 50, cat="user_annotation", name=f"ProfilerStep#{step}", pid=host)
        yield kernel(1 + number, 1, cat="cuda_runtime", pid=host, args=args)
        yield kernel(10, 10, pid=gpu, args=args)

    trace = read(*rank(0, 4), *rank(1, 5))
    assert totals(trace) == (2, 2, 10, 10, 0) and not trace.notes
    assert [(event.step, event.launch.start_us) for event in trace.events] == [("4", -9), ("5", -8)]


def test_a_duration_that_outlasts_its_stream_is_counted_but_warned_of():
    trace = read(kernel(0, 5000), kernel(30, 10), kernel(50, 10))
    assert totals(trace)[3] == 5000 and "probably wrong" in trace.notes[0]
    assert not read(kernel(0, 10), kernel(8, 10), kernel(16, 10)).notes


def test_a_kernel_with_no_launch_record_is_placed_by_its_correlation_id():
    steps = [kernel(100 * n, 99, cat="user_annotation", name=f"ProfilerStep#{n}") for n in (0, 1)]
    launches = [kernel(ts, 1, cat="cuda_runtime", args={"correlation": n}) for n, ts in {10: 5, 12: 50}.items()]
    trace = read(
        *steps, *launches, *(kernel(ts, 5, args={"correlation": n}) for n, ts in {3: 1, 11: 120, 40: 150}.items())
    )
    assert [event.step for event in trace.events] == [None, "0", "1"]
