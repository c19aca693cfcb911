"""No output may be an input or another output, and a path that cannot be written is refused before any work."""

import os

import pytest

from lanework.engine import InputError, Settings
from lanework.workbench.cli import training

FILES = """
    net.py net.prototxt train.py config.json w.pt run.json trace.json text.csv data.pt train-images-idx3-ubyte
    train-labels-idx1-ubyte x.idx y.idx photos/cat/1.png photos/w.pt outside/2.png model/config.json
    model/model.safetensors kept/loops.json
"""


class WorkStartedError(Exception):
    pass


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Make input files, each of which holds its own name, and links to some of them. No job may start."""
    for name in FILES.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    symlinks = {"to-net.pt": "net.py", "to-run.md": "run.json", "to-new": "new.pt", "loop": "loop"}
    symlinks |= {"photos/dog": "../outside", "photos/cat/up": ".."}
    for name, target in symlinks.items():
        (tmp_path / name).symlink_to(target)
    for name, target in {"same-w": "w.pt", "same-trace.md": "trace.json", "same-photo": "photos/cat/1.png"}.items():
        (tmp_path / name).hardlink_to(tmp_path / target)

    def start_job(*_):
        raise WorkStartedError

    monkeypatch.setattr(training, "run_with_progress", start_job)
    monkeypatch.chdir(tmp_path)
    yield
    assert [name for name in FILES.split() if (tmp_path / name).read_text() != name] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run lenet --weights w.pt --out w.pt", "would overwrite --weights"),
        ("run lenet --weights w.pt --out same-w", "would overwrite --weights"),
        ("sweep lenet --weights w.pt --out missing/../w.pt", "would overwrite --weights"),
        ("run lenet --save-weights new.pt --out photos/../new.pt", "overwrite each other"),
        ("run lenet --save-weights new.pt --out to-new", "overwrite each other"),
        ("run lenet --save-weights new.pt --out NEW.pt", "overwrite each other"),
        ("run lenet --save-weights new/w.pt --out new", "overwrite each other"),
        ("run lenet --save-weights w.pt --out same-w", "overwrite each other"),
        ("run net.py:Net --out net.py", "the network's file"),
        ("run net.py:Net --save-weights to-net.pt", "the network's file"),
        ("run net.prototxt --out net.prototxt", "the network's file"),
        ("run net.prototxt:stage --out net.prototxt", "the network's file"),
        ("run hf:model --out model/config.json", "a file in the network's folder"),
        ("run hf:model/config.json --save-weights model/model.safetensors", "a file in the network's folder"),
        ("run hf:tiny-gpt2 --data text.csv --out text.csv", "would overwrite --data"),
        ("run lenet --data data.pt --weights data.pt --save-weights data.pt", "would overwrite --data"),
        ("run lenet --data train-images-idx3-ubyte --out train-labels-idx1-ubyte", "would overwrite --data"),
        ("run lenet --data x.idx,y.idx --out y.idx", "would overwrite --data"),
        ("run lenet --data photos --out photos/cat/1.png", "a file in --data"),
        ("run lenet --data photos --out outside/2.png", "a file in --data"),
        ("run lenet --data photos --out same-photo", "a file in --data"),
        ("profile --out train.py train.py", "would overwrite the script"),
        ("profile --out config.json train.py --config=config.json", "the script's arguments"),
        ("report run.json --out to-run.md", "the Run itself"),
        ("trace trace.json --out same-trace.md", "the trace itself"),
        ("bench --suite loops --data text=kept/loops.json --out kept", "would overwrite --data"),
        ("bench net.py:Net --out net.py", "is a file"),
        ("run lenet --out w.pt/run.json", "is a file"),
        ("run lenet --out loop", "form a loop"),
        (f"run lenet --out {'n' * 250}.json", "too long"),
    ],
)
def test_a_dangerous_output_is_refused_before_any_work(lanework, files, command, message):
    status, _, error = lanework(*command.split())
    assert status == 2
    assert message in error


@pytest.mark.parametrize(
    "command",
    [
        "run lenet --weights w.pt --save-weights w.pt --out run.json",
        "run lenet --data photos --weights photos/w.pt --save-weights photos/w.pt",
        "run lenet --data photos --out photos/run.json",
        "run lenet --data photos --out run.json",
        "run lenet --out new/folder/run.json",
        "profile --out run.json train.py --output-dir . --config config.json",
    ],
)
def test_a_safe_output_is_accepted_and_nothing_is_left_behind(lanework, files, tmp_path, command):
    before = set(tmp_path.iterdir())
    with pytest.raises(WorkStartedError):
        lanework(*command.split())
    assert set(tmp_path.iterdir()) == before


def test_a_read_only_output_is_refused(lanework, files, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Root may write a file of any mode.
    status, _, error = lanework("run", "lenet", "--out", "run.json")
    assert status == 2
    assert "read-only" in error


@pytest.mark.parametrize(
    "values",
    [
        {"network": "net.py:Net", "save_weights": "to-net.pt"},
        {"network": "my net", "data": "data.pt", "save_weights": "data.pt"},
    ],
)
def test_the_python_api_cannot_save_weights_over_an_input(files, values):
    with pytest.raises(InputError, match="would overwrite"):
        Settings(**values).checked()
