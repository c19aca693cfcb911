"""From a network's name to its Workload: torchvision:NAME, timm:NAME, hf:NAME, FILE.py:NAME or FILE.prototxt."""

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
from .user_code import blaming_user, load_attribute
from .vision import from_timm, from_torchvision
from .workload import Workload

_LIBRARIES = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


def load_network(settings: Settings) -> Workload:
    """The Workload that `settings.network` names, with first weights drawn from `settings.seed`."""
    torch.manual_seed(settings.seed)
    name = settings.network
    source, _, rest = name.partition(":")
    if source in _LIBRARIES:
        workload = _LIBRARIES[source](rest, settings)
        if settings.trimmed:
            _remove_dropout(workload.model)
        return workload
    if found := re.fullmatch(r"(.+\.(?:prototxt|pbtxt)(?:\.txt)?)(?::([^/\\]*))?", name, re.I | re.S):
        return load_prototxt(Path(found[1]).expanduser(), parse_stages(found[2] or ""), settings)
    path, _, attribute = name.rpartition(":")
    if path.lower().endswith(".py"):
        return _from_file(Path(path).expanduser(), attribute)
    if name.lower().endswith(".py"):
        raise InputError(f"Say which network in the file to use, as in {name}:MyNet.")
    raise InputError(f"Unknown network {name!r}. Expected {NETWORK_FORMS}.")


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
