"""Load a folder of images that has a subfolder for each class, as ImageNet does. Images are read when needed."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .image_files import Array, ImageSize, PixelScales, find_pixel_scales, read_image, read_image_size
from .image_layout import PathsByClass, read_layout
from .samples import Batch, Data, Samples, split
from .summary import short_list, summarize

_DEFAULT_SHAPE = (3, 224, 224)
_SIZE_FOR_FLAT_INPUTS = (64, 64)
_MAX_NATIVE_SIDE = 512
_CLASSES_SURVEYED = 8
_IMAGES_SURVEYED = 200
_MAX_DECODING_THREADS = 8


@dataclass(frozen=True)
class ImageSamples:
    """Image files with their labels. A batch is bytes, or floats from -1 to 1 if any image has more than 8 bits."""

    paths: Sequence[str]
    labels: Tensor
    size: ImageSize
    scales: PixelScales

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Tensor) -> Batch:
        threads = min(os.cpu_count() or 1, _MAX_DECODING_THREADS)
        with ThreadPoolExecutor(threads) as pool:  # Pillow releases the GIL while it decodes.
            images = list(pool.map(self._read, indices.tolist()))
        if any(image.dtype != np.uint8 for image in images):
            images = [image / np.float32(127.5) - 1 if image.dtype == np.uint8 else image for image in images]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), self.labels[indices]

    def _read(self, index: int) -> Array:
        return read_image(self.paths[index], self.size, self.scales)


def folder_data(root: Path, shape: tuple[int, ...] | None) -> Data:
    """Return a folder's images as Data. `shape` is what the network takes, if known."""
    layout = read_layout(root)
    class_names = list(layout.train)
    shape = shape or _native_shape(layout.train)
    width, height = (shape[-1], shape[-2]) if len(shape) > 1 else _SIZE_FOR_FLAT_INPUTS
    all_paths = [path for paths in (*layout.train.values(), *layout.held_out.values()) for path in paths]
    scales = find_pixel_scales(all_paths[:: math.ceil(len(all_paths) / _IMAGES_SURVEYED)])

    def samples_of(files: PathsByClass) -> Samples:
        paths = [path for name in class_names for path in files.get(name, ())]
        labels = [label for label, name in enumerate(class_names) for _ in files.get(name, ())]
        return ImageSamples(paths, torch.tensor(labels), (width, height), scales)

    if layout.held_out:
        train, held_out = samples_of(layout.train), samples_of(layout.held_out)
    else:
        train, held_out = split(samples_of(layout.train))

    values = f"images fitted to {height}×{width}; {_describe_scales(scales)} scaled to -1 to 1"
    if layout.unused:
        values += f"; not read: {short_list(layout.unused)}"
    classes = len(class_names)
    reading = summarize(
        train, held_out, classes=classes, class_names=short_list(class_names), sources=layout.sources, values=values
    )
    return Data(root.resolve().name, train, held_out, classes, fit_to=shape, reading=reading, warnings=layout.warnings)


def _native_shape(files: PathsByClass) -> tuple[int, ...]:
    """Return the images' own shape if a few of them agree on a modest size, and otherwise the default."""
    sizes = set()
    for paths in list(files.values())[:_CLASSES_SURVEYED]:
        sizes |= {read_image_size(paths[0]), read_image_size(paths[-1])}
    width, height = sizes.pop()
    return _DEFAULT_SHAPE if sizes or max(width, height) > _MAX_NATIVE_SIDE else (3, height, width)


def _describe_scales(scales: PixelScales) -> str:
    ranges = []
    for noun, scale in (("values", scales.integers), ("floats", scales.floats)):
        if scale is not None:
            ranges.append(f"{noun} from {scale.black:.5g} to {scale.white:.5g}")
    return " or ".join(ranges) or "values from 0 to 255"
