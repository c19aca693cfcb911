"""A Workload's own data: tensors, a Dataset or a DataLoader, whose samples may be tuples or dictionaries."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from ...device.torch_private import TreeSpec, tree_flatten, tree_unflatten
from ...errors import InputError
from ..user_code import blaming_user
from .samples import Batch, Data, Samples, TensorSamples, split

_FORMS = "a tensor, a tuple (input, ..., target) or a dictionary of them"


@dataclass(frozen=True)
class _Nesting:
    """Takes collated batches apart into tensors, and puts them together again."""

    # By the number of tensors, as a batch that is a list of images has one for each.
    shapes: dict[int, TreeSpec] = field(default_factory=dict)

    def flatten(self, batch: Any) -> Batch:
        tensors, shape = tree_flatten(_plain(batch if isinstance(batch, Mapping | list | tuple) else (batch,)))
        if other := [type(one).__name__ for one in tensors if not isinstance(one, Tensor)]:
            raise InputError(f"Each sample of the Workload's data must be {_FORMS}, all numeric. One holds {other[0]}.")
        if not tensors or self.shapes.setdefault(len(tensors), shape) != shape:
            raise InputError(f"Each sample of the Workload's data must be {_FORMS}, all with the same entries.")
        return tuple(tensors)

    def rebuild(self, batch: tuple[Any, ...]) -> Any:
        whole = tree_unflatten(list(batch), self.shapes[len(batch)])
        return whole if isinstance(whole, dict) else tuple(whole)


def _plain(batch: Any) -> Any:
    """Dictionaries lose their text entries, such as a file's name, which no tensor operation can use."""
    if isinstance(batch, Mapping):
        return {key: _plain(batch[key]) for key in sorted(batch, key=str) if not _is_text(batch[key])}
    return type(batch)(map(_plain, batch)) if type(batch) in (list, tuple) else batch


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)


@dataclass(frozen=True)
class _Collated:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    nesting: _Nesting

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Tensor) -> Batch:
        with blaming_user("Cannot read the Workload's data"):
            return self.nesting.flatten(self.collate([self.dataset[index] for index in indices.tolist()]))


def user_data(train: Any, held_out: Any) -> Data:
    nesting = _Nesting()
    samples = _samples(train, nesting, loading.default_collate)
    collate = getattr(samples, "collate", loading.default_collate)
    both = split(samples) if held_out is None else (samples, _samples(held_out, nesting, collate))
    in_rows = collate is loading.default_collate or all(_has_a_row_each(samples, count) for count in (2, 3))
    apart = "at random" if held_out is None else "as given"
    return Data(
        "the Workload's own",
        *both,
        reading=f"{len(both[0]):,} to train on and {len(both[1]):,} held out {apart}; values as given.",
        nested=nesting.rebuild,
        in_rows=in_rows,
        one_shape=isinstance(samples, TensorSamples),
    )


def _has_a_row_each(samples: Samples, count: int) -> bool:
    return all(tensor.shape[:1] == (count,) for tensor in samples.take(torch.arange(count) % len(samples)))


def _samples(data: Any, nesting: _Nesting, collate: Callable[[list[Any]], Any]) -> Samples:
    if isinstance(data, loading.DataLoader):  # Its samples come as a Subset, so a list is not taken for columns.
        data, collate = _dataset_of(data), data.collate_fn
    if isinstance(data, loading.IterableDataset) or not isinstance(data, Sized) or len(data) == 0:
        raise InputError("A Workload's data must be a Dataset with a length, or tensors, and not empty.")
    whole: Any = (data,) if isinstance(data, Tensor | np.ndarray) else data
    if isinstance(whole, Mapping):
        with blaming_user("Cannot read the Workload's data"):
            whole = {key: torch.as_tensor(column) for key, column in whole.items() if not _is_text(column)}
    elif isinstance(whole, list | tuple) and all(isinstance(item, Tensor | np.ndarray) for item in whole):
        whole = tuple(map(torch.as_tensor, whole))
    else:
        return _Collated(whole, collate, nesting)
    tensors = [tensor.detach().cpu() for tensor in nesting.flatten(whole)]
    rows = [len(tensor) if tensor.dim() else 0 for tensor in tensors]
    if len(set(rows)) > 1 or rows[0] == 0:
        raise InputError(f"A Workload's tensors must be inputs and a target of equal length, not of {rows}.")
    return TensorSamples(tensors)


def _dataset_of(loader: "loading.DataLoader[Any]") -> Any:
    """The run chooses the batch size and the order, so a loader may say no more than which samples there are."""
    sampler = loader.sampler
    if isinstance(loader.dataset, loading.IterableDataset):
        return loader.dataset
    if type(loader.batch_sampler) is loading.BatchSampler:
        sampler = loader.batch_sampler.sampler
        if type(sampler) is loading.SubsetRandomSampler:
            return loading.Subset(loader.dataset, sampler.indices)
        if type(sampler) in (loading.SequentialSampler, loading.RandomSampler, loading.DistributedSampler):
            return loading.Subset(loader.dataset, range(len(loader.dataset)))  # type: ignore[arg-type]
    own = type(sampler if type(loader.batch_sampler) is loading.BatchSampler else loader.batch_sampler).__name__
    cause = "batch_size=None" if loader.batch_sampler is None else own
    raise InputError(
        f"The Workload's DataLoader has {cause}, and a run draws its own batches, evenly from all samples. "
        "Give it a DataLoader with a batch size and no sampler of its own, or the Dataset."
    )
