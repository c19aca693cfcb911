import itertools
import json
import logging
import shlex
import subprocess
import sys

import pytest
import typer

from lanework.engine import Settings, load_run
from lanework.workbench import store
from lanework.workbench.cli import commands as cli


def test_run_then_report_then_repeat(lanework, tmp_path):
    (tmp_path / "engine.py").write_text('WIDTH = 7; print("the user\'s own words")')
    (tmp_path / "my net.py").write_text(
        "from engine import WIDTH\nfrom torch import nn\n"
        "net = nn.Sequential(nn.Linear(64, WIDTH), nn.Linear(WIDTH, 10))"
    )
    status, out, _ = lanework(
        "run", "my net.py:net", "--steps", 3, "--lr", 0.02, "--device", "cpu", "--out", "é/run.json"
    )
    assert status == 0 and "branch-parallel" in out and "bit-identical" in out
    saved = json.loads((tmp_path / "é/run.json").read_text(), parse_constant=pytest.fail)
    assert {"format", "network", "device", "settings", "versions", "results"} <= saved.keys()
    assert saved["workload"]["parameters"] == 65 * 7 + 80
    assert lanework("report", "é/run.json", "--out", "r.html")[0] == 0
    assert "No GPU was used" in (tmp_path / "r.html").read_text()

    first = load_run(tmp_path / "é/run.json")
    status, out, error = lanework(*shlex.split(first.settings.command())[1:], "--out", "again.json.gz", "--json")
    again = load_run(tmp_path / "again.json.gz")
    assert status == 0 and json.loads(out) == again.model_dump(mode="json") and "the user's own words" in error
    assert (again.settings, again.baseline.losses) == (first.settings, first.baseline.losses)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run lenet --batch 0", "Bad batch 0"),
        ("run lenet --lr nan", "Bad lr"),
        ("run lenet --schedules fast", "Unknown schedule 'fast'"),
        ("run lenet --batch 2 --fragments 3", "cannot be cut into 3"),
        ("run lenet --input-shape 3,x", "Bad input shape"),
        ("run lenet --precision fp8", "'fp32', 'bf16' or 'fp16'"),
        ("run lenet --device tpu", "Bad device"),
        ("run lenet --out .", "it is a folder"),
        ("run lenet --data nowhere", "Unknown data 'nowhere'"),
        ("inspect lenet --input-shape 3,9,9", "fails on a batch of shape (2, 3, 9, 9)"),
        ("inspect lenet --tape --schedule eager", "has no tape"),
        ("inspect lenet --schedule serial", "needs --tape"),
        ("report missing.json --out r.html", "Cannot read"),
        ("trace missing.json", "Cannot read"),
        ("bench --suite quick", "Unknown suite"),
        ("bench --suite techniques --data imagenet=x", "expected mnist=PATH"),
        ("run lenet --schedules auto+barriers", "takes only +fused"),
        ("sweep lenet --over lanes --values 2,many", "Bad values"),
        ("sweep branchy --over depth --values 99", "depth=1 to 16"),
    ],
)
def test_bad_input_exits_with_2(lanework, words, message):
    status, _, error = lanework(*words.split())
    assert status == 2 and message in error and "Traceback" not in error


def test_out_is_written_when_the_data_folder_cannot_be(lanework, home, tmp_path):
    home.write_text("A file in the folder's place refuses every write, as a full disk does.")
    words = "run lenet --steps 1 --batch 2 --schedules serial --no-profile --out kept/run.json"
    status, out, error = lanework(*words.split())
    assert status == 0 and "Saved as" not in out and "will not be in the workbench" in error
    assert [load_run(file).status for file in (tmp_path / "kept").iterdir()] == ["complete"]


def test_a_failed_run_exits_with_1(lanework):
    status, _, error = lanework("run", "lenet", "--lr", 1e6, "--schedules", "serial", "--batch", 2, "--no-profile")
    assert status == 1 and "diverged" in error and "Traceback" not in error


