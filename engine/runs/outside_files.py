"""Reading files that came from elsewhere: gzipped or not, in any Unicode encoding, within limits."""

import gzip
import io
import json
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError

T = TypeVar("T")

MAX_UNPACKED_BYTES = 2**30
_PAUSES_S = (0.005, 0.01, 0.02, 0.05, *[0.1] * 30)
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def read_bytes(path: Path, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path.name} is larger than the limit of {limit // 2**20:,} MiB.")
        return once_free(path.read_bytes) if sys.platform == "win32" else path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def once_free(use: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and to read one that is being replaced. Both are brief."""
    for pause_s in _PAUSES_S:
        try:
            return use()
        except PermissionError:
            time.sleep(pause_s)
    return use()


def unpack(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    """Gunzip by content, since browsers unpack and rename downloads as they like."""
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        file, chunks = gzip.GzipFile(fileobj=io.BytesIO(content)), []
        while chunk := file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            if file.tell() > limit:
                raise InputError(f"{name} unpacks to more than the limit of {limit // 2**20:,} MiB.")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}.") from error
    return b"".join(chunks)


def decode(content: bytes) -> str:
    """UTF-8, -16 or -32, with a byte-order mark or without. A byte that fits none becomes U+FFFD."""
    return content.decode(json.detect_encoding(content), errors="replace")


def parse_json(content: bytes, name: str) -> Any:
    try:
        return json.loads(decode(unpack(content, name)))
    except RecursionError as error:
        raise InputError(f"{name} is nested too deeply to be read.") from error
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from error
