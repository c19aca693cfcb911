import gzip
import struct
from itertools import islice, product

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets

from lanework.engine import InputError, Settings, Workload
from lanework.engine.device.hardware import choose_device
from lanework.engine.workloads.data.datasets import load_data, native_shape
from lanework.engine.workloads.data.feed import Feed
from lanework.engine.workloads.data.samples import fit_images
from tests.shared import DATA, needs_shared
from tests.training import make_trainer, two_branches

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(20) % 3


def load(name, shape=(3, 6, 5)):
    return load_data(Workload(nn.Identity(), input_shape=shape), Settings(network="t", data=str(name)))


def training_set(data):
    """Return all training images, resized for the network, and their labels."""
    inputs, labels = data.train.take(torch.arange(len(data.train)))
    return fit_images(inputs, data.fit_to), labels


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 8, 8), (100,), (64,), (12, 7), (2, 3, 9, 9)])
def test_digits_fit_any_input(shape):
    data = load("digits", shape)
    assert training_set(data)[0].shape == (1438, *shape) and len(data.held_out) == 359
    assert set(data.train.indices.tolist()).isdisjoint(data.held_out.indices.tolist())


def test_every_sample_comes_once_an_epoch_whatever_the_batch(device):
    tensors = torch.arange(13.0)[:, None], torch.zeros(13, dtype=torch.long)
    data = load_data(Workload(nn.Identity(), data=tensors, held_out=tensors), Settings(network="t"))
    feed = Feed(data, 5, 0, choose_device(device))
    streamed = torch.cat([delivery.batch[0] for delivery in feed.prefetched(6)]).flatten().tolist()
    assert sorted(streamed[:13]) == sorted(streamed[13:26]) == list(range(13))
    assert streamed == torch.cat([batch[0] for batch in islice(feed.batches(), 6)]).flatten().tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": IMAGES.transpose(0, 3, 1, 2), "y": LABELS[:, None]},
        {"X": IMAGES.astype(np.float64), "y": LABELS.astype(np.float32)},
        {"data": IMAGES.astype(">i4"), "target": np.eye(3)[LABELS]},
        {
            "images": IMAGES,
            "labels": np.array(["ant", "bee", "cat"])[LABELS],
            "notes": np.array([{}], dtype=object),
        },
        {"arr_0": np.concatenate([IMAGES, IMAGES[..., :1]], 3), "arr_1": LABELS},
    ],
)
def test_npz_as_people_save_it(tmp_path, arrays):
    np.savez(tmp_path / "plain.npz", images=IMAGES, labels=LABELS)
    np.savez_compressed(tmp_path / "mes données.npz", **arrays)
    torch.testing.assert_close(
        training_set(load(tmp_path / "mes données.npz")), training_set(load(tmp_path / "plain.npz"))
    )


def test_npz_with_its_own_test_split(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:7], y_test=LABELS[:7])
    data = load(tmp_path / "d.npz")
    assert (len(data.train), len(data.held_out), data.classes) == (20, 7, 3)
    torch.testing.assert_close(training_set(data)[0], torch.tensor(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, "It has: pictures"),
        ({"x": IMAGES, "y": LABELS[:5]}, "one label for each sample"),
        ({"x": IMAGES, "y": LABELS - 1}, "whole numbers from 0"),
        ({"x": IMAGES, "y": LABELS / 2}, "whole numbers from 0"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "finite"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "never unpickled"),
        ({"x": np.ones((20, 7)), "y": LABELS}, "the network takes"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "d.npz")


def test_idx_by_either_file_by_both_or_by_folder(tmp_path):
    images, labels = tmp_path / "train-images.idx3-ubyte", tmp_path / "train-labels-idx1-ubyte.gz"
    write_idx(images, IMAGES[..., 0])
    write_idx(labels, LABELS)
    first, *others = (training_set(load(name, (1, 6, 5))) for name in (images, labels, f"{images},{labels}", tmp_path))
    torch.testing.assert_close(others, [first] * 3)
    assert first[0].shape == (16, 1, 6, 5)
    images.write_bytes(images.read_bytes()[:-1])
    with pytest.raises(InputError, match="declares 600 bytes, and it holds 599"):
        load(images)


def test_an_untidy_image_folder(tmp_path):
    modes = [
        ("RGB", "a.JPEG", (40, 30)),
        ("L", "b.jpg", (9, 50)),
        ("RGBA", "c.PNG", (8, 8)),
        ("P", "deep/d.gif", (20, 20)),
    ]
    classes = [("chat noir", 0), ("éclair", 255)]
    for part, (name, shade), (mode, file, size) in product(("train", "val"), classes, modes):
        path = tmp_path / part / name / file
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, shade).convert(mode).save(path, format="JPEG" if "JPEG" in file else None)
    for stray in (
        "README.txt",
        "train/list.csv",
        "train/éclair/Thumbs.db",
        "train/éclair/._a.jpg",
        "train/.cache/x.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    (tmp_path / "train" / "empty").mkdir()

    data = load(tmp_path, (3, 12, 10))
    images, labels = training_set(data)
    assert (data.classes, len(data.held_out), images.shape) == (2, 8, (8, 3, 12, 10))
    torch.testing.assert_close(images.mean((1, 2, 3)), labels * 2.0 - 1, atol=0.02, rtol=0)
    (tmp_path / "train" / "éclair" / "broken.png").write_text("no image")
    with pytest.raises(InputError, match=r"broken\.png"):
        training_set(load(tmp_path))


def test_mnist_through_torchvision(home):
    for part in ("train", "t10k"):
        write_idx(home / "data/MNIST/raw" / f"{part}-images-idx3-ubyte", IMAGES[..., 0])
        write_idx(home / "data/MNIST/raw" / f"{part}-labels-idx1-ubyte", LABELS)
    assert training_set(load("mnist"))[1].tolist() == LABELS.tolist()


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100"])
def test_offline_gets_a_clear_message(name, monkeypatch):
    def offline(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(datasets.mnist, "download_and_extract_archive", offline)
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", offline)
    with pytest.raises(InputError, match=f"Cannot download {name}; this machine may be offline"):
        load(name)


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("t10k-images-idx3-ubyte.gz", (1, 28, 28), 10, 10_000),
        ("cifar100_train_1300.npz", (3, 32, 32), 100, 1300),
    ],
)
def test_public_images(name, shape, classes, count):
    data = load(DATA / "images" / name)
    assert (native_shape(str(DATA / "images" / name)), data.classes) == (shape, classes)
    assert len(data.train) + len(data.held_out) == count


def test_a_label_beyond_the_outputs_never_reaches_the_device(device):
    tensors = torch.zeros(8, 2, 6, 6), torch.tensor([0, 1, 2, 3, 0, 1, 2, 0])
    with pytest.raises(InputError, match="label 3, and the network 3 outputs"):
        make_trainer(Workload(two_branches(), data=tensors, held_out=tensors), device)
