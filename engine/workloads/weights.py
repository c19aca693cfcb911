"""--weights and --save-weights: a model's state dict in a safetensors or a PyTorch file. No code is unpickled."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..errors import InputError, first_line
from ..runs.run_file import write_atomically

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # DDP's, torch.compile's and Lightning's.
_ENDINGS = (".safetensors", ".pt", ".pth", ".bin")


def load_weights(model: nn.Module, name: str) -> None:
    """Every tensor must fit: a network that is silently half loaded would train as if it were not."""
    path, own = Path(name).expanduser(), model.state_dict(keep_vars=True)
    found = _without_wrappers(_read(path), own)
    loaded = {id(own[key]) for key in found if key in own}  # A tied weight is saved under one of its names.
    problems = {
        "lacks": [key for key in own if id(own[key]) not in loaded and not key.endswith("num_batches_tracked")],
        "has a tensor with no place in the network:": [key for key in found if key not in own],
        "has another shape for": [
            f"{key} ({tuple(tensor.shape)}, not {tuple(own[key].shape)})"
            for key, tensor in found.items()
            if isinstance(own.get(key), Tensor) and not is_lazy(own[key]) and own[key].shape != tensor.shape
        ],
    }
    told = [
        f"{how} {keys[0]}{f' and {len(keys) - 1} more' * (len(keys) > 1)}" for how, keys in problems.items() if keys
    ]
    if told:
        raise InputError(f"{path.name} does not fit the network. It {'; it '.join(told)}.")
    model.load_state_dict(found, strict=False)


def require_savable(name: str) -> None:
    """Refuse a hopeless path before the training, not after it."""
    path = Path(name).expanduser()
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir():
        raise InputError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else f'{folder} is a file'}.")
    if path.suffix.lower() not in _ENDINGS:
        raise InputError(f"Cannot save weights as {path.name}. Its ending must be one of {', '.join(_ENDINGS)}.")


def save_weights(model: nn.Module, name: str) -> None:
    path = Path(name).expanduser()
    tensors = {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
        if isinstance(value, Tensor)
    }
    if path.suffix.lower() == ".safetensors":
        write_atomically(path, safetensors.torch.save(tensors, {"format": "pt"}))
    else:
        torch.save(tensors, content := io.BytesIO())
        write_atomically(path, content.getvalue())


def _read(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Weights are a .safetensors or PyTorch file, or pretrained.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        found = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        holds = "holds Python objects, which could run code" if zipfile.is_zipfile(path) else "is not a state dict"
        raise InputError(f"{path.name} {holds}. Save the weights with torch.save(model.state_dict(), …).") from error
    except (safetensors.SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"Cannot read weights from {path.name}: {first_line(error)}") from error
    if isinstance(found, Mapping):
        found = next((found[key] for key in _NESTED_UNDER if isinstance(found.get(key), Mapping)), found)
    if not (isinstance(found, Mapping) and found and all(isinstance(value, Tensor) for value in found.values())):
        raise InputError(f"{path.name} holds no state dict, neither alone nor under {' or '.join(_NESTED_UNDER)}.")
    return {str(key): tensor for key, tensor in found.items()}


def _without_wrappers(found: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    for prefix in _WRAPPERS:
        if found and found.keys().isdisjoint(own) and all(key.startswith(prefix) for key in found):
            return _without_wrappers({key.removeprefix(prefix): tensor for key, tensor in found.items()}, own)
    return found
