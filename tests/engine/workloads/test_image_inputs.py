"""Trained weights get images normalised as they were in training, from every kind of image source."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import models

from lanework.engine import Settings, load_network
from lanework.engine.device.hardware import choose_device
from lanework.engine.workloads.data.datasets import load_data
from lanework.engine.workloads.data.feed import Feed
from lanework.engine.workloads.hf_configs import CONFIGS
from lanework.engine.workloads.weights import load_weights, save_weights
from lanework.engine.workloads.workload import detailed

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
GREY = IMAGE[..., 0]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalized(image, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    return torch.tensor((np.atleast_3d(image) / 255 - mean) / std, dtype=torch.float32).permute(2, 0, 1)


def save_npz(folder, image):
    np.savez(folder / "d.npz", x=np.stack([image] * 5), y=np.arange(5) % 2)
    return folder / "d.npz"


def save_folder(folder, image):
    for name in ("a", "b"):
        (folder / "photos" / name).mkdir(parents=True)
        Image.fromarray(image).save(folder / "photos" / name / "0.png")
    return folder / "photos"


def open_network(network, data, weights, device="cpu", shape=(3, 16, 16)):
    """Return the workload, its data, and the first image that the network gets."""
    settings = Settings.parse(network=network, data=str(data), weights=weights and str(weights), input_shape=shape)
    workload = detailed(load_network(settings))
    data = workload.read_data(settings) if workload.read_data else workload.adapt_data(load_data(workload, settings))
    return workload, data, next(Feed(data, 2, 0, choose_device(device)).batches())[0][0].cpu()


@pytest.fixture
def no_download(monkeypatch):
    """Make torchvision build each pretrained model as usual, but keep its random weights."""
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: None)
    load = torch.nn.Module.load_state_dict
    monkeypatch.setattr(
        torch.nn.Module, "load_state_dict", lambda model, state, **options: state and load(model, state, **options)
    )


@pytest.mark.parametrize(
    ("save", "saved", "pixels"),
    [
        (save_npz, IMAGE, IMAGE),
        (save_npz, GREY, GREY),
        (save_npz, IMAGE // 10, IMAGE // 10),
        (save_npz, IMAGE / 255, IMAGE),
        (save_npz, IMAGE / 127.5 - 1, IMAGE),
        (save_npz, IMAGE * 0.9, IMAGE * 0.9),
        (save_npz, GREY.astype(np.uint16) * 257, GREY),
        (save_npz, normalized(IMAGE).numpy(), IMAGE),
        (save_folder, IMAGE, IMAGE),
        (save_folder, GREY, GREY),
        (save_folder, GREY.astype(np.uint16) * 257, GREY),
    ],
    ids=[
        *("bytes", "grey", "dark", "0 to 1", "-1 to 1", "fractions to 255", "16-bit", "normalised already"),
        *("folder", "grey folder", "16-bit folder"),
    ],
)
def test_every_image_source_reaches_pretrained_weights_normalised(tmp_path, no_download, device, save, saved, pixels):
    _, data, image = open_network("torchvision:squeezenet1_1", save(tmp_path, saved), "pretrained", device)
    torch.testing.assert_close(image, normalized(pixels))
    assert "mean 0.485, 0.456, 0.406" in " ".join([data.reading, *data.warnings])


@pytest.mark.parametrize(
    ("name", "shape", "mean", "std"),
    [
        ("squeezenet1_1", (3, 8, 8), IMAGENET_MEAN, IMAGENET_STD),
        ("lraspp_mobilenet_v3_large", (3, 8, 8), IMAGENET_MEAN, IMAGENET_STD),
        ("mc3_18", (3, 2, 8, 8), (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)),
        ("ssdlite320_mobilenet_v3_large", (3, 8, 8), (0, 0, 0), (1, 1, 1)),
    ],
)
def test_each_kind_of_torchvision_model_has_its_own_normalisation(no_download, name, shape, mean, std):
    _, _, digit = open_network(f"torchvision:{name}", "digits", "pretrained", shape=shape)
    black = -torch.tensor(mean) / torch.tensor(std)
    torch.testing.assert_close(digit.flatten(1).amin(1), black.float())


def test_timm_uses_its_pretrained_config(tmp_path, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    _, _, image = open_network("timm:mobilevit_xxs", save_npz(tmp_path, IMAGE), "pretrained")
    torch.testing.assert_close(image, normalized(IMAGE, mean=0, std=1))


@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "ViTImageProcessor", "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]},
        {"image_processor_type": "ViTImageProcessor", "do_normalize": False, "do_rescale": False},
        {"image_processor_type": "MobileViTImageProcessor", "do_center_crop": False},
    ],
    ids=["mean and std", "raw bytes", "BGR"],
)
def test_a_hugging_face_model_gets_what_its_image_processor_gives(tmp_path, processor):
    config = transformers.AutoConfig.for_model(**CONFIGS["tiny-vit"])
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | {"do_resize": False}))
    _, _, image = open_network(f"hf:{tmp_path}", save_npz(tmp_path, IMAGE), "pretrained")
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(IMAGE, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(image, expected[0].float(), rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("file_name", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("weights", [None, "pretrained"])
def test_saved_weights_get_the_same_images_again(tmp_path, no_download, weights, file_name):
    data, path = save_npz(tmp_path, IMAGE), tmp_path / file_name
    workload, _, image = open_network("torchvision:squeezenet1_1", data, weights)
    torch.testing.assert_close(image, normalized(IMAGE) if weights else normalized(IMAGE, mean=0.5, std=0.5))
    for _ in range(2):
        save_weights(workload.model, str(path))
        workload, _, image_again = open_network("torchvision:squeezenet1_1", data, path)
        assert torch.equal(image_again, image)
    (tmp_path / "net.py").write_text("from torchvision.models import squeezenet1_1")
    assert torch.equal(open_network(f"{tmp_path}/net.py:squeezenet1_1", data, path)[2], image)


def test_a_downloaded_checkpoint_gets_the_published_normalisation(tmp_path):
    torch.save(models.squeezenet1_1().state_dict(), tmp_path / "w.pth")
    _, _, image = open_network("torchvision:squeezenet1_1", save_npz(tmp_path, IMAGE), tmp_path / "w.pth")
    torch.testing.assert_close(image, normalized(IMAGE))


def test_googlenet_is_rebuilt_as_its_pretrained_weights_had_it(tmp_path, no_download):
    data, path = save_npz(tmp_path, IMAGE), str(tmp_path / "w.safetensors")
    save_weights(open_network("torchvision:googlenet", data, "pretrained")[0].model, path)
    model = open_network("torchvision:googlenet", data, path)[0].model
    load_weights(model, path)
    assert model.transform_input and not model.aux_logits
