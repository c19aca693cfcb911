"""One image file as pixels. Those of more than 8 bits keep all their levels, on a scale that the whole set shares."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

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
        with _opened(path) as file:
            if (values := _deep_values(file, path)) is not None:
                ends.setdefault(file.mode == "F", []).extend([float(values.min()), float(values.max())])
    return {floats: Levels.covering(min(found), max(found), floats) for floats, found in ends.items()}


def size_of(path: str) -> Size:
    with _opened(path) as file:
        return (ImageOps.exif_transpose(file) or file).size


def pixels_of(path: str, size: Size, levels: dict[bool, Levels]) -> Array:
    """Height × width × RGB, scaled and cropped about the centre: bytes, or for a deep image floats from -1 to 1."""
    with _opened(path) as file:
        if (values := _deep_values(file, path)) is not None:
            floats = file.mode == "F"
            scale = levels.get(floats) or Levels.covering(float(values.min()), float(values.max()), floats)
            planes = [np.asarray(_fitted(Image.fromarray(plane), size)) for plane in values]
            scaled = (np.stack(planes * (3 // len(planes)), -1) - scale.black) * (2 / (scale.white - scale.black)) - 1
            return scaled.astype(np.float32)
        file.draft("RGB", size)  # A JPEG decodes several times faster at a fraction of its size.
        image = ImageOps.exif_transpose(file) or file
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(_fitted(image.convert("RGB"), size))


def _fitted(image: Image.Image, size: Size) -> Image.Image:
    return ImageOps.fit(image, size, Image.Resampling.BILINEAR)


@contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}. Remove or replace it.") from error


def _deep_values(file: ImageFile.ImageFile, path: str) -> Array | None:
    """Channels × height × width as floats, or None for an image of 8 bits or fewer."""
    if file.mode.startswith(("I", "F")):
        values = np.asarray(ImageOps.exif_transpose(file), np.float32)[None]
        if not np.isfinite(values).all():
            raise ValueError("some of its values are not finite")
        return values
    if not (file.mode.startswith("RGB") and file.tile and _raw_mode(file.tile[0].args)[-3:] in _OTHER_BYTE):
        return None
    # Pillow gives only the high byte of 16-bit colour. Told that the byte order is the other, it gives the low one.
    with Image.open(path) as again:
        again.tile = [tile._replace(args=_swapped(tile.args)) for tile in again.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(one), np.float32)[..., :3] for one in (file, again))
    return np.ascontiguousarray((256 * high + low).transpose(2, 0, 1))


def _raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _swapped(arguments: Any) -> Any:
    mode = _raw_mode(arguments)
    other = mode[:-3] + _OTHER_BYTE[mode[-3:]]
    return (other, *arguments[1:]) if isinstance(arguments, tuple) else other
