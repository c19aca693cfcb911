"""Labelled arrays in IDX and `.npz` files. Nothing is unpickled."""

import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, first_line
from ...runs.outside_files import read_bytes, unpack
from .reading import TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS

MAX_ARRAY_BYTES = 16 * 2**30
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_INPUT_KEYS = ("images", "x", "data", "inputs", "features", "image", "input", "imgs", "img", "arr0")
_LABEL_KEYS = ("labels", "y", "targets", "target", "label", "lbls", "arr1")


@dataclass(frozen=True)
class Arrays:
    inputs: NDArray[Any]
    labels: NDArray[Any]
    source: str  # The file or the key that the inputs came from.


@dataclass(frozen=True)
class Split:
    train: Arrays
    held_out: Arrays | None = None  # If the files set some apart.
    unused: tuple[str, ...] = ()  # Arrays or files that were there too.


def idx_files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.glob("[!.]*") if re.search(r"images.idx\d", path.name, re.I) and path.is_file()
    )


def read_idx_folder(folder: Path) -> Split:
    files = idx_files(folder)
    apart = "|".join((*TEST_WORDS, *VALIDATION_WORDS))
    held_out = [path for path in files if re.search(rf"(?<![a-z])({apart})(?![a-z])", path.name.lower())]
    others = [path for path in files if path not in held_out]
    train = next((path for path in others if "train" in path.name.lower()), (others or files)[0])
    # A folder may hold several sets, as EMNIST's does; the held-out file is the one whose name is most like it.
    partner = get_close_matches(train.name, [path.name for path in held_out if path != train], n=1, cutoff=0)
    used = {name.removesuffix(".gz") for name in (train.name, *partner)}
    unused = tuple(path.name for path in files if path.name.removesuffix(".gz") not in used)
    return Split(read_idx_pair(train), read_idx_pair(folder / partner[0]) if partner else None, unused)


def read_idx_pair(path: Path, labels: Path | None = None) -> Arrays:
    """Given one file, its partner is found by name, as `t10k-labels-idx1` for `t10k-images-idx3`."""
    first = _read_idx(path)
    second = _read_idx(labels or _partner(path, *(("labels", "images") if first.ndim == 1 else ("images", "labels"))))
    return Arrays(second, first, path.name) if first.ndim == 1 else Arrays(first, second, path.name)


def _partner(path: Path, own: str, other: str) -> Path:
    def stem(name: str) -> str:
        return re.sub(r".idx\d|\.gz$", "", name.lower())

    wanted = stem(path.name).replace(own, other)
    found = [sibling for sibling in sorted(path.parent.iterdir()) if sibling != path and stem(sibling.name) == wanted]
    if own not in path.name.lower() or not found:
        raise InputError(f"Cannot find the {other} that go with {path.name}. Name both files, as in IMAGES,LABELS.")
    return found[0]


def _read_idx(path: Path) -> NDArray[Any]:
    content = unpack(read_bytes(path, MAX_ARRAY_BYTES), path.name, MAX_ARRAY_BYTES)
    if len(content) < 8 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES or not 1 <= content[3] <= 4:
        raise InputError(f"{path.name} is neither an IDX file nor an .npz file.")
    start, dtype = 4 + 4 * content[3], np.dtype(_IDX_TYPES[content[2]])
    shape = struct.unpack(f">{content[3]}I", content[4:start].ljust(start - 4, b"\0"))
    if len(content) - start != (promised := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{path.name} is damaged: it promises {promised:,} bytes, and holds {len(content) - start:,}.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))


def read_npz(path: Path) -> Split:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise InputError(f"{path.name} unpacks to more than the limit of {MAX_ARRAY_BYTES // 2**30} GiB.")
        with np.load(path, allow_pickle=False) as file:
            train = _keys(file, TRAINING_WORDS) or _keys(file, ("",))
            if train is None:
                raise InputError(
                    f"{path.name} needs arrays named images and labels, or x and y. "
                    f"It has: {', '.join(file) or 'none'}."
                )
            held_out = _keys(file, TEST_WORDS) or _keys(file, VALIDATION_WORDS)
            unused = tuple(key for key in file if key not in (*train, *(held_out or ())))
            return Split(_arrays(file, *train), _arrays(file, *held_out) if held_out else None, unused)
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        pickled = "pickle" in str(error)
        cause = (
            "it holds Python objects, which are never unpickled. Save plain arrays." if pickled else first_line(error)
        )
        raise InputError(f"Cannot read {path.name}: {cause}") from error


def _keys(file: Iterable[str], parts: Sequence[str]) -> tuple[str, str] | None:
    """The keys of one split's inputs and labels, however they are spelt: `x_train`, `trainX`, `train_set_x`."""
    keys = {re.sub(r"[\W_]|(?<=[a-z_])set", "", key.lower()): key for key in file}
    for part in parts:
        inputs, labels = (
            next((keys[form] for name in names for form in (name + part, part + name) if form in keys), None)
            for names in (_INPUT_KEYS, _LABEL_KEYS)
        )
        if inputs and labels:
            return inputs, labels
    return None


def _arrays(file: Any, inputs: str, labels: str) -> Arrays:
    return Arrays(np.asarray(file[inputs]), np.asarray(file[labels]), inputs)
