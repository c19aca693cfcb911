"""From a data set's name, or a Workload's own data, to Data."""

import math
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..errors import InputError, unknown_name
from ..settings import Settings
from .input_shape import input_shape_of
from .samples import Data, DatasetSamples, Samples, TensorSamples, split
from .workload import Workload

_SYNTHETIC_VALUES = 2**25


def load_data(workload: Workload, settings: Settings) -> Data:
    if settings.data is None and workload.data is not None:
        samples = _own_samples(workload.data)
        train, held_out = (
            split(samples) if workload.held_out is None else (samples, _own_samples(workload.held_out))
        )
        return Data("the Workload's own", train, held_out)
    name = settings.data or "digits"
    if name not in _NAMED:
        raise unknown_name("data", name, _NAMED)
    return _NAMED[name](settings.input_shape or input_shape_of(workload))


def _digits(shape: tuple[int, ...]) -> Data:
    """scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak): 1,797 images of 8×8."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None]
    samples = TensorSamples([(images - images.mean()) / images.std(), torch.tensor(digits.target).long()])
    return Data("digits", *split(samples), classes=10, fit_to=shape)


def _synthetic(shape: tuple[int, ...]) -> Data:
    """Noise with random labels of two classes, which any classifier has room for."""
    generator = torch.Generator().manual_seed(0)
    count = min(max(_SYNTHETIC_VALUES // math.prod(shape), 10), 2560)
    inputs = torch.randn(count, *shape, generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    return Data("synthetic", *split(TensorSamples([inputs, labels])), classes=2, synthetic=True)


_NAMED = {"digits": _digits, "synthetic": _synthetic}


def _own_samples(data: Any) -> Samples:
    if isinstance(data, DataLoader):
        data = data.dataset
    if isinstance(data, IterableDataset) or not isinstance(data, Sized) or len(data) == 0:
        raise InputError("A Workload's data must be a Dataset with a length, or tensors, and not empty.")
    if not (isinstance(data, list | tuple) and all(map(torch.is_tensor, data))):
        return DatasetSamples(data)
    rows = [len(tensor) if tensor.dim() else 0 for tensor in data]
    if len(rows) < 2 or len(set(rows)) > 1 or rows[0] == 0:
        raise InputError(f"A Workload's tensors must be inputs and a target of equal length, not of {rows}.")
    return TensorSamples([tensor.detach().cpu() for tensor in data])
