"""Reading JSON that came from elsewhere: gzipped or not, in any Unicode encoding, within limits."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from .errors import InputError

MAX_UNPACKED_BYTES = 2**30
_GZIP_MAGIC = b"\x1f\x8b"


def read_bytes(path: Path, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path.name} is larger than the limit of {limit // 2**20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def unpack(content: bytes, name: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
    """Gunzip by content, since browsers unpack and rename downloads as they like."""
    if not content.startswith(_GZIP_MAGIC):
        return content
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}.") from error
    if len(unpacked) > limit:
        raise InputError(f"{name} unpacks to more than the limit of {limit // 2**20} MiB.")
    return unpacked


def parse_json(content: bytes, name: str) -> Any:
    try:
        return json.loads(unpack(content, name))
    except RecursionError as error:
        raise InputError(f"{name} is nested too deeply to be read.") from error
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from error
