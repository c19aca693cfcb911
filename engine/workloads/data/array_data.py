"""From arrays as people save them to Data: channels first or last, bytes or floats, any kind of label.

Values stay as they are unless they are plainly 8-bit pixels, and that is decided once for all the splits.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import InputError
from .array_files import Arrays, Split
from .reading import ONE_CLASS, some, statement
from .samples import Data, TensorSamples, split

Array = NDArray[Any]
_CHANNEL_COUNTS = (1, 3, 4)
_SMALL = 32  # A network trains on values up to about this without scaling.


def array_data(name: str, arrays: Split, shape: tuple[int, ...] | None = None) -> Data:
    """Its `fit_to` is the data's own shape. `shape` is what the network takes, if that is known."""
    parts = [part for part in (arrays.train, arrays.held_out) if part is not None]
    labels, class_names = _numbered([_labels(part, name) for part in parts], name)
    raw = [part.inputs for part in parts]
    _require_sound(raw, name)
    pixels = _are_pixels(raw)
    low, high = min(float(x.min()) for x in raw), max(float(x.max()) for x in raw)
    inputs = [np.ascontiguousarray(_channels_first(x, shape), np.uint8 if pixels else np.float32) for x in raw]
    samples = [TensorSamples([torch.from_numpy(x), torch.from_numpy(y)]) for x, y in zip(inputs, labels, strict=True)]
    train, held_out = split(samples[0]) if len(samples) == 1 else samples
    classes = max(int(y.max()) for y in labels) + 1

    saved, taken = ("×".join(map(str, x.shape[1:])) for x in (raw[0], inputs[0]))
    layout = f"samples of {saved}" + ("" if saved == taken else f", read as {taken}")
    values = f"{layout}; values from {low:.4g} to {high:.4g}, " + (
        "scaled as pixels (0 is -1, 255 is 1)" if pixels else "used as they are"
    )
    values += f"; not read: {some(arrays.unused)}" if arrays.unused else ""
    names = some(class_names) if class_names else f"labels {min(int(y.min()) for y in labels)} to {classes - 1}"
    return Data(
        name,
        train,
        held_out,
        classes,
        fit_to=inputs[0].shape[1:],
        value_range=(-1.0, 1.0) if pixels else (low, max(high, low + 1e-6)),
        reading=statement(classes, names, train, held_out, [part.source for part in parts], values),
        warnings=tuple(_warnings(raw, labels, class_names, pixels)),
    )


def _labels(arrays: Arrays, name: str) -> Array:
    labels = arrays.labels
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if arrays.inputs.ndim < 2 or arrays.inputs.size == 0 or labels.shape != arrays.inputs.shape[:1]:
        raise InputError(
            f"{name} needs one label for each sample; its shapes are {arrays.inputs.shape} and {labels.shape}."
        )
    if labels.dtype.kind in "US":
        return np.char.strip(np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels)
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels < 2**31) & (labels % 1 == 0)).all():
        raise InputError(f"The labels in {name} must be names, or whole numbers from 0.")
    return labels.astype(np.int64)


def _numbered(labels: list[Array], name: str) -> tuple[list[Array], list[str]]:
    """Labels as numbers, and the classes' names if they came as names."""
    named = {part.dtype.kind == "U" for part in labels}
    if len(named) > 1:
        raise InputError(f"In {name}, one split's labels are names and the other's are numbers. Make them alike.")
    if not named.pop():
        return labels, []
    names = np.unique(np.concatenate(labels))
    return [np.searchsorted(names, part).astype(np.int64) for part in labels], names.tolist()


def _require_sound(inputs: Sequence[Array], name: str) -> None:
    limit = np.finfo(np.float32).max
    if not all(x.dtype.kind in "biuf" and -limit <= float(x.min()) <= float(x.max()) <= limit for x in inputs):
        raise InputError(f"The samples in {name} must all be finite numbers.")
    first, last = (_channels_first(x, None).shape[1:] for x in (inputs[0], inputs[-1]))
    if first != last and not (len(first) == len(last) == 3 and inputs[0].ndim > 2):
        raise InputError(f"In {name}, a training sample has the shape {first}, and a held-out one {last}.")


def _are_pixels(inputs: Sequence[Array]) -> bool:
    """Whole numbers from 0 to 255 that use the range. One large cell does not make a table a picture."""
    first, high = inputs[0], max(x.max() for x in inputs)
    if first.ndim > 4 or min(x.min() for x in inputs) < 0 or not _SMALL < high <= 255:
        return False
    if first.dtype == np.uint8 and _channels_first(first, None).ndim == 4:
        bright = first.ndim > 2 or np.mean(first[:1000] > _SMALL) >= 0.01
    else:
        bright = np.mean(first[:1000] > _SMALL) >= 0.01 and (first.ndim > 2 or (high == 255 and first.shape[1] >= 64))
    return bool(bright) and all(x.dtype.kind != "f" or np.array_equal(x, x.astype(np.uint8)) for x in inputs)


def _channels_first(inputs: Array, shape: tuple[int, ...] | None) -> Array:
    if inputs.ndim == 2 and (side := math.isqrt(inputs.shape[1])) >= 8 and side**2 == inputs.shape[1]:
        # Perhaps flattened pictures. A network that takes rows gets rows, and never resized ones.
        return inputs if shape and len(shape) == 1 else inputs.reshape(-1, 1, side, side)
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim != 4 or inputs.shape[1:] == shape:
        return inputs
    _, first, second, third = inputs.shape
    if (third in _CHANNEL_COUNTS and first not in (1, 3)) or third < first == second:
        has_alpha = third == 4 and not (shape and shape[0] == 4)
        return inputs[..., : 3 if has_alpha else None].transpose(0, 3, 1, 2)
    return inputs


def _warnings(inputs: Sequence[Array], labels: Sequence[Array], names: Sequence[str], pixels: bool) -> list[str]:
    found = [ONE_CLASS] if len(np.unique(np.concatenate(labels))) == 1 else []
    if unseen := np.setdiff1d(labels[-1], labels[0]).tolist():
        shown = some([names[label] for label in unseen] if names else unseen)
        found.append(f"Some held-out samples are of classes that have no training sample: {shown}.")
    sizes = [max(abs(float(x.min())), abs(float(x.max()))) for x in inputs]
    if min(sizes) <= 1 and max(sizes) > 100:
        found.append(
            f"The training values reach {sizes[0]:.4g}, and the held-out ones {sizes[-1]:.4g}. "
            "If the two were scaled differently, the accuracy is wrong."
        )
    if not pixels and np.abs(inputs[0][:1000].astype(np.float32)).mean() > _SMALL:
        found.append(f"The data's values reach {sizes[0]:.4g} and are not scaled. If the loss diverges, scale them.")
    return found
