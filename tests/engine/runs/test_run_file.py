import errno
import gzip
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from lanework.engine import InputError, RunError, load_run, save_run
from lanework.engine.runs import input_files as outside_files
from lanework.engine.runs.output_files import write_atomically

# Never edit or regenerate this file: every later Lanework must open it, whole.
FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1.json.gz"


def document():
    return json.loads(gzip.decompress(FORMAT_1.read_bytes()))


def assert_contains(old, new):
    if isinstance(old, dict | list):
        for key in old if isinstance(old, dict) else range(len(old)):
            assert_contains(old[key], new[key])
    else:
        assert new == old


def test_format_1_opens_whole():
    assert_contains(document(), load_run(FORMAT_1).model_dump(mode="json"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_run_saved_by_a_text_editor_opens(tmp_path, encoding):
    (tmp_path / "r.json").write_text(json.dumps(document(), indent="\t"), encoding=encoding, newline="\r\n")
    assert load_run(tmp_path / "r.json") == load_run(FORMAT_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(format=2), "has format 2.*Upgrade"),
        (lambda run: run.pop("format"), "not a Lanework Run"),
        (lambda run: run["results"][1].update(step_ms=float("nan")), r"damaged at results\.1\.step_ms"),
        (lambda run: run["results"][1]["operations"][0].update(after=[5]), "depends on a later one"),
        (lambda run: run["results"][1]["plan"][0].update(waits=[10**6]), "operation 1000000"),
        (lambda run: run["results"][1]["plan"][0].update(lane=10**9), "lane 1000000000"),
        (lambda run: run["results"][1].update(lanes=10**9), r"results\.1\.lanes"),
    ],
)
def test_the_error_for_a_bad_file_names_the_problem(tmp_path, damage, message):
    run = document()
    damage(run)
    (tmp_path / "r.json").write_text(json.dumps(run))
    with pytest.raises(InputError, match=message):
        load_run(tmp_path / "r.json")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = load_run(FORMAT_1)
    save_run(run, tmp_path / "r.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        save_run(run.model_copy(update={"title": "new"}), tmp_path / "r.json")
    assert list(tmp_path.iterdir()) == [tmp_path / "r.json"] and load_run(tmp_path / "r.json") == run


@pytest.mark.parametrize("use", ["replace", "read_bytes"])
def test_a_file_that_windows_holds_for_a_moment_is_waited_for(tmp_path, monkeypatch, use):
    real, refusals = getattr(Path, use), [PermissionError(errno.EACCES, "Access is denied")] * 3

    def held(*arguments):
        if refusals:
            raise refusals.pop()
        return real(*arguments)

    run = load_run(FORMAT_1)
    monkeypatch.setattr(outside_files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, use, held)
    save_run(run, tmp_path / "r.json")
    assert load_run(tmp_path / "r.json") == run and not refusals


@pytest.mark.parametrize("number", [float, str])
def test_a_run_opens_after_a_tool_has_rewritten_its_integers(tmp_path, number):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(json.dumps(document()), parse_int=number)))
    assert load_run(tmp_path / "r.json") == load_run(FORMAT_1)


def test_saving_keeps_the_mode_and_writes_through_a_symlink(tmp_path):
    target, link = tmp_path / "private.json", tmp_path / "latest.json"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target.name)
    save_run(load_run(FORMAT_1), link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert load_run(target) == load_run(FORMAT_1)


def test_saving_to_a_pipe_leaves_the_pipe_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"report")
        assert reader.read() == b"report"
    assert pipe.is_fifo()
