"""Adapt the data that a Workload brings: tensors, a Dataset or a DataLoader, of tuples or dictionaries."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from ...device.torch_private import TreeSpec, tree_flatten, tree_unflatten
from ...errors import InputError
from ..user_code import as_input_error
from .samples import Batch, Data, Samples, TensorSamples, split

CollateFn = Callable[[list[Any]], Any]

_SAMPLE_RULE = "Each sample of the Workload's data must be a tensor, a tuple (input, ..., target) or a dictionary"
_READ_FAILED = "Cannot read the Workload's data"


@dataclass(frozen=True)
class _BatchStructure:
    """Flattens collated batches into tensors, and rebuilds their tuples and dictionaries."""

    # Keyed by the number of tensors, which follows the batch size if a batch is a list of images.
    specs: dict[int, TreeSpec] = field(default_factory=dict)

    def flatten(self, batch: Any) -> Batch:
        if not isinstance(batch, Mapping | list | tuple):
            batch = (batch,)
        leaves, spec = tree_flatten(_without_text_entries(batch))
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                raise InputError(f"{_SAMPLE_RULE}, with only numbers in it. One holds {type(leaf).__name__}.")
        if not leaves or self.specs.setdefault(len(leaves), spec) != spec:
            raise InputError(f"{_SAMPLE_RULE}, and all must have the same entries.")
        return tuple(leaves)

    def unflatten(self, tensors: tuple[Any, ...]) -> Any:
        batch = tree_unflatten(list(tensors), self.specs[len(tensors)])
        return batch if isinstance(batch, dict) else tuple(batch)


def _without_text_entries(batch: Any) -> Any:
    """Drop the dictionary entries that hold strings, such as file names, and sort the other keys."""
    if isinstance(batch, Mapping):
        return {key: _without_text_entries(batch[key]) for key in sorted(batch, key=str) if not _is_text(batch[key])}
    if type(batch) in (list, tuple):
        return type(batch)(map(_without_text_entries, batch))
    return batch


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)


@dataclass(frozen=True)
class _DatasetSamples:
    """A map-style Dataset, read one sample at a time and collated."""

    dataset: Any
    collate: CollateFn
    structure: _BatchStructure

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Tensor) -> Batch:
        with as_input_error(_READ_FAILED):
            return self.structure.flatten(self.collate([self.dataset[index] for index in indices.tolist()]))


def user_data(data: Any, held_out_data: Any) -> Data:
    """Return a Workload's `data` and `held_out` as Data. Without held-out data, some of `data` is set apart."""
    structure = _BatchStructure()
    samples = _as_samples(data, structure, default_collate)
    collate = samples.collate if isinstance(samples, _DatasetSamples) else default_collate
    if held_out_data is None:
        train, held_out = split(samples)
    else:
        train, held_out = samples, _as_samples(held_out_data, structure, collate)
    how = "at random" if held_out_data is None else "as given"
    return Data(
        "the Workload's own",
        train,
        held_out,
        reading=f"{len(train):,} to train on and {len(held_out):,} held out {how}; values as given.",
        nested=structure.unflatten,
        # Two batch sizes are tried, because a dimension could equal one of them by chance.
        splittable=collate is default_collate or all(_has_one_row_per_sample(samples, size) for size in (2, 3)),
        fixed_shapes=isinstance(samples, TensorSamples),
    )


def _has_one_row_per_sample(samples: Samples, batch_size: int) -> bool:
    batch = samples.take(torch.arange(batch_size) % len(samples))
    return all(tensor.shape[:1] == (batch_size,) for tensor in batch)


def _as_samples(data: Any, structure: _BatchStructure, collate: CollateFn) -> Samples:
    """Return Samples for a DataLoader, a Dataset, or columns: one or more tensors with a row for each sample."""
    if isinstance(data, DataLoader):
        collate = data.collate_fn
        data = _dataset_of(data)
    if isinstance(data, IterableDataset) or not isinstance(data, Sized) or len(data) == 0:
        raise InputError("A Workload's data must be a Dataset with a length, or tensors, and not empty.")

    columns: Any
    if isinstance(data, Tensor | np.ndarray):
        columns = (torch.as_tensor(data),)
    elif isinstance(data, Mapping):
        with as_input_error(_READ_FAILED):
            columns = {key: torch.as_tensor(column) for key, column in data.items() if not _is_text(column)}
    elif isinstance(data, list | tuple) and all(isinstance(item, Tensor | np.ndarray) for item in data):
        columns = tuple(map(torch.as_tensor, data))
    else:
        return _DatasetSamples(data, collate, structure)

    tensors = [tensor.detach().cpu() for tensor in structure.flatten(columns)]
    lengths = [len(tensor) if tensor.dim() else 0 for tensor in tensors]
    if len(set(lengths)) > 1 or lengths[0] == 0:
        raise InputError(f"A Workload's tensors must be inputs and a target of equal length, not of {lengths}.")
    return TensorSamples(tensors)


def _dataset_of(loader: "DataLoader[Any]") -> Any:
    """Return the samples that a DataLoader draws from.

    The run chooses the batch size and the order, so a sampler that does more than pick a subset is refused. The result
    is wrapped in a Subset, so that a list of tensors is not mistaken for columns.
    """
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    if loader.batch_sampler is None:
        cause = "batch_size=None"
    elif type(loader.batch_sampler) is not BatchSampler:
        cause = type(loader.batch_sampler).__name__
    else:
        sampler = loader.batch_sampler.sampler
        if type(sampler) is SubsetRandomSampler:
            return Subset(loader.dataset, sampler.indices)
        if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
            return Subset(loader.dataset, range(len(loader.dataset)))  # type: ignore[arg-type]
        cause = type(sampler).__name__
    raise InputError(
        f"The Workload's DataLoader has {cause}, but a run draws its own batches, uniformly from all samples. "
        "Give it a DataLoader with a batch size and no custom sampler, or the Dataset."
    )
