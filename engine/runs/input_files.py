"""Reads files that users supply: gzipped or not, in any Unicode encoding, and within size limits."""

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
_RETRY_PAUSES_S = (0.005, 0.01, 0.02, 0.05, *[0.1] * 30)
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def read_bytes(path: Path, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    """Return a file's content, or raise InputError if it cannot be read or has more than `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path.name} is larger than the limit of {limit // 2**20:,} MiB.")
        return retry_while_locked(path.read_bytes) if sys.platform == "win32" else path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def retry_while_locked(action: Callable[[], T]) -> T:
    """Call `action`, and retry for about three seconds while it raises PermissionError.

    Windows refuses to replace a file that is being read, and to read one that is being replaced. Both are brief.
    """
    for pause_s in _RETRY_PAUSES_S:
        try:
            return action()
        except PermissionError:
            time.sleep(pause_s)
    return action()


def unpack(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    """Decompress gzipped content, and return any other unchanged.

    The content decides, and not the name, because browsers decompress and rename downloads as they like.
    """
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        file = gzip.GzipFile(fileobj=io.BytesIO(content))
        chunks = []
        while chunk := file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            if file.tell() > limit:
                raise InputError(f"{name} unpacks to more than the limit of {limit // 2**20:,} MiB.")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}.") from error
    return b"".join(chunks)


def decode(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. An invalid byte becomes U+FFFD."""
    return content.decode(json.detect_encoding(content), errors="replace")


def parse_json(content: bytes, name: str) -> Any:
    """Parse JSON that may be gzipped. `name` is what error messages call the file."""
    try:
        return json.loads(decode(unpack(content, name)))
    except RecursionError as error:
        raise InputError(f"{name} is nested too deeply to be read.") from error
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from error
