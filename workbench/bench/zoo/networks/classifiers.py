"""Image classifiers from torchvision and timm."""

from typing import Any

import torch
from torch import nn

from .task import CLASSES, Task


def _classifier(model: nn.Module, batch: int, side: int = 224) -> Task:
    for dropout in model.modules():
        if isinstance(dropout, nn.Dropout):
            dropout.p = 0.0
    return Task(model, (torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))))


def _torchvision(name: str, batch: int, side: int = 224, **options: Any) -> Task:
    from torchvision.models import get_model

    return _classifier(get_model(name, num_classes=CLASSES, **options), batch, side)


def _timm(name: str, batch: int, side: int = 224, **options: Any) -> Task:
    from timm import create_model

    return _classifier(create_model(name, num_classes=CLASSES, **options), batch, side)


def googlenet(batch: int, tiny: bool) -> Task:
    return _torchvision("googlenet", batch, 32 if tiny else 224, aux_logits=False, init_weights=False)


def inception_v3(batch: int, tiny: bool) -> Task:
    return _torchvision("inception_v3", batch, 75 if tiny else 299, aux_logits=False, init_weights=False)


def squeezenet(batch: int, tiny: bool) -> Task:
    return _torchvision("squeezenet1_1", batch, 32 if tiny else 224)


def resnet50(batch: int, tiny: bool) -> Task:
    if tiny:
        return _timm("resnet50", batch, 48, layers=(1, 1, 1, 1), channels=(4, 4, 4, 4), stem_width=4, stem_type="deep")
    return _torchvision("resnet50", batch)


def efficientnet_b0(batch: int, tiny: bool) -> Task:
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    if not tiny:
        return _torchvision("efficientnet_b0", batch)
    stage = MBConvConfig(expand_ratio=2, kernel=3, stride=2, input_channels=8, out_channels=8, num_layers=2)
    return _classifier(EfficientNet([stage], dropout=0.0, num_classes=CLASSES), batch, 16)


def mobilenet_v3_large(batch: int, tiny: bool) -> Task:
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    if not tiny:
        return _torchvision("mobilenet_v3_large", batch)
    widths = {"input_channels": 8, "expanded_channels": 16, "out_channels": 8, "width_mult": 1.0}
    block = InvertedResidualConfig(**widths, kernel=3, use_se=True, activation="HS", stride=1, dilation=1)
    return _classifier(MobileNetV3([block], last_channel=16, num_classes=CLASSES), batch, 8)


def regnet_y_800mf(batch: int, tiny: bool) -> Task:
    from torchvision.models.regnet import BlockParams, RegNet

    if not tiny:
        return _torchvision("regnet_y_800mf", batch)
    stages = BlockParams([1], widths=[16], group_widths=[8], bottleneck_multipliers=[1.0], strides=[2], se_ratio=0.25)
    return _classifier(RegNet(stages, num_classes=CLASSES, stem_width=8), batch, 16)


def densenet121(batch: int, tiny: bool) -> Task:
    from torchvision.models import DenseNet

    if not tiny:
        return _torchvision("densenet121", batch)
    return _classifier(DenseNet(4, block_config=(2, 1), num_init_features=8, num_classes=CLASSES), batch, 16)


def convnext_tiny(batch: int, tiny: bool) -> Task:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    if not tiny:
        return _torchvision("convnext_tiny", batch)
    return _classifier(ConvNeXt([CNBlockConfig(8, None, 2)], stochastic_depth_prob=0.1, num_classes=CLASSES), batch, 16)


def cspdarknet53(batch: int, tiny: bool) -> Task:
    from timm.models.cspnet import CspModelCfg, CspNet, CspStagesCfg, CspStemCfg

    if not tiny:
        return _timm("cspdarknet53", batch, 256)
    stages = CspStagesCfg(depth=(1,), out_chs=(8,), stride=2, expand_ratio=2.0, down_growth=True, block_type="dark")
    config = CspModelCfg(stem=CspStemCfg(out_chs=8, kernel_size=3, stride=1, pool=""), stages=stages)
    return _classifier(CspNet(config, num_classes=CLASSES), batch, 8)


def vit_small(batch: int, tiny: bool) -> Task:
    if tiny:
        return _timm("vit_small_patch16_224", batch, 8, img_size=8, patch_size=4, embed_dim=16, depth=1, num_heads=2)
    return _timm("vit_small_patch16_224", batch)


def vit_base(batch: int, tiny: bool) -> Task:
    return vit_small(batch, tiny) if tiny else _timm("vit_base_patch16_224", batch)


def swin_t(batch: int, tiny: bool) -> Task:
    from torchvision.models import SwinTransformer

    if not tiny:
        return _torchvision("swin_t", batch)
    model = SwinTransformer([2, 2], embed_dim=8, depths=[2], num_heads=[2], window_size=[2, 2], num_classes=CLASSES)
    return _classifier(model, batch, 8)


def mlp_mixer(batch: int, tiny: bool) -> Task:
    from timm.models.mlp_mixer import MlpMixer

    if not tiny:
        return _timm("mixer_s16_224", batch)
    return _classifier(MlpMixer(num_classes=CLASSES, img_size=8, patch_size=4, num_blocks=1, embed_dim=16), batch, 8)


def maxvit_t(batch: int, tiny: bool) -> Task:
    from torchvision.models import MaxVit

    if not tiny:
        return _torchvision("maxvit_t", batch)
    sizes = {"stem_channels": 8, "partition_size": 2, "block_channels": [16], "block_layers": [1], "head_dim": 8}
    return _classifier(MaxVit((16, 16), **sizes, stochastic_depth_prob=0.2, num_classes=CLASSES), batch, 16)


def mobilevit_s(batch: int, tiny: bool) -> Task:
    from timm.models import ByoBlockCfg, ByobNet, ByoModelCfg

    if not tiny:
        return _timm("mobilevit_s", batch, 256)
    transformer = {"transformer_dim": 16, "transformer_depth": 1, "patch_size": 2}
    inverted_residual = ByoBlockCfg(type="bottle", d=1, c=8, gs=1, br=2.0, s=2)
    blocks = inverted_residual, ByoBlockCfg(type="mobilevit", d=1, c=8, s=1, block_kwargs=transformer)
    config = ByoModelCfg(blocks=blocks, stem_chs=8, stem_type="3x3", stem_pool="", act_layer="silu")
    return _classifier(ByobNet(config, num_classes=CLASSES), batch, 8)
