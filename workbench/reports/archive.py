"""Packs the files of several runs into one ZIP archive."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterable


def zip_archive(files: Iterable[tuple[str, bytes]], extension: str) -> bytes:
    """Return an archive of files, each given as its name without `extension` and its content. Repeats are numbered."""
    content = io.BytesIO()
    counts: Counter[str] = Counter()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for stem, data in files:
            counts[stem] += 1
            number = f"-{counts[stem]}" if counts[stem] > 1 else ""
            archive.writestr(f"{stem}{number}{extension}", data)
    return content.getvalue()
