"""Data sets in the forms that people have, each of which could be misread without any error."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from lanework.engine import InputError, Settings, Workload, run_experiment
from lanework.engine.workloads.data.datasets import load_data
from lanework.engine.workloads.data.samples import fit_images

RANDOM = np.random.default_rng(0)
PIXELS, LABELS = RANDOM.integers(0, 256, (20, 8, 8, 3), dtype=np.uint8), np.arange(20) % 4
GREY = np.arange(64).reshape(8, 8) * 65  # Up to 4,095.


def load(path, shape=(3, 8, 8)):
    return load_data(Workload(nn.Identity(), input_shape=shape), Settings(network="t", data=str(path)))


def load_npz(tmp_path, shape=(3, 8, 8), **arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    return load(tmp_path / "d.npz", shape)


def network_inputs(data, part="held_out"):
    samples = getattr(data, part)
    return fit_images(samples.take(torch.arange(len(samples)))[0], data.fit_to).numpy()


def make_folders(root, names):
    """Create the comma-separated folders, with five images in each."""
    for name in names.split(","):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(5):
            Image.fromarray(PIXELS[index]).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize(
    "values",
    [
        np.where(np.arange(1280).reshape(20, 64) == 0, 40, RANDOM.random((20, 64))),
        np.where(np.arange(1280).reshape(20, 64) == 0, 40, RANDOM.integers(0, 2, (20, 64))),
        RANDOM.integers(0, 101, (20, 64)),
        RANDOM.random((20, 3, 8, 8)) * 200,
        RANDOM.random((20, 30, 6)) * 90,
    ],
    ids=["one large cell", "one large count", "scores", "fractional pictures", "series"],
)
def test_values_that_are_not_clearly_pixels_stay_as_they_are(tmp_path, values):
    data = load_npz(tmp_path, values.shape[1:], x=values, y=LABELS, x_test=values, y_test=LABELS)
    np.testing.assert_array_equal(network_inputs(data), values.astype(np.float32))
    assert f"to {values.max():.4g}, used as they are" in data.reading


def test_every_split_is_scaled_alike(tmp_path):
    data = load_npz(tmp_path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS // 9, y_test=LABELS)
    np.testing.assert_allclose(network_inputs(data), (PIXELS // 9).transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    assert not data.warnings
    data = load_npz(tmp_path, x_train=PIXELS, y_train=LABELS, x_test=PIXELS / 255, y_test=LABELS)
    assert "scaled differently" in data.warnings[0]


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_valid y_valid",
        "trainX trainY devX devY",
        "train_set_x train_set_y test_set_x test_set_y",
        "training_images training_labels validation_images validation_labels",
    ],
)
def test_the_split_in_an_npz_file_is_kept(tmp_path, keys):
    data = load_npz(
        tmp_path, **dict(zip(keys.split(), (PIXELS, LABELS, PIXELS[:5], LABELS[:5]), strict=True)), ids=LABELS
    )
    assert (len(data.train), len(data.held_out)) == (20, 5)
    assert f"5 held out from {keys.split()[2]}" in data.reading and "not read: ids" in data.reading


def test_a_table_is_not_resized_and_bands_are_channels(tmp_path):
    with pytest.raises(InputError, match=r"shape \(64,\), and the network takes \(100,\)"):
        load_npz(tmp_path, (100,), x=RANDOM.random((20, 64)), y=LABELS)
    for bands in (2, 4, 5):
        x = RANDOM.random((20, 8, 8, bands), np.float32)
        data = load_npz(tmp_path, (bands, 8, 8), x=x, y=LABELS, x_val=x, y_val=LABELS)
        np.testing.assert_array_equal(network_inputs(data), x.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("names", "classes", "train", "held_out", "phrase"),
    [
        ("Training/a,Training/b,Training/c,Testing/a,Testing/c", 3, 15, 10, "10 held out from Testing/"),
        ("x/flowers/a,x/flowers/b,x/flowers/c", 3, 12, 3, "3 classes (a, b, c)"),
        ("x/seg_train/seg_train/a,x/seg_train/seg_train/b,x/seg_test/seg_test/b,x/pred", 2, 10, 5, "not read: pred/"),
        ("train/big_cat,train/\xe9,val/Big Cat,val/e\u0301", 2, 10, 10, "held out from val/"),
        ("train/A,train/a,val/a", 2, 10, 5, "2 classes (A, a)"),
        ("train/a,train/b,val/a,val/z", 2, 10, 5, "are left out: z"),
        ("train/a,train/b,test", 2, 8, 2, "test/ has no folder for any training class"),
        ("train/a,train/b,val/images,test/a", 2, 10, 5, "held out from test/"),
        ("bus,car,train/steam,train/diesel", 3, 16, 4, "(bus, car, train)"),
        ("a,b,c,d,e,test tube,train station/platform", 7, 28, 7, "7 classes"),
        ("a/train,a/test,b/train,b/test", 2, 10, 10, "2 classes (a, b)"),
        ("a,b,copy/a,copy/b", 2, 8, 2, "copy/ is left out"),
        ("a,b,.", 2, 8, 2, "5 images lie in"),
        ("uno/a,uno/b,dos/a,dos/b", 2, 16, 4, "If they are splits"),
        ("a", 1, 4, 1, "only one class"),
    ],
)
def test_splits_and_classes_of_a_folder(tmp_path, names, classes, train, held_out, phrase):
    data = load(make_folders(tmp_path, names))
    assert (data.classes, len(data.train), len(data.held_out)) == (classes, train, held_out)
    assert phrase in " ".join([data.reading, *data.warnings])


@pytest.mark.parametrize("names", ["train,test", "val/a,val/b,test/a,test/b"])
def test_splits_are_never_taken_for_classes(tmp_path, names):
    with pytest.raises(InputError, match="holds the splits"):
        load(make_folders(tmp_path, names))


def colour_png(values, path):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


def with_tifffile(convert, **options):
    return lambda values, path: tifffile.imwrite(path.with_suffix(".tif"), convert(values), **options)


def with_pillow(convert, ending):
    return lambda values, path: Image.fromarray(convert(values)).save(path.with_suffix(ending))


@pytest.mark.parametrize(
    "save",
    [
        with_pillow(lambda values: values.astype(np.uint16), ".png"),
        with_pillow(lambda values: np.round(values * (65535 / 4095)).astype(np.uint16), ".tif"),
        with_pillow(lambda values: (values / 4095).astype(np.float32), ".tif"),
        with_pillow(lambda values: (values * (255 / 4095)).astype(np.float32), ".tif"),
        with_pillow(lambda values: (values - 1000).astype(np.int32), ".tif"),
        colour_png,
        with_tifffile(lambda values: values / 4095),
        with_tifffile(lambda values: np.stack([values / 4095] * 3, -1), photometric="rgb"),
        with_tifffile(
            lambda values: np.stack([values] * 3).astype(np.uint16), photometric="rgb", planarconfig="separate"
        ),
    ],
    ids=[
        "12-bit",
        "16-bit",
        "floats to 1",
        "floats to 255",
        "signed",
        "12-bit colour",
        "doubles",
        "colour floats",
        "planes",
    ],
)
def test_high_bit_depth_images_keep_their_precision_on_one_scale(tmp_path, save):
    for name, values in {"bright": GREY, "dark": GREY // 65}.items():
        (tmp_path / name).mkdir()
        save(values, tmp_path / name / "0")
    data = load(tmp_path)
    images = network_inputs(data, "train")[data.train.indices.argsort()]
    np.testing.assert_allclose(images[:, 1], np.stack([GREY, GREY // 65]) / 2047.5 - 1, atol=1e-4)


def test_a_run_states_what_it_read(tmp_path):
    data = str(make_folders(tmp_path, "train/a,train/b,val/A,val/z"))
    settings = Settings.parse(network="t", data=data, device="cpu", batch=2, steps=1, schedules=(), profile=False)
    run = run_experiment(Workload(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), input_shape=(3, 8, 8)), settings)
    assert run.workload.reading == (
        "2 classes (a, b); 10 to train on from train/ and 5 held out from val/; "
        "images fitted to 8×8; values from 0 to 255 scaled to -1 to 1."
    )
    assert "In val/, these match no training class, and are left out: z." in run.notes
