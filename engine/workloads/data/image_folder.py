"""A folder of images with a subfolder for each class, as ImageNet is laid out. Images are read as needed."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .image_files import Levels, Size, levels_of, pixels_of, size_of
from .image_layout import ByClass, read_layout
from .reading import some, statement
from .samples import Batch, Data, split

_USUAL_SHAPE = (3, 224, 224)
_IMAGES_SURVEYED = 200


@dataclass(frozen=True)
class ImageSamples:
    paths: Sequence[str]
    labels: Tensor
    size: Size
    levels: dict[bool, Levels]

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Tensor) -> Batch:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # Pillow decodes without the interpreter lock.
            images = list(pool.map(lambda at: pixels_of(self.paths[at], self.size, self.levels), indices.tolist()))
        if any(image.dtype != np.uint8 for image in images):
            images = [image / np.float32(127.5) - 1 if image.dtype == np.uint8 else image for image in images]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), self.labels[indices]


def folder_data(root: Path, shape: tuple[int, ...] | None) -> Data:
    """Without `shape`, images keep their size if a sample of them agrees on a modest one."""
    layout = read_layout(root)
    if shape is None:
        (width, height), *others = {size_of(paths[at]) for paths in list(layout.train.values())[:8] for at in (0, -1)}
        shape = _USUAL_SHAPE if others or max(width, height) > 512 else (3, height, width)
    size = (shape[-1], shape[-2]) if len(shape) > 1 else (64, 64)
    everything = [path for part in (layout.train, layout.held_out) for paths in part.values() for path in paths]
    levels = levels_of(everything[:: -(-len(everything) // _IMAGES_SURVEYED)])

    def samples(files: ByClass) -> ImageSamples:
        labelled = [(path, label) for label, name in enumerate(layout.train) for path in files.get(name, ())]
        paths, labels = zip(*labelled, strict=True)
        return ImageSamples(paths, torch.tensor(labels), size, levels)

    whole = samples(layout.train)
    train, held_out = (whole, samples(layout.held_out)) if layout.held_out else split(whole)
    ranges = [f"{'floats' if floats else 'values'} from {s.black:.5g} to {s.white:.5g}" for floats, s in levels.items()]
    values = f"images fitted to {size[1]}×{size[0]}; {' or '.join(ranges) or 'values from 0 to 255'} scaled to -1 to 1"
    values += f"; not read: {some(layout.unused)}" if layout.unused else ""
    reading = statement(len(layout.train), some(list(layout.train)), train, held_out, layout.sources, values)
    name = root.resolve().name
    return Data(name, train, held_out, len(layout.train), fit_to=shape, reading=reading, warnings=layout.warnings)
