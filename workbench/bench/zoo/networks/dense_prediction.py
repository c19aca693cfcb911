"""Networks that make a prediction for each position of an image."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .task import Task

_SEGMENT_CLASSES = 8


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class SegmentationUnet(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        upward = list(pairwise(widths[::-1]))
        self.encoder = nn.ModuleList(_two_convolutions(*pair) for pair in pairwise((3, *widths)))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, stride=2) for coarse, fine in upward)
        self.decoder = nn.ModuleList(_two_convolutions(2 * fine, fine) for _, fine in upward)
        self.classifier = nn.Conv2d(widths[0], _SEGMENT_CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.encoder[0](images)]
        for block in self.encoder[1:]:
            levels.append(block(functional.max_pool2d(levels[-1], 2)))
        features = levels.pop()
        for upsample, block in zip(self.upsamplers, self.decoder, strict=True):
            features = block(torch.cat([levels.pop(), upsample(features)], 1))
        return self.classifier(features)


class PyramidDetector(nn.Module):
    """A feature pyramid, and one head that gives class logits for every position of every level."""

    def __init__(self, pyramid: nn.Module, width: int, head_depth: int, classes: int) -> None:
        super().__init__()
        self.pyramid = pyramid
        tower = [layer for _ in range(head_depth) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())]
        self.head = nn.Sequential(*tower, nn.Conv2d(width, classes, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.head(level).flatten(2).mT for level in self.pyramid(images).values()], 1)


def unet(batch: int, tiny: bool) -> Task:
    widths, side = ((4, 8), 4) if tiny else ((32, 64, 128, 256, 512), 256)
    data = torch.randn(batch, 3, side, side), torch.randint(_SEGMENT_CLASSES, (batch, side, side))
    return Task(SegmentationUnet(widths), data)


def resnet50_fpn(batch: int, tiny: bool) -> Task:
    """ResNet-50 with an FPN over strides 8 to 64, and a focal loss on a RetinaNet-like classification head."""
    from timm import create_model
    from torchvision.models import resnet50
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import sigmoid_focal_loss

    if tiny:
        backbone = create_model("resnet50", layers=(1, 1), channels=(4, 8), stem_width=4, stem_type="deep")
        channels, strides = {"layer1": 16, "layer2": 32}, [4, 8, 16]
    else:
        backbone = resnet50()
        channels, strides = {"layer2": 512, "layer3": 1024, "layer4": 2048}, [8, 16, 32, 64]
    width, head_depth, classes, side = (8, 1, 4, 16) if tiny else (256, 4, 80, 512)
    pyramid = BackboneWithFPN(backbone, {name: name for name in channels}, list(channels.values()), width)
    positions = sum((side // stride) ** 2 for stride in strides)
    data = torch.randn(batch, 3, side, side), (torch.rand(batch, positions, classes) < 0.01).float()
    return Task(
        PyramidDetector(pyramid, width, head_depth, classes), data, partial(sigmoid_focal_loss, reduction="mean")
    )
