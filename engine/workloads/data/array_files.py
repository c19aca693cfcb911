"""Labelled arrays in IDX and `.npz` files. Nothing is unpickled."""

import math
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, first_line
from ...runs.outside_files import read_bytes, unpack

MAX_ARRAY_BYTES = 16 * 2**30
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_INPUT_KEYS = ("images", "x", "data", "inputs", "features", "image", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "target", "label", "arr_1")


@dataclass(frozen=True)
class Arrays:
    inputs: NDArray[Any]
    labels: NDArray[Any]


Split = tuple[Arrays, Arrays | None]  # For training, and held out if the files set some apart.


def idx_files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.glob("[!.]*") if re.search(r"images.idx\d", path.name, re.I) and path.is_file()
    )


def read_idx_folder(folder: Path) -> Split:
    files = idx_files(folder)
    held_out = next((path for path in files if re.search("t10k|test", path.name, re.I)), None)
    train = next((path for path in files if "train" in path.name.lower()), None)
    return read_idx_pair(train or files[0]), read_idx_pair(held_out) if train and held_out else None


def read_idx_pair(path: Path, labels: Path | None = None) -> Arrays:
    """Given one file, its partner is found by name, as `t10k-labels-idx1` for `t10k-images-idx3`."""
    first = _read_idx(path)
    second = _read_idx(labels or _partner(path, *(("labels", "images") if first.ndim == 1 else ("images", "labels"))))
    return Arrays(second, first) if first.ndim == 1 else Arrays(first, second)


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
            train = _arrays(file, "") or _arrays(file, "train")
            if train is None:
                raise InputError(
                    f"{path.name} needs arrays named images and labels, or x and y. "
                    f"It has: {', '.join(file) or 'none'}."
                )
            return train, _arrays(file, "test") or _arrays(file, "val")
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


def _arrays(file: Any, part: str) -> Arrays | None:
    keys = {key.lower(): key for key in file}

    def find(names: tuple[str, ...]) -> str | None:
        spellings = [form for name in names for form in ((f"{name}_{part}", f"{part}_{name}") if part else (name,))]
        return next((keys[spelling] for spelling in spellings if spelling in keys), None)

    inputs, labels = find(_INPUT_KEYS), find(_LABEL_KEYS)
    return Arrays(np.asarray(file[inputs]), np.asarray(file[labels])) if inputs and labels else None
