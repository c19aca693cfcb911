"""From arrays as people save them to Data: channels first or last, bytes or floats, any kind of label."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import InputError
from .array_files import Arrays, Split
from .samples import Data, TensorSamples, split

_CHANNEL_COUNTS = (1, 3, 4)


def array_data(name: str, arrays: Split) -> Data:
    """Its `fit_to` is the data's own shape, until a network asks for another."""
    parts = [part for part in arrays if part is not None]
    labels = [_labels(part, name) for part in parts]
    if labels[0].dtype.kind in "US":
        names = np.unique(np.concatenate(labels))
        labels = [np.searchsorted(names, some) for some in labels]
    inputs = [_inputs(part.inputs, name) for part in parts]
    samples = [
        TensorSamples([torch.from_numpy(x), torch.from_numpy(y.astype(np.int64))])
        for x, y in zip(inputs, labels, strict=True)
    ]
    train, held_out = split(samples[0]) if len(samples) == 1 else samples
    low, high = (-1.0, 1.0) if inputs[0].dtype == np.uint8 else (float(inputs[0].min()), float(inputs[0].max()))
    classes = max(int(some.max()) for some in labels) + 1
    return Data(name, train, held_out, classes, fit_to=inputs[0].shape[1:], value_range=(low, max(high, low + 1e-6)))


def _labels(arrays: Arrays, name: str) -> NDArray[Any]:
    labels = arrays.labels
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if arrays.inputs.ndim < 2 or arrays.inputs.size == 0 or labels.shape != arrays.inputs.shape[:1]:
        raise InputError(
            f"{name} needs one label for each sample; its shapes are {arrays.inputs.shape} and {labels.shape}."
        )
    if labels.dtype.kind not in "US" and (
        labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels < 2**31) & (labels % 1 == 0)).all()
    ):
        raise InputError(f"The labels in {name} must be names, or whole numbers from 0.")
    return labels


def _inputs(inputs: NDArray[Any], name: str) -> NDArray[Any]:
    if inputs.dtype.kind not in "biuf" or (inputs.dtype.kind == "f" and not np.isfinite(inputs).all()):
        raise InputError(f"The samples in {name} must all be finite numbers.")
    if inputs.ndim == 2 and (side := math.isqrt(inputs.shape[1])) >= 8 and side**2 == inputs.shape[1]:
        inputs = inputs.reshape(-1, side, side)  # Flattened pictures; a network that wants them flat gets them so.
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] in _CHANNEL_COUNTS and inputs.shape[1] not in (1, 3):
        inputs = inputs[..., :3].transpose(0, 3, 1, 2)
    if inputs.ndim == 4 and inputs.min() >= 0 and 32 < inputs.max() <= 255:
        return np.ascontiguousarray(inputs, dtype=np.uint8)
    return np.ascontiguousarray(inputs, dtype=np.float32)
