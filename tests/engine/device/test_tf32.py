"""Each case runs in a fork, since some of PyTorch's initial TF32 settings cannot be written back."""

import multiprocessing
from contextlib import suppress
from functools import reduce

import pytest
import torch

from lanework.engine.device.tf32 import convolution_tf32_flipped, convolution_uses_tf32, matmul_uses_tf32
from lanework.engine.measure.peaks import measure_peaks

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

USER_SETTINGS = [
    {},
    {"fp32_precision": "tf32"},
    {"fp32_precision": "ieee"},
    {"cudnn.fp32_precision": "ieee"},
    {"cudnn.conv.fp32_precision": "ieee"},
    {"cuda.matmul.fp32_precision": "tf32"},
    {"cudnn.allow_tf32": False},
    {"cudnn.allow_tf32": True, "cuda.matmul.allow_tf32": True},
    {"cudnn.allow_tf32": False, "fp32_precision": "tf32"},
    {"cuda.matmul.allow_tf32": True, "cuda.matmul.fp32_precision": "ieee", "cudnn.rnn.fp32_precision": "ieee"},
]
NAMES = sorted({name for settings in USER_SETTINGS for name in settings})


def apply(settings):
    for name, value in settings.items():
        *path, attribute = name.split(".")
        setattr(reduce(getattr, path, torch.backends), attribute, value)


def read_settings():
    """Return each setting that PyTorch agrees to give."""
    values = {}
    for name in NAMES:
        with suppress(RuntimeError):
            values[name] = reduce(getattr, name.split("."), torch.backends)
    return values


def read_under_each_root():
    """Settings that read the same now may still differ in whether they inherit."""
    root, readings = torch.backends.fp32_precision, []
    for precision in ("ieee", "tf32", "none", root):
        torch.backends.fp32_precision = precision
        readings.append(read_settings())
    return readings


def flip_and_report(settings):
    apply(settings)
    before, uses_before = read_under_each_root(), (convolution_uses_tf32(), matmul_uses_tf32())
    with convolution_tf32_flipped():
        uses_inside = convolution_uses_tf32(), matmul_uses_tf32()
    return before, read_under_each_root(), uses_before, uses_inside


def uses_tf32(settings):
    apply(settings)
    return convolution_uses_tf32(), matmul_uses_tf32()


def in_a_fork(function, settings):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, (settings,))


@pytest.mark.parametrize("settings", USER_SETTINGS, ids=str)
def test_flipping_changes_only_convolutions_and_restores_every_setting(settings):
    before, after, (convolution, matmul), inside = in_a_fork(flip_and_report, settings)
    assert inside == (not convolution, matmul)
    assert after == before


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cudnn.allow_tf32": False, "cuda.matmul.allow_tf32": True}, (False, True)),
        ({"cudnn.conv.fp32_precision": "tf32", "cuda.matmul.fp32_precision": "ieee"}, (True, False)),
        ({"cudnn.allow_tf32": False, "cuda.matmul.fp32_precision": "none", "fp32_precision": "tf32"}, (True, True)),
    ],
)
def test_either_api_or_a_mix_is_read(settings, expected):
    assert in_a_fork(uses_tf32, settings) == expected


def test_peaks_are_measured_after_the_new_api_was_used(device):
    with torch.backends.flags(fp32_precision="tf32"):
        before = read_settings()
        assert measure_peaks(torch.empty(0, device=device).device, "fp32").product_flops_per_us > 0
        assert read_settings() == before
