"""A folder of images with a subfolder for each class, as ImageNet is laid out. Images are read as needed."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...errors import InputError, first_line
from .samples import Batch, Data, split

_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_HELD_OUT_NAMES = ("val", "valid", "validation", "test")
_USUAL_SHAPE = (3, 224, 224)


@dataclass(frozen=True)
class ImageSamples:
    paths: Sequence[str]
    labels: Tensor
    size: tuple[int, int]  # Width, then height.

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Tensor) -> Batch:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # Pillow decodes without the interpreter lock.
            images = list(pool.map(lambda index: np.asarray(_open(self.paths[index], self.size)), indices.tolist()))
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), self.labels[indices]


def folder_data(root: Path, shape: tuple[int, ...] | None) -> Data:
    """Without `shape`, images keep their size if a sample of them agrees on a modest one."""
    parts = {folder.name.lower(): folder for folder in _subfolders(root)}
    has_split = "train" in parts and bool(_by_class(parts["train"]))
    train = _by_class(parts["train"] if has_split else root)
    if not train:
        raise InputError(f"{root} has no images in subfolders. It needs one subfolder for each class.")
    apart = [_by_class(parts[name]) for name in _HELD_OUT_NAMES if has_split and name in parts]
    held_out = next((found for found in apart if found.keys() & train.keys()), None)
    if shape is None:
        (width, height), *others = {_open(paths[at], None).size for paths in list(train.values())[:8] for at in (0, -1)}
        shape = _USUAL_SHAPE if others or max(width, height) > 512 else (3, height, width)
    size = (shape[-1], shape[-2]) if len(shape) > 1 else (64, 64)

    def samples(files: dict[str, list[str]]) -> ImageSamples:
        labelled = [(path, label) for label, name in enumerate(train) for path in files.get(name, ())]
        return ImageSamples([path for path, _ in labelled], torch.tensor([label for _, label in labelled]), size)

    both = (samples(train), samples(held_out)) if held_out else split(samples(train))
    return Data(root.resolve().name, *both, classes=len(train), fit_to=shape)


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(
            path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
        )
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error


def _by_class(folder: Path) -> dict[str, list[str]]:
    found = {subfolder.name: _images(subfolder) for subfolder in _subfolders(folder)}
    return {name: paths for name, paths in found.items() if paths}


def _images(folder: Path) -> list[str]:
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        named = (Path(parent, name) for name in names if name.lower().endswith(_ENDINGS) and not name.startswith("."))
        paths += [str(path) for path in named if path.is_file() and path.stat().st_size]
    return sorted(paths)


def _open(path: str, size: tuple[int, int] | None) -> Image.Image:
    """In RGB, and if `size` is given, scaled and cropped about the centre to that."""
    try:
        with Image.open(path) as file:
            if size:
                file.draft("RGB", size)  # A JPEG decodes several times faster at a fraction of its size.
            image = ImageOps.exif_transpose(file) or file
            if image.mode.startswith("I"):  # Sixteen bits, which `convert` would clip to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}. Remove or replace it.") from error
    return ImageOps.fit(image, size, Image.Resampling.BILINEAR) if size else image
