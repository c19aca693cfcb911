"""Turn a network's name into its Workload: torchvision:NAME, timm:NAME, hf:NAME, FILE.py:NAME or FILE.prototxt."""

import inspect
import re
from pathlib import Path

import torch
from torch import nn

from ..errors import InputError
from ..spec.settings import NETWORK_FORMS, Settings
from .caffe.selection import parse_stages
from .caffe.workload import load_prototxt
from .hugging_face import from_hugging_face
from .image_inputs import initial_weights_file, with_normalization
from .user_code import as_input_error, load_attribute
from .vision import from_timm, from_torchvision
from .workload import Workload, detailed

_LIBRARY_LOADERS = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}
_PROTOTXT_NAME = re.compile(r"(?P<path>.+\.(?:prototxt|pbtxt)(?:\.txt)?)(?::(?P<stages>[^/\\]*))?", re.I | re.S)


def load_network(settings: Settings) -> Workload:
    """Return the Workload that `settings.network` names, with initial weights drawn from `settings.seed`."""
    torch.manual_seed(settings.seed)
    name = settings.network
    library, _, model_name = name.partition(":")
    if library in _LIBRARY_LOADERS:
        workload = _LIBRARY_LOADERS[library](model_name, settings)
        if settings.trimmed:
            _disable_dropout(workload.model)
        return workload
    if match := _PROTOTXT_NAME.fullmatch(name):
        return load_prototxt(Path(match["path"]).expanduser(), parse_stages(match["stages"] or ""), settings)
    path, _, attribute = name.rpartition(":")
    if path.lower().endswith(".py"):
        return _with_saved_normalization(_from_python_file(Path(path).expanduser(), attribute), settings)
    if name.lower().endswith(".py"):
        raise InputError(f"Say which network in the file to use, as in {name}:MyNet.")
    raise InputError(f"Unknown network {name!r}. Expected {NETWORK_FORMS}.")


def _disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d):
            module.p = 0.0


def _from_python_file(path: Path, name: str) -> Workload:
    """Return the module or Workload that a file defines, calling `name` first if it is a class or a function."""
    value = load_attribute(path, name)
    if inspect.isclass(value) or (callable(value) and not isinstance(value, nn.Module)):
        with as_input_error(f"Cannot call {name}()"):
            value = value()
    if isinstance(value, nn.Module):
        return Workload(value)
    if isinstance(value, Workload) and isinstance(value.model, nn.Module):
        return value
    raise InputError(
        f"{path.name}:{name} gives an object of type {type(value).__name__}, not an nn.Module or a Workload."
    )


def _with_saved_normalization(workload: Workload, settings: Settings) -> Workload:
    """Normalise the images if the initial weights were saved from a run that did."""
    file = initial_weights_file(settings)
    if file is None or file.normalization is None:
        return workload
    return with_normalization(detailed(workload), file.normalization)