def test_inspect_and_trace_print_json(lanework):
    status, out, _ = lanework("inspect", "lenet", "--json")
    assert (status, json.loads(out)["parameters"]) == (0, 431_080)
    entry = store.recorded_entries()[0]
    assert lanework("report", entry.path, "--out", "r.txt")[0] == 2
    assert lanework("report", entry.path, "--out", "r.trace.json")[0] == 0
    assert json.loads(lanework("trace", "r.trace.json", "--json")[1])["kernels"] == sum(
        len(r.timeline) for r in entry.load().results
    )


def test_inspect_prints_a_tape_with_its_layers_lanes_and_waits(lanework):
    def rows(*flags):
        status, out, _ = lanework("inspect", "branchy:depth=1,branches=2", "--tape", *flags)
        _, header, *lines, _ = out.splitlines()
        starts = [header.index(word) for word in ("lane", "waits for", "frees", "phase", "layer", "operation")]
        assert status == 0
        return [[line[start:end].strip() for start, end in itertools.pairwise(starts)] for line in lines]

    parallel, serial = rows(), rows("--schedule", "serial")
    assert {(lane, waits) for lane, waits, *_ in serial} == {("0", "")}
    assert len({lane for lane, *_ in parallel}) > 1 and any(waits for _, waits, *_ in parallel)
    assert {("forward", "classifier"), ("backward", "classifier")} <= {(row[3], row[4]) for row in parallel}


def test_sweep_varies_a_parameter_of_a_sample_and_its_command_repeats_it(lanework, tmp_path):
    words = "sweep branchy:depth=1 --over branches --values 1,2 --batch 2 --steps 1 --no-profile --parts 3"
    status, out, _ = lanework(*words.split(), "--out", "run.json")
    run = load_run(tmp_path / "run.json")
    few, more = run.sweeps[0].points
    assert status == 0 and "branch-parallel over branches" in out and few.check.tensors < more.check.tensors
    assert set(words.split()) < set(shlex.split(run.settings.command()))


def test_every_setting_is_a_flag_of_run_and_of_sweep():
    commands = typer.main.get_command(cli.app).commands
    flags = set(Settings.model_fields) - {"plain_graph", "compiled_peers"}
    assert flags <= {option.name for option in commands["sweep"].params}
    assert flags - {"over", "values"} <= {option.name for option in commands["run"].params}


@pytest.mark.parametrize("suite", ["peers", "branch"])
def test_bench_prints_its_table_and_keeps_its_runs(lanework, tmp_path, suite):
    status, out, error = lanework("bench", "lenet", "--suite", suite, "--batch", 2, "--device", "cpu", "--out", "kept")
    assert status == 0, error
    run = load_run(tmp_path / "kept" / "lenet-b2.json.gz")
    assert f"{run.result('branch-parallel').speedup:.2f}×" in out


def test_python_dash_m_runs_the_command():
    done = subprocess.run([sys.executable, "-P", "-m", "lanework.workbench", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "Usage: lanework" in done.stdout


@pytest.mark.parametrize(("level", "shown"), [("", []), ("info", ["at info"]), ("DEBUG", ["at info", "at debug"])])
def test_lanework_log_shows_a_workers_records(lanework, tmp_path, monkeypatch, level, shown):
    (tmp_path / "net.py").write_text(
        "import logging\nlog = logging.getLogger('lanework.engine')\nlog.info('at info')\nlog.debug('at debug')"
    )
    monkeypatch.setenv("LANEWORK_LOG", level)
    logger = logging.getLogger("lanework")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    level_before = logger.level
    _, _, error = lanework("run", "net.py:Net")
    logger.setLevel(level_before)
    assert [record for record in ("at info", "at debug") if f"lanework.engine: {record}" in error] == shown


def test_predict_saves_a_run_that_is_no_evidence_of_a_slowdown(lanework, tmp_path):
    status, out, _ = lanework("predict", "lenet", "--precision", "fp16", "--over", "lanes", "--out", "run.json")
    assert status == 0 and "predicted for NVIDIA H200" in out
    run = load_run(tmp_path / "run.json")
    assert [result.schedule for result in run.results] == ["serial", "branch-parallel", "pipelined"] and run.sweeps
    assert lanework("compare", "run.json", "run.json", "--fail-above", 5)[0] == 2
    status, _, error = lanework("predict", "lenet", "--fuse")
    assert status == 2 and "Cannot predict --fuse" in error
