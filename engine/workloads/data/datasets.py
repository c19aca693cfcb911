"""From a data set's name or path, or a Workload's own data, to Data."""

import math
import socket
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ...errors import InputError, first_line
from ...runs.folders import home
from ...spec.settings import Settings
from ..input_shape import input_shape_of
from ..workload import Workload
from . import array_files
from .array_data import array_data
from .array_files import Arrays, Split
from .image_folder import folder_data
from .own_data import own_data
from .reading import statement
from .samples import Data, TensorSamples, split

_SYNTHETIC_VALUES = 2**25
_DOWNLOADS = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_SHAPELESS = (None, "digits", "synthetic")  # These take whatever shape the network wants.
_DOWNLOAD_TIMEOUT_S = 30


def load_data(workload: Workload, settings: Settings) -> Data:
    name = settings.data
    if name is None and workload.data is not None:
        return own_data(workload.data, workload.held_out)
    if name is None or name in _SHAPELESS:
        shape = settings.input_shape or input_shape_of(workload)
        return _synthetic(shape) if name == "synthetic" else _digits(shape)
    declared = settings.input_shape or workload.input_shape or getattr(workload.model, "input_shape", None)
    declared = tuple(declared) if declared else None
    data = _open(name, declared)
    shape = settings.input_shape or input_shape_of(workload, data.fit_to)
    if shape == data.fit_to:
        return data
    if shape != declared:  # How images are cut and arrays laid out depends on it.
        data = _open(name, shape)
    if data.fit_to and len(data.fit_to) != 3 and math.prod(data.fit_to) != math.prod(shape):
        raise InputError(f"The samples in {data.name} have the shape {data.fit_to}, and the network takes {shape}.")
    fitted = "" if shape == data.fit_to else f" Each is fitted to the network's {'×'.join(map(str, shape))}."
    return replace(data, fit_to=shape, reading=f"{data.reading}{fitted}")


def native_shape(name: str | None) -> tuple[int, ...] | None:
    return None if name is None or name in _SHAPELESS else _open(name, None).fit_to


def _open(name: str, shape: tuple[int, ...] | None) -> Data:
    path = Path(name).expanduser()
    if name not in _DOWNLOADS and path.is_dir() and not array_files.idx_files(path):
        return folder_data(path, shape)
    return array_data(*_arrays(name), shape)


def _arrays(name: str) -> tuple[str, Split]:
    if name in _DOWNLOADS:
        return name, _download(name)
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve().name, array_files.read_idx_folder(path)
    if path.is_file():
        is_npz = path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)
        return path.name, array_files.read_npz(path) if is_npz else Split(array_files.read_idx_pair(path))
    images, _, labels = (Path(part).expanduser() for part in name.partition(","))
    if images.is_file():
        return images.name, Split(array_files.read_idx_pair(images, labels))
    choices = ", ".join(["digits", "synthetic", *_DOWNLOADS])
    raise InputError(f"Unknown data {name!r}: there is no such file or folder, and it is none of {choices}.")


def _download(name: str) -> Split:
    from torchvision import datasets

    folder, timeout = home() / "data", socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)  # torchvision sets none, and some networks never answer.
    try:
        sets = [getattr(datasets, _DOWNLOADS[name])(folder, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download {name}; this machine may be offline ({first_line(error).rstrip(':')}). "
            f"Copy torchvision's files for it into {folder}, or use digits, which needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    sources = "its training set", "its test set"
    train, test = (Arrays(np.asarray(s.data), np.asarray(s.targets), at) for s, at in zip(sets, sources, strict=True))
    return Split(train, test)


def _digits(shape: tuple[int, ...]) -> Data:
    """scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak): 1,797 images of 8×8."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None]
    images = (images - images.mean()) / images.std()
    samples = TensorSamples([images, torch.tensor(digits.target).long()])
    both, (low, high) = split(samples), (float(images.min()), float(images.max()))
    reading = statement(
        10, "0 to 9", *both, ["digits"], f"images of 8×8, standardised to lie from {low:.2f} to {high:.2f}"
    )
    return Data("digits", *both, 10, fit_to=shape, value_range=(low, high), reading=reading)


def _synthetic(shape: tuple[int, ...]) -> Data:
    """Noise with random labels of two classes, which any classifier has room for."""
    generator = torch.Generator().manual_seed(0)
    count = min(max(_SYNTHETIC_VALUES // math.prod(shape), 10), 2560)
    inputs = torch.randn(count, *shape, generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    both = split(TensorSamples([inputs, labels]))
    reading = statement(2, "random", *both, ["noise"], "values drawn from a standard normal distribution")
    return Data("synthetic", *both, classes=2, synthetic=True, reading=reading)
