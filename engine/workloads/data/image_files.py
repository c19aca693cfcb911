"""Read one image file as pixels. Images of more than 8 bits keep their precision, on one scale for the data set."""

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
ImageSize = tuple[int, int]  # Width, then height, as in Pillow.
_INTEGER_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_FLOAT_WHITES = (1, 255)
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B"}  # The endings of Pillow's raw modes.


@dataclass(frozen=True)
class PixelScale:
    """The values that stand for black and white. Files do not say: a 16-bit PNG often holds a camera's 12 bits."""

    black: float
    white: float

    @staticmethod
    def covering(low: float, high: float, *, floats: bool) -> "PixelScale":
        """Return the usual scale that these values make good use of, or else their own range."""
        if low >= 0:
            for white in _FLOAT_WHITES if floats else _INTEGER_WHITES:
                if white / 4 <= high <= white:
                    return PixelScale(0, white)
            if not floats:
                return PixelScale(0, max(high, 255))
        return PixelScale(low, high if high > low else low + 1)


@dataclass(frozen=True)
class PixelScales:
    """A data set's scales for images of more than 8 bits. Each is None if no such image was seen."""

    integers: PixelScale | None
    floats: PixelScale | None


def find_pixel_scales(paths: Iterable[str]) -> PixelScales:
    """Return the scales that cover all of these images."""
    integer_extremes: list[float] = []
    float_extremes: list[float] = []
    for path in paths:
        with _reporting_errors(path):
            values = _read_high_bit_depth(path)
        if values is not None:
            extremes = float_extremes if values.dtype.kind == "f" else integer_extremes
            extremes += [float(values.min()), float(values.max())]

    def covering(extremes: list[float], *, floats: bool) -> PixelScale | None:
        return PixelScale.covering(min(extremes), max(extremes), floats=floats) if extremes else None

    return PixelScales(integers=covering(integer_extremes, floats=False), floats=covering(float_extremes, floats=True))


def read_image_size(path: str) -> ImageSize:
    """Return an image's size once it is turned upright."""
    with _reporting_errors(path):
        values = _read_high_bit_depth(path)
        if values is not None:
            return values.shape[2], values.shape[1]
        with Image.open(path) as file:
            return (ImageOps.exif_transpose(file) or file).size


def read_image(path: str, size: ImageSize, scales: PixelScales) -> Array:
    """Return an image as height × width × RGB, resized and cropped about its centre.

    The result is bytes, or floats from -1 to 1 for an image of more than 8 bits.
    """
    with _reporting_errors(path):
        values = _read_high_bit_depth(path)
        if values is None:
            return _read_8_bit(path, size)
    floats = values.dtype.kind == "f"
    scale = scales.floats if floats else scales.integers
    if scale is None:
        scale = PixelScale.covering(float(values.min()), float(values.max()), floats=floats)
    channels = [_resize(Image.fromarray(np.ascontiguousarray(channel, np.float32)), size) for channel in values]
    if len(channels) == 1:
        channels *= 3
    scaled = (np.stack(channels, -1) - scale.black) * (2 / (scale.white - scale.black)) - 1
    return scaled.astype(np.float32)


def _read_8_bit(path: str, size: ImageSize) -> Array:
    with Image.open(path) as file:
        file.draft("RGB", size)  # A JPEG decodes several times faster at a fraction of its size.
        image = ImageOps.exif_transpose(file) or file
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return _resize(image.convert("RGB"), size)


def _resize(image: Image.Image, size: ImageSize) -> Array:
    return np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR))


@contextmanager
def _reporting_errors(path: str) -> Iterator[None]:
    """Turn a decoder's error into one that names the file."""
    try:
        yield
    except (OSError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}. Remove or replace it.") from error


def _read_high_bit_depth(path: str) -> Array | None:
    """Return the values as (1 or 3 channels, height, width), or None for an image of 8 bits or fewer."""
    if path.lower().endswith((".jpg", ".jpeg")):
        return None
    values = _read_with_tifffile(path) if path.lower().endswith((".tif", ".tiff")) else None
    if values is None:
        values = _read_with_pillow(path)
    if values is not None and not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values


def _read_with_tifffile(path: str) -> Array | None:
    """Read a TIFF that Pillow refuses or garbles: colour floats, floats that are not 32-bit, or separate planes."""
    import tifffile

    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.dtype is None or page.dtype.itemsize == 1:
            return None
        floats = page.dtype.kind == "f"
        planar = page.axes == "SYX"
        if (floats and page.dtype.itemsize != 4) or (page.samplesperpixel > 1 and (floats or planar)):
            if page.samplesperpixel not in (1, 3, 4) or page.axes not in ("YX", "YXS", "SYX"):
                raise ValueError("it is neither grey nor RGB")
            if page.size > 3 * (Image.MAX_IMAGE_PIXELS or math.inf):
                raise ValueError("it is too large")
            values = page.asarray()
            if not planar:
                values = np.atleast_3d(values).transpose(2, 0, 1)
            return values[:3]
    return None


def _read_with_pillow(path: str) -> Array | None:
    """Read a grey image of integers or floats, or 16-bit colour. Any other image gives None."""
    with Image.open(path) as file:
        if file.mode.startswith(("I", "F")):
            return np.asarray(ImageOps.exif_transpose(file))[None]
        if not file.mode.startswith("RGB") or not file.tile:
            return None
        if _raw_mode(file.tile[0].args)[-3:] not in _OPPOSITE_BYTE_ORDER:
            return None
        # Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low byte.
        with Image.open(path) as swapped:
            swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
            high_bytes = np.asarray(ImageOps.exif_transpose(file), np.int32)[..., :3]
            low_bytes = np.asarray(ImageOps.exif_transpose(swapped), np.int32)[..., :3]
    return (256 * high_bytes + low_bytes).transpose(2, 0, 1)


def _raw_mode(decoder_args: Any) -> str:
    return str(decoder_args[0] if isinstance(decoder_args, tuple) and decoder_args else decoder_args)


def _swap_byte_order(decoder_args: Any) -> Any:
    mode = _raw_mode(decoder_args)
    swapped_mode = mode[:-3] + _OPPOSITE_BYTE_ORDER[mode[-3:]]
    return (swapped_mode, *decoder_args[1:]) if isinstance(decoder_args, tuple) else swapped_mode
