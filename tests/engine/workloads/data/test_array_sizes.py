"""An array file's size is checked from its header, before anything is unpacked, and the header may be false."""

import gzip
import io
import struct
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from lanework.engine import InputError
from lanework.engine.workloads.data import array_files


def idx_header(*shape, dtype_code=0x08):
    return bytes([0, 0, dtype_code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


@pytest.mark.parametrize("pack", [gzip.compress, bytes])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx_header(2**14 + 1, 1024, 1024), "16.00 GiB, which is more than the limit of 16 GiB"),
        (idx_header(2**12, 1024, 1024, dtype_code=0x0E), "32.00 GiB, which is more than the limit"),
        (idx_header(2**12, 1024, 1024), "4.00 GiB, and this machine has 1.00 GiB of memory free"),
        (idx_header(2, 3, 3) + bytes(10_000), "declares 18 bytes, and it holds more"),
        (idx_header(2, 3, 3) + bytes(17), "declares 18 bytes, and it holds 17"),
        (idx_header(2, 3, 3)[:-1], "ends inside its header"),
        (idx_header(0, 2**32 - 1, 2**32 - 1), "is empty"),
    ],
    ids=["over the limit", "doubles", "over free memory", "too long", "too short", "cut header", "empty"],
)
def test_an_idx_file_is_judged_by_its_header(tmp_path, monkeypatch, pack, content, message):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    path = tmp_path / "images-idx3-ubyte.gz"
    path.write_bytes(pack(content))
    with pytest.raises(InputError, match=message):
        array_files.read_idx_pair(path)


def test_big_endian_idx_values_are_read_right(tmp_path):
    values = np.arange(18).reshape(2, 3, 3) * 1.5
    images = idx_header(2, 3, 3, dtype_code=0x0D) + values.astype(">f4").tobytes()
    (tmp_path / "images-idx3.gz").write_bytes(gzip.compress(images))
    (tmp_path / "labels-idx1").write_bytes(idx_header(2) + bytes([1, 0]))
    np.testing.assert_array_equal(array_files.read_idx_pair(tmp_path / "images-idx3.gz").inputs, values)


def test_an_npz_file_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "MAX_ARRAY_BYTES", 1000)
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((10, 100)), y=np.zeros(10))
    with pytest.raises(InputError, match="more than the limit"):
        array_files.read_npz(tmp_path / "d.npz")


@pytest.mark.parametrize("dtype", ["|u1", "<U0"])
def test_an_npz_header_that_declares_more_than_it_holds(tmp_path, dtype):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(InputError, match="declares 1,000,000,000,000 bytes, and it holds 0"):
        array_files.read_npz(tmp_path / "d.npz")
