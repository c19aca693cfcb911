"""torchvision:NAME and timm:NAME as Workloads."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, unknown_name
from ..spec.settings import PRETRAINED, Settings
from .data.outlined import digit_masks, objects_in
from .user_code import blaming_user
from .workload import DetailedWorkload

TRIMMED_CLASSES = 100
_DENSE_SHAPE = (3, 224, 224)  # At their published 520 or 800 pixels, a batch of 32 fills most GPUs.
_FRAMES = 16


def from_torchvision(name: str, settings: Settings) -> DetailedWorkload:
    from torchvision import models

    kinds = {"classifier": models, "masks": models.segmentation, "video": models.video, "boxes": models.detection}
    known = {one: kind for kind, module in kinds.items() for one in models.list_models(module=module)}
    known.pop("keypointrcnn_resnet50_fpn", None)  # Digits have no key points.
    if name not in known:
        raise unknown_name("torchvision model", name, known)
    kind, pretrained = known[name], settings.weights == PRETRAINED
    options: dict[str, Any] = {"num_classes": TRIMMED_CLASSES} if settings.trimmed else {}
    if name in ("googlenet", "inception_v3") and not pretrained:
        options |= {"init_weights": True, "aux_logits": not settings.trimmed}
    if kind in ("masks", "boxes"):
        options["weights_backbone"] = None  # Or it is downloaded.
    if kind == "boxes" and "rcnn" in name:
        options["min_size"] = min((settings.input_shape or _DENSE_SHAPE)[-2:])
    with blaming_user(f"Cannot {'download the weights of' if pretrained else 'build'} torchvision:{name}"):
        model = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
    if kind in ("masks", "boxes"):
        read = partial(digit_masks, usual_shape=_DENSE_SHAPE)
        return DetailedWorkload(model, read_data=read, call=_detect if kind == "boxes" else None, pretrained=pretrained)
    side = next(iter(models.get_model_weights(name))).transforms().crop_size[0]
    shape = (3, _FRAMES, side, side) if kind == "video" else (3, side, side)
    return DetailedWorkload(model, input_shape=shape, pretrained=pretrained)


def _detect(model: nn.Module, images: Tensor, masks: Tensor) -> Any:
    return model(list(images), [objects_in(mask) for mask in masks])


def from_timm(name: str, settings: Settings) -> DetailedWorkload:
    try:
        import timm
    except ImportError as error:
        raise InputError("timm: networks need the timm package. Install it: pip install timm") from error
    if not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())
    pretrained = settings.weights == PRETRAINED
    head = {} if pretrained else {"num_classes": TRIMMED_CLASSES if settings.trimmed else 1000}
    with blaming_user(f"Cannot {'download the weights of' if pretrained else 'build'} timm:{name}"):
        model = timm.create_model(name, pretrained=pretrained, **head)  # type: ignore[arg-type]
    config: Any = model.pretrained_cfg
    return DetailedWorkload(model, input_shape=tuple(config["input_size"]), pretrained=pretrained)
