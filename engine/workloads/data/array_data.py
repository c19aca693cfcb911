"""Turn arrays as people save them into Data: channels first or last, bytes or floats, and any kind of label.

Values stay as they are unless they are clearly 8-bit pixels, and that is decided once for all the splits.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import InputError
from .array_files import ArraySplits, LabelledArrays, require_room
from .samples import Data, TensorSamples, split
from .summary import ONE_CLASS_WARNING, format_shape, short_list, summarize

Array = NDArray[Any]
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_UNSCALED_VALUE = 32  # A network trains on values up to about this without scaling.
_SAMPLES_SURVEYED = 1000
_USUAL_PIXEL_RANGES = ((0, 1), (-1, 1), *((0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)))
UNSCALED_WARNING = "The data's values are large and are not scaled. If the loss diverges, scale them."
_RESIZING_OVERSHOOT = 0.1  # As a fraction of the range. Bicubic resizing goes a little past black and white.


def array_data(name: str, arrays: ArraySplits, shape: tuple[int, ...] | None = None) -> Data:
    """Return the arrays as Data whose `fit_to` is their own shape. `shape` is what the network takes, if known."""
    splits = [arrays.train] if arrays.held_out is None else [arrays.train, arrays.held_out]
    labels, class_names = _number_labels([_flat_labels(part, name) for part in splits], name)
    classes = max(int(part.max()) for part in labels) + 1

    saved = [part.inputs for part in splits]
    _check_inputs(saved, name)
    low = min(float(part.min()) for part in saved)
    high = max(float(part.max()) for part in saved)
    are_pixels = _are_8_bit_pixels(saved, low, high)
    inputs = [_convert(_channels_first(part, shape), np.uint8 if are_pixels else np.float32, name) for part in saved]

    samples = [TensorSamples([torch.from_numpy(x), torch.from_numpy(y)]) for x, y in zip(inputs, labels, strict=True)]
    train, held_out = split(samples[0]) if len(samples) == 1 else samples

    values = f"samples of {format_shape(saved[0].shape[1:])}"
    if saved[0].shape != inputs[0].shape:
        values += f", read as {format_shape(inputs[0].shape[1:])}"
    scaling = "scaled as pixels (0 is -1, 255 is 1)" if are_pixels else "used as they are"
    values += f"; values from {low:.4g} to {high:.4g}, {scaling}"
    if arrays.unused:
        values += f"; not read: {short_list(arrays.unused)}"
    first_label = min(int(part.min()) for part in labels)
    reading = summarize(
        train,
        held_out,
        classes=classes,
        class_names=short_list(class_names) if class_names else f"labels {first_label} to {classes - 1}",
        sources=[part.source for part in splits],
        values=values,
    )
    return Data(
        name,
        train,
        held_out,
        classes,
        fit_to=inputs[0].shape[1:],
        value_range=(-1.0, 1.0) if are_pixels else (low, max(high, low + 1e-6)),
        pixel_range=(-1.0, 1.0) if are_pixels else _usual_pixel_range(low, high, saved[0].dtype),
        reading=reading,
        warnings=(*_label_warnings(labels, class_names), *_value_warnings(saved, are_pixels)),
    )


def _convert(inputs: Array, dtype: type[np.generic], name: str) -> Array:
    """Return a contiguous array of `dtype`, if there is room for the copy that this may take."""
    if inputs.dtype != dtype or not inputs.flags.c_contiguous:
        require_room(inputs.size * np.dtype(dtype).itemsize, f"As {np.dtype(dtype)}, {name}")
    return np.ascontiguousarray(inputs, dtype)


def _flat_labels(arrays: LabelledArrays, name: str) -> Array:
    """Return one label for each sample, either all strings or all int64."""
    labels = arrays.labels
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all()
    if is_one_hot and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if arrays.inputs.ndim < 2 or arrays.inputs.size == 0 or labels.shape != arrays.inputs.shape[:1]:
        raise InputError(
            f"{name} needs one label for each sample; its shapes are {arrays.inputs.shape} and {labels.shape}."
        )
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    if labels.dtype.kind == "U":
        return np.char.strip(labels)
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels < 2**31) & (labels % 1 == 0)).all():
        raise InputError(f"The labels in {name} must be names, or whole numbers from 0.")
    return labels.astype(np.int64)


def _number_labels(labels: list[Array], name: str) -> tuple[list[Array], list[str]]:
    """Return each split's labels as numbers, and the class names if the labels were names."""
    are_names = [part.dtype.kind == "U" for part in labels]
    if not any(are_names):
        return labels, []
    if not all(are_names):
        raise InputError(f"In {name}, one split's labels are names and the other's are numbers. Use one kind in both.")
    names = np.unique(np.concatenate(labels))
    return [np.searchsorted(names, part).astype(np.int64) for part in labels], names.tolist()


