"""From a network's name to its Workload: torchvision:NAME, timm:NAME, FILE.py:NAME or FILE.prototxt."""

import inspect
import re
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError, unknown_name
from ..spec.settings import Settings
from .caffe.selection import parse_stages
from .caffe.workload import load_prototxt
from .user_code import blaming_user, load_attribute
from .workload import Workload

TRIMMED_CLASSES = 100


def load_network(settings: Settings) -> Workload:
    name, trimmed = settings.network, settings.trimmed
    source, _, rest = name.partition(":")
    if source in ("torchvision", "timm"):
        workload = (_from_torchvision if source == "torchvision" else _from_timm)(rest, trimmed)
        if trimmed:
            _remove_dropout(workload.model)
        return workload
    if found := re.fullmatch(r"(.+\.(?:prototxt|pbtxt)(?:\.txt)?)(?::([^/\\]*))?", name, re.I | re.S):
        return load_prototxt(Path(found[1]).expanduser(), parse_stages(found[2] or ""), settings)
    path, _, attribute = name.rpartition(":")
    if path.lower().endswith(".py"):
        return _from_file(Path(path).expanduser(), attribute)
    if name.lower().endswith(".py"):
        raise InputError(f"Say which network in the file to use, as in {name}:MyNet.")
    raise InputError(f"Unknown network {name!r}. Expected torchvision:NAME, timm:NAME, FILE.py:NAME or FILE.prototxt.")


def _from_torchvision(name: str, trimmed: bool) -> Workload:
    from torchvision import models

    classifiers = models.list_models(module=models)
    if name not in classifiers:
        raise unknown_name("torchvision classifier", name, classifiers)
    options: dict[str, Any] = {"num_classes": TRIMMED_CLASSES} if trimmed else {}
    if name in ("googlenet", "inception_v3"):
        options |= {"init_weights": True, "aux_logits": not trimmed}
    weights = next(iter(models.get_model_weights(name)))
    side = weights.transforms().crop_size[0]
    return Workload(models.get_model(name, weights=None, **options), input_shape=(3, side, side))


def _from_timm(name: str, trimmed: bool) -> Workload:
    try:
        import timm
    except ImportError as error:
        raise InputError("timm: networks need the timm package. Install it: pip install timm") from error
    if not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())
    with blaming_user(f"Cannot build timm:{name}"):
        model = timm.create_model(name, pretrained=False, num_classes=TRIMMED_CLASSES if trimmed else 1000)
    config: Any = model.pretrained_cfg
    return Workload(model, input_shape=tuple(config["input_size"]))


def _remove_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d):
            module.p = 0.0


def _from_file(path: Path, name: str) -> Workload:
    found = load_attribute(path, name)
    if inspect.isclass(found) or (callable(found) and not isinstance(found, nn.Module)):
        with blaming_user(f"Cannot call {name}()"):
            found = found()
    if isinstance(found, nn.Module):
        return Workload(found)
    if isinstance(found, Workload) and isinstance(found.model, nn.Module):
        return found
    raise InputError(
        f"{path.name}:{name} gives an object of type {type(found).__name__}, not an nn.Module or a Workload."
    )
