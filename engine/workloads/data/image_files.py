"""One image file as pixels. Those of more than 8 bits keep all their levels, on a scale that the whole set shares."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ...errors import InputError, first_line

Array = NDArray[Any]
Size = tuple[int, int]  # Width, then height.
_WHOLE_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B"}


@dataclass(frozen=True)
class Levels:
    """The values that stand for black and white. Files do not say: a 16-bit PNG often holds a camera's 12 bits."""

    black: float
    white: float

    @staticmethod
    def covering(low: float, high: float, floats: bool) -> "Levels":
        usual = next((white for white in ((1, 255) if floats else _WHOLE_WHITES) if white / 4 <= high <= white), None)
        if low >= 0 and (usual or not floats):
            return Levels(0, usual or max(high, 255))
        return Levels(low, high) if high > low else Levels(low, low + 1)


def levels_of(paths: Iterable[str]) -> dict[bool, Levels]:
    """For deep images of floats (True), and of whole numbers (False), if there are any."""
    ends: dict[bool, list[float]] = {}
    for path in paths:
        with _naming(path):
            if (values := _deep_values(path)) is not None:
                ends.setdefault(values.dtype.kind == "f", []).extend([float(values.min()), float(values.max())])
    return {floats: Levels.covering(min(found), max(found), floats) for floats, found in ends.items()}


def size_of(path: str) -> Size:
    with _naming(path):
        if (values := _deep_values(path)) is not None:
            return values.shape[2], values.shape[1]
        with Image.open(path) as file:
            return (ImageOps.exif_transpose(file) or file).size


def pixels_of(path: str, size: Size, levels: dict[bool, Levels]) -> Array:
    """Height × width × RGB, scaled and cropped about the centre: bytes, or for a deep image floats from -1 to 1."""
    with _naming(path):
        if (values := _deep_values(path)) is None:
            return _bytes(path, size)
    floats = values.dtype.kind == "f"
    scale = levels.get(floats) or Levels.covering(float(values.min()), float(values.max()), floats)
    planes = [np.asarray(_fitted(Image.fromarray(np.ascontiguousarray(one, np.float32)), size)) for one in values]
    scaled = (np.stack(planes * (3 // len(planes)), -1) - scale.black) * (2 / (scale.white - scale.black)) - 1
    return scaled.astype(np.float32)


def _bytes(path: str, size: Size) -> Array:
    with Image.open(path) as file:
        file.draft("RGB", size)  # A JPEG decodes several times faster at a fraction of its size.
        image = ImageOps.exif_transpose(file) or file
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(_fitted(image.convert("RGB"), size))


def _fitted(image: Image.Image, size: Size) -> Image.Image:
    return ImageOps.fit(image, size, Image.Resampling.BILINEAR)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}. Remove or replace it.") from error


def _deep_values(path: str) -> Array | None:
    """One or three channels × height × width, or None for an image of 8 bits or fewer."""
    if path.lower().endswith((".jpg", ".jpeg")):
        return None
    values = _beyond_pillow(path) if path.lower().endswith((".tif", ".tiff")) else None
    if values is None and (values := _through_pillow(path)) is None:
        return None
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values


def _beyond_pillow(path: str) -> Array | None:
    """Pillow refuses or garbles a deep TIFF of colour floats, of other floats than 32-bit ones, or in planes."""
    import tifffile

    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.dtype is None or page.dtype.itemsize == 1:
            return None
        channels, floats = page.samplesperpixel, page.dtype.kind == "f"
        if (floats and page.dtype.itemsize != 4) or (channels > 1 and (floats or page.axes == "SYX")):
            if channels not in (1, 3, 4) or page.axes not in ("YX", "YXS", "SYX"):
                raise ValueError("it is neither grey nor RGB")
            if page.size > 3 * (Image.MAX_IMAGE_PIXELS or math.inf):
                raise ValueError("it is too large")
            values = page.asarray()
            return (values if page.axes == "SYX" else np.atleast_3d(values).transpose(2, 0, 1))[:3]
    return None


def _through_pillow(path: str) -> Array | None:
    with Image.open(path) as file:
        if file.mode.startswith(("I", "F")):
            return np.asarray(ImageOps.exif_transpose(file))[None]
        if not (file.mode.startswith("RGB") and file.tile and _raw_mode(file.tile[0].args)[-3:] in _OTHER_BYTE):
            return None
        # Pillow gives only the high byte of 16-bit colour. Told that the byte order is the other, it gives the low one.
        with Image.open(path) as again:
            again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]
            high, low = (np.asarray(ImageOps.exif_transpose(one), np.int32)[..., :3] for one in (file, again))
    return (256 * high + low).transpose(2, 0, 1)


def _raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _swapped(arguments: Any) -> Any:
    mode = _raw_mode(arguments)
    other = mode[:-3] + _OTHER_BYTE[mode[-3:]]
    return (other, *arguments[1:]) if isinstance(arguments, tuple) else other
