"""Build the Workloads for torchvision:NAME and timm:NAME."""

from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from ..errors import unknown_name
from ..spec.settings import PRETRAINED, Settings
from .data.digit_masks import detection_target, digit_masks
from .data.normalization import ImageNormalization
from .image_inputs import choose_normalization, initial_weights_file, with_normalization
from .user_code import as_input_error
from .weights import WeightsFile
from .workload import DetailedWorkload

_Kind = Literal["classification", "segmentation", "video", "detection"]

TRIMMED_CLASSES = 100
_IMAGENET_CLASSES = 1000
_DENSE_PREDICTION_SHAPE = (3, 224, 224)  # At the published 520 or 800 pixels, a batch of 32 fills most GPUs.
_VIDEO_FRAMES = 16
_AUXILIARY_HEADS = {"aux1", "aux2", "AuxLogits", "aux_classifier"}


def from_torchvision(name: str, settings: Settings) -> DetailedWorkload:
    """Return a torchvision classifier, or a segmentation, video or detection model."""
    from torchvision import models

    kind = _torchvision_kind(name)
    pretrained = settings.weights == PRETRAINED
    all_weights = models.get_model_weights(name)
    file = initial_weights_file(settings)
    normalization = choose_normalization(settings, file, partial(_torchvision_normalization, all_weights.DEFAULT, kind))
    options = _torchvision_options(name, kind, settings, file, normalized=normalization is not None)
    with as_input_error(f"Cannot {'download the weights of' if pretrained else 'build'} torchvision:{name}"):
        model = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)

    if kind in ("segmentation", "detection"):
        workload = DetailedWorkload(
            model,
            read_data=partial(digit_masks, default_shape=_DENSE_PREDICTION_SHAPE),
            call=_call_detector if kind == "detection" else None,
            pretrained=pretrained,
        )
    else:
        weights = all_weights.DEFAULT if pretrained else next(iter(all_weights))
        side = weights.transforms().crop_size[0]
        shape = (3, _VIDEO_FRAMES, side, side) if kind == "video" else (3, side, side)
        workload = DetailedWorkload(model, input_shape=shape, pretrained=pretrained)
    return with_normalization(workload, normalization)


def _torchvision_kind(name: str) -> _Kind:
    from torchvision import models

    modules: dict[_Kind, Any] = {
        "classification": models,
        "segmentation": models.segmentation,
        "video": models.video,
        "detection": models.detection,
    }
    kinds = {model: kind for kind, module in modules.items() for model in models.list_models(module=module)}
    kinds.pop("keypointrcnn_resnet50_fpn", None)  # Digits have no key points.
    if name not in kinds:
        raise unknown_name("torchvision model", name, kinds)
    return kinds[name]


def _torchvision_normalization(weights: Any, kind: _Kind) -> ImageNormalization:
    if kind == "detection":  # A detector takes pixels from 0 to 1, and normalises them itself.
        return ImageNormalization(mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    transforms = weights.transforms()
    return ImageNormalization(tuple(transforms.mean), tuple(transforms.std))


def _torchvision_options(
    name: str, kind: _Kind, settings: Settings, file: WeightsFile | None, *, normalized: bool
) -> dict[str, Any]:
    """Return the builder's arguments.

    torchvision builds some models differently when it loads their pretrained weights. A file that descends from those
    weights needs the same model.
    """
    options: dict[str, Any] = {}
    if settings.trimmed:
        options["num_classes"] = TRIMMED_CLASSES
    file_has_auxiliary_head = file is not None and any(_AUXILIARY_HEADS & set(key.split(".")) for key in file.tensors)
    if name in ("googlenet", "inception_v3") and settings.weights != PRETRAINED:
        options["init_weights"] = True
        options["aux_logits"] = not settings.trimmed if file is None else file_has_auxiliary_head
        options["transform_input"] = normalized
    if kind == "segmentation" and file_has_auxiliary_head:
        options["aux_loss"] = True
    if kind in ("segmentation", "detection"):
        options["weights_backbone"] = None  # The default downloads them.
    if kind == "detection" and "rcnn" in name:
        options["min_size"] = min((settings.input_shape or _DENSE_PREDICTION_SHAPE)[-2:])
    return options


def _call_detector(model: nn.Module, images: Tensor, masks: Tensor) -> Any:
    return model(list(images), [detection_target(mask) for mask in masks])


def from_timm(name: str, settings: Settings) -> DetailedWorkload:
    """Return a timm classifier."""
    import timm

    if not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())
    pretrained = settings.weights == PRETRAINED
    file = initial_weights_file(settings)
    trained_from_scratch = file is not None and file.saved_by_lanework and file.normalization is None
    options: dict[str, Any] = {}
    if settings.trimmed:
        options["num_classes"] = TRIMMED_CLASSES
    elif settings.weights is None or trained_from_scratch:  # Published weights have their own number of classes.
        options["num_classes"] = _IMAGENET_CLASSES
    with as_input_error(f"Cannot {'download the weights of' if pretrained else 'build'} timm:{name}"):
        model = timm.create_model(name, pretrained=pretrained, **options)
    config: Any = model.pretrained_cfg
    published = ImageNormalization(tuple(config["mean"]), tuple(config["std"]))
    workload = DetailedWorkload(model, input_shape=tuple(config["input_size"]), pretrained=pretrained)
    return with_normalization(workload, choose_normalization(settings, file, lambda: published))
