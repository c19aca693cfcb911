"""Finds the files that a run reads, and refuses an output that would overwrite an input or another output."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

_GENERATED_OR_DOWNLOADED_DATA = ("digits", "synthetic", "mnist", "cifar10", "cifar100")


@dataclass(frozen=True)
class NamedPath:
    """A file or folder, and the words that name it in a message, such as `--out` or `the network's file`."""

    role: str
    path: Path


def network_inputs(network: str) -> list[NamedPath]:
    """Return the file or folder that a network's name refers to, if there is one."""
    if network.startswith("hf:"):
        path = expand_user(network.removeprefix("hf:"))
        return [NamedPath("the network's folder", path.parent if path.name == "config.json" else path)]
    # FILE.py:NAME and FILE.prototxt:STAGES have a suffix after the colon. FILE.prototxt and a script have none.
    candidates = [expand_user(name) for name in (network, network.rpartition(":")[0])]
    return [NamedPath("the network's file", path) for path in candidates if path.suffix and is_existing_file(path)]


def data_inputs(data: str | None) -> list[NamedPath]:
    """Return the files or the folder that a `--data` value refers to."""
    if not data or data in _GENERATED_OR_DOWNLOADED_DATA:
        return []
    paths = [expand_user(data)]
    if not os.path.lexists(paths[0]):
        paths = [expand_user(name) for name in data.split(",", 1) if name]  # IMAGES,LABELS
    partners = [partner for path in paths for partner in _idx_partners(path)]
    return [NamedPath("--data", path) for path in (*paths, *partners)]


def require_separate(outputs: Sequence[NamedPath], inputs: Iterable[NamedPath]) -> None:
    """Raise InputError if an output is an input, an existing file in an input folder, or another output."""
    for source in inputs:
        for output in outputs:
            if _is_same_existing_file(output.path, source.path):
                raise InputError(f"{output.role} {output.path} would overwrite {source.role}. Choose another path.")
            if _folder_holds(source.path, output.path):
                raise InputError(
                    f"{output.role} {output.path} would overwrite a file in {source.role}, {source.path}. "
                    "Choose a path outside that folder."
                )
    for index, output in enumerate(outputs):
        for other in outputs[:index]:
            if _outputs_collide(output.path, other.path):
                raise InputError(
                    f"{output.role} {output.path} and {other.role} {other.path} would overwrite each other. "
                    "Choose different paths."
                )


def expand_user(name: str) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave the name as it is if there is no such user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_existing_file(path: Path) -> bool:
    """Return whether `path` is a file. Unlike `Path.is_file`, accept any text, however long."""
    return os.path.isfile(path)  # noqa: PTH113


def _idx_partners(path: Path) -> list[Path]:
    """Return the files that an IDX file may be read with, such as `t10k-labels-idx1` for `t10k-images-idx3`."""

    def pattern(name: str) -> str:
        return re.sub(r"images|labels", "*", re.sub(r".idx\d|\.gz$", "", name.lower()))

    if "*" not in pattern(path.name):
        return []
    try:
        return [sibling for sibling in path.parent.iterdir() if pattern(sibling.name) == pattern(path.name)]
    except (OSError, ValueError):
        return []


def _is_same_existing_file(first: Path, second: Path) -> bool:
    """Compare by inode, which sees through symlinks, hard links and a file system that ignores case."""
    try:
        # Resolving first also covers `missing-folder/../file`, which a writer reaches but `stat` does not.
        return Path(os.path.realpath(first)).samefile(os.path.realpath(second))
    except (OSError, ValueError):
        return False


def _outputs_collide(first: Path, second: Path) -> bool:
    """Return whether two outputs are one file, or one needs a folder where the other goes."""
    first, second = (Path(os.path.realpath(path)) for path in (first, second))
    if os.path.lexists(first) and os.path.lexists(second):
        return first.samefile(second)
    # Until the files exist there is no telling whether the file system ignores case.
    first, second = (Path(str(path).casefold()) for path in (first, second))
    return first.is_relative_to(second) or second.is_relative_to(first)


def _folder_holds(folder: Path, file: Path) -> bool:
    """Return whether an existing file is in a folder, or is what a link in that folder leads to."""
    try:
        file = Path(os.path.realpath(file))
        if not (folder.is_dir() and file.is_file()):
            return False
        if any(parent.samefile(folder) for parent in file.parents):
            return True
        inode = file.stat().st_ino
    except (OSError, ValueError):
        return False
    # A directory listing gives each entry's inode, so a large data set needs no `stat` for each of its files.
    links = (entry for entry in _walk(folder, visited=set()) if entry.is_symlink() or entry.inode() == inode)
    return any(_is_same_existing_file(Path(entry.path), file) for entry in links)


def _walk(folder: Path, visited: set[Path]) -> Iterator[os.DirEntry[str]]:
    """Yield the files under a folder, following symlinks to other folders once each."""
    with suppress(OSError):
        if folder.resolve() in visited:
            return
        visited.add(folder.resolve())
        for entry in list(os.scandir(folder)):
            if entry.is_dir():
                yield from _walk(Path(entry.path), visited)
            else:
                yield entry
