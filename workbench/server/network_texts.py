"""Stores the editor's texts as files, which is how a worker reads a network."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lanework.engine.runs import folders
from lanework.engine.runs.run_file import write_atomically


def path_for(name: str, text: str, folder: Path | None = None) -> Path:
    """Return a path unique to the text, so that a run's command still repeats it after later edits."""
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    return (folder or folders.networks_folder()) / digest / name


def write(path: Path, text: str) -> None:
    write_atomically(path, text.encode(errors="replace"))


def caffe_name(path: Path, stages: Sequence[str]) -> str:
    """Return the network's name as Settings takes it."""
    return f"{path}:{','.join(stages)}" if stages else str(path)
