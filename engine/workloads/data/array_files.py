"""Read labelled arrays from IDX and `.npz` files. Nothing is unpickled, and sizes are checked before unpacking."""

import gzip
import io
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
import psutil
from numpy.typing import NDArray

from ...errors import InputError, first_line
from .summary import TEST_WORDS, TRAINING_WORDS, VALIDATION_WORDS

MAX_ARRAY_BYTES = 16 * 2**30
_CHUNK_BYTES = 2**24
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_INPUT_KEYS = ("images", "x", "data", "inputs", "features", "image", "input", "imgs", "img", "arr0")
_LABEL_KEYS = ("labels", "y", "targets", "target", "label", "lbls", "arr1")


@dataclass(frozen=True)
class LabelledArrays:
    """The inputs and labels of one split, as they were saved."""

    inputs: NDArray[Any]
    labels: NDArray[Any]
    source: str  # The file or the key that the inputs came from.


@dataclass(frozen=True)
class ArraySplits:
    """A data set's arrays, split as its files split them."""

    train: LabelledArrays
    held_out: LabelledArrays | None = None
    unused: tuple[str, ...] = ()  # Other arrays or files that were there.


def require_room(size_bytes: int, file_name: str) -> None:
    """Refuse data that is over the size limit, or that would not fit in the host's free memory."""
    size = f"{file_name} unpacks to {size_bytes / 2**30:,.2f} GiB"
    if size_bytes > MAX_ARRAY_BYTES:
        raise InputError(f"{size}, which is more than the limit of {MAX_ARRAY_BYTES // 2**30} GiB.")
    free_bytes = psutil.virtual_memory().available
    if size_bytes > free_bytes:
        raise InputError(f"{size}, and this machine has {free_bytes / 2**30:,.2f} GiB of memory free.")


def idx_files(folder: Path) -> list[Path]:
    """Return the IDX files of images in a folder."""
    return sorted(
        path for path in folder.glob("[!.]*") if re.search(r"images.idx\d", path.name, re.I) and path.is_file()
    )


def read_idx_folder(folder: Path) -> ArraySplits:
    """Read the training set in a folder of IDX files, and its held-out set if there is one."""
    files = idx_files(folder)
    held_out_word = re.compile(rf"(?<![a-z])({'|'.join((*TEST_WORDS, *VALIDATION_WORDS))})(?![a-z])")
    held_out_files = [path for path in files if held_out_word.search(path.name.lower())]
    other_files = [path for path in files if path not in held_out_files]
    train = next((path for path in other_files if "train" in path.name.lower()), (other_files or files)[0])
    # A folder may hold several data sets, as EMNIST's does, so take the held-out file with the most similar name.
    matches = get_close_matches(train.name, [path.name for path in held_out_files if path != train], n=1, cutoff=0)
    used = {name.removesuffix(".gz") for name in (train.name, *matches)}
    return ArraySplits(
        train=read_idx_pair(train),
        held_out=read_idx_pair(folder / matches[0]) if matches else None,
        unused=tuple(path.name for path in files if path.name.removesuffix(".gz") not in used),
    )


def read_idx_pair(path: Path, other_path: Path | None = None) -> LabelledArrays:
    """Read images and labels, in either order. Without `other_path`, the second file is found by its name."""
    array = _read_idx(path)
    if array.ndim == 1:
        images = _read_idx(other_path or _find_other_file(path, kind="labels", other_kind="images"))
        return LabelledArrays(images, array, path.name)
    labels = _read_idx(other_path or _find_other_file(path, kind="images", other_kind="labels"))
    return LabelledArrays(array, labels, path.name)


def _find_other_file(path: Path, *, kind: str, other_kind: str) -> Path:
    """Return the other file of a pair, such as `t10k-labels-idx1` for `t10k-images-idx3`."""

    def stem(name: str) -> str:
        return re.sub(r".idx\d|\.gz$", "", name.lower())

    wanted = stem(path.name).replace(kind, other_kind)
    found = [sibling for sibling in sorted(path.parent.iterdir()) if sibling != path and stem(sibling.name) == wanted]
    if kind not in path.name.lower() or not found:
        raise InputError(
            f"Cannot find the {other_kind} that go with {path.name}. Name both files, as in IMAGES,LABELS."
        )
    return found[0]


