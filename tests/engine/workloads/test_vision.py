import pytest
import torch

from lanework.engine import InputError, Settings, load_network
from lanework.engine.errors import UnreplayableError
from lanework.engine.workloads.data.digit_masks import detection_target, digit_masks
from tests.training import compile_for, make_trainer


def trainer_for(name, shape, device):
    values = {"network": f"torchvision:{name}", "batch": 2, "input_shape": shape}
    return make_trainer(load_network(Settings.parse(**values)), device, **values)


def test_a_video_model_takes_clips():
    with torch.device("meta"):
        assert load_network(Settings(network="torchvision:r3d_18")).input_shape == (3, 16, 112, 112)


@pytest.mark.parametrize(
    ("name", "shape", "device"),
    [
        ("lraspp_mobilenet_v3_large", (3, 32, 32), "cpu"),
        pytest.param("fcn_resnet50", (3, 64, 64), "cuda", marks=pytest.mark.gpu),
        pytest.param("r3d_18", (3, 4, 32, 32), "cuda", marks=pytest.mark.gpu),
    ],
)
def test_segmentation_and_video_replay(name, shape, device):
    trainer, settings = trainer_for(name, shape, device)
    compiled = compile_for(trainer, "branch-parallel", settings)
    with compiled.start() as executor:
        assert compiled.check(executor).passed and trainer.input_shapes == (shape,)


def test_a_mask_and_its_box_follow_the_ink():
    images, masks = digit_masks(Settings(network="test"), (1, 8, 8)).train.take(torch.tensor([0]))
    assert torch.equal(masks[0] > 0, images[0, 0] > 0.53)
    mask = torch.zeros(5, 6, dtype=torch.long)
    mask[1:3, 2:5] = 4
    assert detection_target(mask)["boxes"].tolist() == [[2, 1, 5, 3]] and detection_target(mask)["labels"].tolist() == [
        4
    ]
    with pytest.raises(InputError, match="a label for each pixel"):
        digit_masks(Settings(network="test", data="cifar10"), (3, 32, 32))


@pytest.mark.gpu
def test_a_detector_trains_eagerly_and_is_refused_with_the_lines_in_torchvision():
    trainer, _ = trainer_for("fasterrcnn_mobilenet_v3_large_320_fpn", (3, 64, 64), "cuda")
    with pytest.raises(UnreplayableError, match=r"rpn\.py, line"):
        trainer.capture()