def _check_inputs(inputs: Sequence[Array], name: str) -> None:
    """Refuse values that are not finite in fp32, and splits whose samples cannot be given one shape."""
    limit = np.finfo(np.float32).max
    for part in inputs:
        if part.dtype.kind not in "biuf" or not -limit <= float(part.min()) <= float(part.max()) <= limit:
            raise InputError(f"The samples in {name} must all be finite numbers.")
    train_shape = _channels_first(inputs[0], None).shape[1:]
    held_out_shape = _channels_first(inputs[-1], None).shape[1:]
    can_resize = len(train_shape) == len(held_out_shape) == 3 and inputs[0].ndim > 2
    if train_shape != held_out_shape and not can_resize:
        raise InputError(
            f"In {name}, a training sample has the shape {train_shape}, and a held-out one {held_out_shape}."
        )


def _are_8_bit_pixels(inputs: Sequence[Array], low: float, high: float) -> bool:
    """Return whether the values are whole numbers that use the range from 0 to 255, in the shape of images."""
    train = inputs[0]
    if train.ndim > 4 or low < 0 or not _MAX_UNSCALED_VALUE < high <= 255:
        return False
    # One large cell does not make a table a picture.
    many_are_bright = bool(np.mean(train[:_SAMPLES_SURVEYED] > _MAX_UNSCALED_VALUE) >= 0.01)
    if train.dtype == np.uint8 and _channels_first(train, None).ndim == 4:
        look_like_images = train.ndim > 2 or many_are_bright
    else:
        look_like_images = many_are_bright and (train.ndim > 2 or (high == 255 and train.shape[1] >= 64))
    if not look_like_images:
        return False
    return all(part.dtype.kind != "f" or np.array_equal(part, part.astype(np.uint8)) for part in inputs)


def _usual_pixel_range(low: float, high: float, dtype: np.dtype[Any]) -> tuple[float, float] | None:
    """Return the values of black and white, or None if the data fits no usual range, as when it is standardised."""
    if dtype == np.uint8 and high > 1:
        return 0.0, 255.0
    for black, white in _USUAL_PIXEL_RANGES:
        margin = _RESIZING_OVERSHOOT * (white - black) if dtype.kind == "f" else 0
        uses_the_range = white == 1 or high > white / 8
        if black - margin <= low and high <= white + margin and uses_the_range:
            return float(black), float(white)
    return None


def _channels_first(inputs: Array, shape: tuple[int, ...] | None) -> Array:
    """Return images as (N, C, H, W), and anything else unchanged. `shape` is what the network takes, if known."""
    if inputs.ndim == 2:
        side = math.isqrt(inputs.shape[1])
        may_be_flattened_images = side >= 8 and side**2 == inputs.shape[1]
        network_takes_rows = shape is not None and len(shape) == 1  # Rows are never resized.
        return inputs.reshape(-1, 1, side, side) if may_be_flattened_images and not network_takes_rows else inputs
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim != 4 or inputs.shape[1:] == shape:
        return inputs
    _, first, second, last = inputs.shape
    is_channels_last = (last in _CHANNEL_COUNTS and first not in (1, 3)) or last < first == second
    if not is_channels_last:
        return inputs
    network_takes_four = bool(shape and shape[0] == 4)
    if last == 4 and not network_takes_four:
        inputs = inputs[..., :3]  # Drop the alpha channel.
    return inputs.transpose(0, 3, 1, 2)


def _label_warnings(labels: Sequence[Array], class_names: Sequence[str]) -> list[str]:
    warnings = []
    if len(np.unique(np.concatenate(labels))) == 1:
        warnings.append(ONE_CLASS_WARNING)
    untrained = np.setdiff1d(labels[-1], labels[0]).tolist()
    if untrained:
        shown = short_list([class_names[label] for label in untrained] if class_names else untrained)
        warnings.append(f"Some held-out samples are of classes that have no training sample: {shown}.")
    return warnings


def _value_warnings(inputs: Sequence[Array], are_pixels: bool) -> list[str]:
    warnings = []
    peaks = [max(abs(float(part.min())), abs(float(part.max()))) for part in inputs]
    if min(peaks) <= 1 and max(peaks) > 100:
        warnings.append(
            f"The training values reach {peaks[0]:.4g}, and the held-out ones {peaks[-1]:.4g}. "
            "If the two were scaled differently, the accuracy is wrong."
        )
    if not are_pixels and np.abs(inputs[0][:_SAMPLES_SURVEYED].astype(np.float32)).mean() > _MAX_UNSCALED_VALUE:
        warnings.append(UNSCALED_WARNING)
    return warnings