def _read_idx(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            # Go by the content, since browsers unpack and rename downloads.
            is_gzipped = file.read(2) == _GZIP_MAGIC
            file.seek(0)
            return _parse_idx(gzip.GzipFile(fileobj=file) if is_gzipped else file, path.name)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path.name} is a damaged gzip file: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _parse_idx(file: io.BufferedIOBase, file_name: str) -> NDArray[Any]:
    """Read the header, and then no more bytes than it declares."""
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES or not 1 <= magic[3] <= 4:
        raise InputError(
            f"{file_name} is neither an IDX file nor an .npz file. This network takes images or arrays; "
            "a file of text needs a text network, such as hf:tiny-bert-classifier."
        )
    dtype, dimensions = np.dtype(_IDX_DTYPES[magic[2]]), magic[3]
    sizes = file.read(4 * dimensions)
    if len(sizes) < 4 * dimensions:
        raise InputError(f"{file_name} is damaged: it ends inside its header.")
    shape = struct.unpack(f">{dimensions}I", sizes)
    declared_bytes = math.prod(shape) * dtype.itemsize
    if declared_bytes == 0:
        raise InputError(f"{file_name} is empty: its header gives the shape {shape}.")
    require_room(declared_bytes, file_name)

    content = np.empty(declared_bytes, np.uint8)
    filled = 0
    while count := file.readinto(content[filled : filled + _CHUNK_BYTES].data):
        filled += count
    if filled < declared_bytes:
        raise _wrong_size(file_name, declared_bytes, f"{filled:,}")
    if file.read(1):
        raise _wrong_size(file_name, declared_bytes, "more")
    array = content.view(dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder("="))


def _wrong_size(name: str, declared_bytes: int, actual: str) -> InputError:
    return InputError(f"{name} is damaged: its header declares {declared_bytes:,} bytes, and it holds {actual}.")


def read_npz(path: Path) -> ArraySplits:
    """Read the inputs and labels in an `.npz` file, keeping its own split if it has one."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path.name)
    # zipfile raises RuntimeError for an encrypted member, and for a compression method that it lacks.
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path.name}: {first_line(error)}") from error


def _read_archive(archive: zipfile.ZipFile, file_name: str) -> ArraySplits:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    train_keys = _find_keys(members, TRAINING_WORDS) or _find_keys(members, ("",))
    if train_keys is None:
        raise InputError(
            f"{file_name} needs arrays named images and labels, or x and y. It has: {', '.join(members) or 'none'}."
        )
    held_out_keys = _find_keys(members, TEST_WORDS) or _find_keys(members, VALIDATION_WORDS)
    used = (*train_keys, *(held_out_keys or ()))
    # zipfile never unpacks more than a member's declared size, so this holds even if that size is false.
    require_room(sum(members[key].file_size for key in used), file_name)

    def read_split(inputs_key: str, labels_key: str) -> LabelledArrays:
        inputs = _read_npy(archive, members[inputs_key], file_name)
        return LabelledArrays(inputs, _read_npy(archive, members[labels_key], file_name), inputs_key)

    return ArraySplits(
        train=read_split(*train_keys),
        held_out=read_split(*held_out_keys) if held_out_keys else None,
        unused=tuple(key for key in members if key not in used),
    )


def _read_npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file_name: str) -> NDArray[Any]:
    """Read one array, after checking its header. NumPy would allocate whatever size the header declares."""
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"Cannot read {file_name}: it holds Python objects, which are never unpickled. Save plain arrays."
            )
        declared_bytes = math.prod(shape) * max(dtype.itemsize, 1)
        actual_bytes = member.file_size - file.tell()
        if declared_bytes > actual_bytes:
            raise _wrong_size(f"{member.filename} in {file_name}", declared_bytes, f"{actual_bytes:,}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _find_keys(keys: Iterable[str], split_words: Sequence[str]) -> tuple[str, str] | None:
    """Return the keys of one split's inputs and labels, however they are spelt: `x_train`, `trainX`, `train_set_x`."""
    by_plain_name = {re.sub(r"[\W_]|(?<=[a-z_])set", "", key.lower()): key for key in keys}

    def find(names: Sequence[str], split_word: str) -> str | None:
        for name in names:
            for spelling in (name + split_word, split_word + name):
                if spelling in by_plain_name:
                    return by_plain_name[spelling]
        return None

    for split_word in split_words:
        inputs_key, labels_key = find(_INPUT_KEYS, split_word), find(_LABEL_KEYS, split_word)
        if inputs_key and labels_key:
            return inputs_key, labels_key
    return None
