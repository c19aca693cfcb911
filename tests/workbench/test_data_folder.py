"""The data folder is private from the moment that it exists, even if no server has started."""

import os
import stat
import sys

import pytest

from lanework.engine.runs import folders
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run_file import save_run
from lanework.engine.spec.settings import Settings
from lanework.workbench.jobs.foreground import run_with_progress
from lanework.workbench.jobs.messages import RunRequest
from lanework.workbench.store import recorded_run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWORK_HOME", str(tmp_path / "share" / "lanework"))
    umask = os.umask(0o022)
    yield folders.home()
    os.umask(umask)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_saving_a_run_makes_private_folders(home):
    save_run(recorded_run("unet-b32"), folders.new_run_path("unet"))
    assert [mode(home.parent), mode(home), mode(home / "runs")] == [0o755, 0o700, 0o700]


def test_a_worker_makes_private_folders(home):
    settings = Settings.parse(network="lenet", batch=2, steps=1, schedules=("serial",), profile=False, device="cpu")
    status = run_with_progress([RunRequest(settings=settings, path=folders.new_run_path("lenet"))], "lenet")
    assert status.state == "complete"
    assert [mode(home), mode(home / "runs")] == [0o700, 0o700]


def test_a_cache_file_makes_the_data_folder_private_too(home):
    write_atomically(home / "cache" / "peaks.json", b"{}")
    assert mode(home) == 0o700


def test_an_existing_data_folder_keeps_its_mode(home):
    home.mkdir(parents=True)
    write_atomically(folders.new_run_path("net"), b"")
    assert [mode(home), mode(home / "runs")] == [0o755, 0o700]


def test_other_output_folders_get_the_usual_mode(home, tmp_path):
    write_atomically(tmp_path / "runs" / "run.json", b"{}")
    assert mode(tmp_path / "runs") == 0o755 and not home.exists()
