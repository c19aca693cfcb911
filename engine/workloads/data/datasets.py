"""Load the data that the settings name, or a Workload's own, as Data."""

import math
import socket
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ...errors import InputError, first_line
from ...runs.folders import home, make_folder
from ...spec.settings import Settings
from ..input_shape import input_shape_of
from ..workload import Workload
from . import array_files
from .array_data import array_data
from .array_files import ArraySplits, LabelledArrays
from .image_folder import folder_data
from .samples import Data, TensorSamples, split
from .summary import format_shape, summarize
from .user_data import user_data

_MAX_SYNTHETIC_VALUES = 2**25
_MIN_SYNTHETIC_SAMPLES = 10
_MAX_SYNTHETIC_SAMPLES = 2560
_TORCHVISION_DATASETS = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_FIT_ANY_SHAPE = ("digits", "synthetic")
_DOWNLOAD_TIMEOUT_S = 30


def load_data(workload: Workload, settings: Settings) -> Data:
    """Return the data to train on: what `settings.data` names, else the Workload's own, else the digits."""
    name = settings.data
    if name is None and workload.data is not None:
        return user_data(workload.data, workload.held_out)
    if name is None or name in _FIT_ANY_SHAPE:
        shape = settings.input_shape or input_shape_of(workload)
        return _synthetic(shape) if name == "synthetic" else _digits(shape)

    declared_shape = settings.input_shape or workload.input_shape or getattr(workload.model, "input_shape", None)
    declared_shape = tuple(declared_shape) if declared_shape else None
    data = _open(name, declared_shape)
    shape = settings.input_shape or input_shape_of(workload, preferred=data.fit_to)
    if shape == data.fit_to:
        return data
    if shape != declared_shape:  # The shape decides how images are cropped, and which axis holds the channels.
        data = _open(name, shape)
    if data.fit_to and len(data.fit_to) != 3 and math.prod(data.fit_to) != math.prod(shape):
        raise InputError(f"The samples in {data.name} have the shape {data.fit_to}, and the network takes {shape}.")
    if shape == data.fit_to:
        return data
    return replace(data, fit_to=shape, reading=f"{data.reading} Each is fitted to the network's {format_shape(shape)}.")


def native_shape(name: str | None) -> tuple[int, ...] | None:
    """Return the shape of one sample of the named data, or None if it takes whatever shape the network wants."""
    return None if name is None or name in _FIT_ANY_SHAPE else _open(name, None).fit_to


def _open(name: str, shape: tuple[int, ...] | None) -> Data:
    """Open a download, a folder, a file, or two IDX files that are given as IMAGES,LABELS."""
    if name in _TORCHVISION_DATASETS:
        return array_data(name, _download(name), shape)
    path = Path(name).expanduser()
    if path.is_dir():
        if not array_files.idx_files(path):
            return folder_data(path, shape)
        return array_data(path.resolve().name, array_files.read_idx_folder(path), shape)
    if path.is_file():
        if path.suffix.lower() == ".npz" or zipfile.is_zipfile(path):
            return array_data(path.name, array_files.read_npz(path), shape)
        return array_data(path.name, ArraySplits(array_files.read_idx_pair(path)), shape)
    images, _, labels = (Path(part).expanduser() for part in name.partition(","))
    if images.is_file():
        return array_data(images.name, ArraySplits(array_files.read_idx_pair(images, labels)), shape)
    choices = ", ".join([*_FIT_ANY_SHAPE, *_TORCHVISION_DATASETS])
    raise InputError(f"Unknown data {name!r}: there is no such file or folder, and it is none of {choices}.")


def _download(name: str) -> ArraySplits:
    """Return one of torchvision's data sets, downloading it the first time."""
    from torchvision import datasets

    folder = home() / "data"
    make_folder(folder)
    dataset_class = getattr(datasets, _TORCHVISION_DATASETS[name])
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)  # torchvision sets none, and some networks never answer.
    try:
        train = dataset_class(folder, train=True, download=True)
        test = dataset_class(folder, train=False, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download {name}; this machine may be offline ({first_line(error).rstrip(':')}). "
            f"Copy torchvision's files for it into {folder}, or use digits, which needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return ArraySplits(
        train=LabelledArrays(np.asarray(train.data), np.asarray(train.targets), "its training set"),
        held_out=LabelledArrays(np.asarray(test.data), np.asarray(test.targets), "its test set"),
    )


def _digits(shape: tuple[int, ...]) -> Data:
    """Return scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak): 1,797 images of 8×8."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None]
    images = (images - images.mean()) / images.std()
    train, held_out = split(TensorSamples([images, torch.tensor(digits.target).long()]))
    low, high = float(images.min()), float(images.max())
    values = f"images of 8×8, standardised to lie from {low:.2f} to {high:.2f}"
    return Data(
        "digits",
        train,
        held_out,
        classes=10,
        fit_to=shape,
        value_range=(low, high),
        pixel_range=(low, high),
        reading=summarize(train, held_out, classes=10, class_names="0 to 9", sources=["digits"], values=values),
    )


def _synthetic(shape: tuple[int, ...]) -> Data:
    """Return noise with random labels of two classes, which fit any classifier's outputs."""
    generator = torch.Generator().manual_seed(0)
    count = min(max(_MAX_SYNTHETIC_VALUES // math.prod(shape), _MIN_SYNTHETIC_SAMPLES), _MAX_SYNTHETIC_SAMPLES)
    inputs = torch.randn(count, *shape, generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    train, held_out = split(TensorSamples([inputs, labels]))
    values = "values drawn from a standard normal distribution"
    reading = summarize(train, held_out, classes=2, class_names="random", sources=["noise"], values=values)
    return Data("synthetic", train, held_out, classes=2, synthetic=True, reading=reading)
