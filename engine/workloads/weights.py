"""--weights and --save-weights: a model's state dict in a safetensors or PyTorch file. No code is unpickled.

A saved file also records how the images were normalised, because the weights are only right for such images.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..errors import InputError, RunError, first_line
from ..runs.output_files import require_writable, write_atomically
from .data.normalization import ImageNormalization

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # From DDP, torch.compile and Lightning.
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_weights_take_memory = ContextVar("weights_take_memory", default=True)

# Its key in a file's metadata, and its attribute on a model. JSON's null means Lanework's default scaling.
_NORMALIZATION_KEY = "lanework_image_normalization"
_NORMALIZATION_JSON: TypeAdapter[ImageNormalization | None] = TypeAdapter(ImageNormalization | None)


@dataclass(frozen=True)
class WeightsFile:
    """The tensors in a file of weights, and what it says about the images that they were trained on."""

    tensors: Mapping[str, Tensor]
    saved_by_lanework: bool
    normalization: ImageNormalization | None


def read_weights(name: str) -> WeightsFile:
    """Read a safetensors file, or a PyTorch state dict that is alone or inside a checkpoint."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Weights are a .safetensors or PyTorch file, or pretrained.")
    try:
        tensors, metadata = _read_safetensors(path) if _is_safetensors(path) else _read_state_dict(path)
    except pickle.UnpicklingError as error:
        problem = "holds Python objects, which could run code" if zipfile.is_zipfile(path) else "is not a state dict"
        raise InputError(f"{path.name} {problem}. Save the weights with torch.save(model.state_dict(), …).") from error
    except (safetensors.SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"Cannot read weights from {path.name}: {first_line(error)}") from error
    if _NORMALIZATION_KEY not in metadata:
        return WeightsFile(tensors, saved_by_lanework=False, normalization=None)
    try:
        normalization = _NORMALIZATION_JSON.validate_json(metadata[_NORMALIZATION_KEY])
    except ValidationError as error:
        raise InputError(f"{path.name} is damaged: its {_NORMALIZATION_KEY} cannot be read.") from error
    return WeightsFile(tensors, saved_by_lanework=True, normalization=normalization)


def load_weights(model: nn.Module, name: str) -> None:
    """Load a file into the model. Every tensor must fit, or a half-loaded network would train with no sign of it."""
    expected = model.state_dict(keep_vars=True)
    tensors = _strip_wrapper_prefixes(read_weights(name).tensors, expected)
    loaded_ids = {id(expected[key]) for key in tensors if key in expected}  # A tied weight is saved under one name.
    missing = [key for key in expected if id(expected[key]) not in loaded_ids]
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    unexpected = [key for key in tensors if key not in expected]
    wrong_shapes = []
    for key, tensor in tensors.items():
        target = expected.get(key)
        if isinstance(target, Tensor) and not is_lazy(target) and target.shape != tensor.shape:
            wrong_shapes.append(f"{key} ({tuple(tensor.shape)}, not {tuple(target.shape)})")

    problems = []
    for phrase, keys in (
        ("lacks", missing),
        ("has a tensor with no place in the network:", unexpected),
        ("has another shape for", wrong_shapes),
    ):
        if keys:
            others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            problems.append(f"{phrase} {keys[0]}{others}")
    if problems:
        raise InputError(f"{Path(name).name} does not fit the network. It {'; it '.join(problems)}.")
    model.load_state_dict(tensors, strict=False)


def remember_normalization(model: nn.Module, normalization: ImageNormalization) -> None:
    """Make `save_weights` record that this model's images are normalised."""
    setattr(model, _NORMALIZATION_KEY, normalization)


def require_savable(name: str) -> None:
    """Refuse, before training, a path that `save_weights` could not write. Nothing is left on disk."""
    path = Path(name).expanduser()
    require_writable(path)
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot save weights as {path.name}. Its ending must be one of {', '.join(_SUFFIXES)}.")


def save_weights(model: nn.Module, name: str) -> None:
    """Write the model's state dict atomically. If that fails, the file that was there is left whole."""
    require_savable(name)
    path = Path(name).expanduser()
    try:
        content = _serialize(model, as_safetensors=_is_safetensors(path))
    # safetensors raises KeyError for a dtype that it lacks.
    except (safetensors.SafetensorError, RuntimeError, ValueError, KeyError, MemoryError) as error:
        raise RunError(f"Cannot save the weights as {path.name}: {first_line(error)}") from error
    write_atomically(path, content)


def _serialize(model: nn.Module, *, as_safetensors: bool) -> bytes:
    tensors: Any = OrderedDict(
        (key, value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
        for key, value in model.state_dict().items()
        if isinstance(value, Tensor)
    )
    normalization = _NORMALIZATION_JSON.dump_json(getattr(model, _NORMALIZATION_KEY, None)).decode()
    if as_safetensors:
        return safetensors.torch.save(tensors, {"format": "pt", _NORMALIZATION_KEY: normalization})
    # PyTorch keeps a state dict's metadata in this attribute, by module name. An extra key would fail a strict load.
    tensors._metadata = {"": {_NORMALIZATION_KEY: normalization}}
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_safetensors(path: Path) -> tuple[Mapping[str, Tensor], Mapping[str, Any]]:
    with safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    return safetensors.torch.load_file(path), metadata


def _read_state_dict(path: Path) -> tuple[Mapping[str, Tensor], Mapping[str, Any]]:
    state = torch.load(path, "cpu", weights_only=True)
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), Mapping)), state)
    if not (isinstance(state, Mapping) and state and all(isinstance(value, Tensor) for value in state.values())):
        raise InputError(f"{path.name} holds no state dict, neither alone nor under {' or '.join(_STATE_DICT_KEYS)}.")
    metadata = getattr(state, "_metadata", None) or {}
    return {str(key): tensor for key, tensor in state.items()}, metadata.get("", {})


def _strip_wrapper_prefixes(tensors: Mapping[str, Tensor], expected: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """Remove the prefixes that wrappers put on every key, until some keys match the model's."""
    if not tensors or not tensors.keys().isdisjoint(expected):
        return tensors
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in tensors):
            stripped = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
            return _strip_wrapper_prefixes(stripped, expected)
    return tensors


@contextmanager
def unallocated_weights() -> Iterator[None]:
    """Tell the loaders that the weights that they make within the block will take no memory, as in a prediction."""
    token = _weights_take_memory.set(False)
    try:
        yield
    finally:
        _weights_take_memory.reset(token)


def weights_take_memory() -> bool:
    return _weights_take_memory.get()
