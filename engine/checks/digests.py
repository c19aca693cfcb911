"""A tensor's digest: a few kilobytes from which its distance to another tensor can be told.

The check compares digests, so that it never keeps a second set of weights, gradients or optimizer state. A small
tensor's digest holds all its values. A large one's holds its exact norm, a fingerprint, and a *count sketch*: each
value gets a fixed random sign, and is added to one of about 2,000 sums in turn. The sketch is linear, so the difference
of two sketches is the sketch of the difference. Its norm estimates the distance with a standard error of about 1.6%,
whether the error is in one element, in a row or a column, or everywhere.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..device.streams import allocating_apart
from ..runtime.chunks import chunks_of
from ..runtime.fingerprints import random_integers, row_hashes
from ..runtime.host_copies import HOST
from ..tape.tape import Key, Tensors

_MAX_KEPT_WHOLE = 2**14
_SUM_COUNTS = (2039, 2053, 2063, 2069)  # Primes. One that divides no dimension spreads each column over all sums.
_SIGN_OFFSETS = 2**16  # Each chunk takes its signs from another offset in one table.
_MIN_RELATIVE_DISTANCE = 1e-17  # Tensors whose bits differ get at least this, even if the sketches round it away.

_SIGNS: dict[torch.device, Tensor] = {}


@dataclass(frozen=True, eq=False)
class Digest:
    shape: torch.Size
    is_floating_point: bool
    norm: float  # Like the sketch, over the finite values: the -inf of a mask says nothing about its size.
    sketch: NDArray[np.float64]
    fingerprint: object  # Equal for equal values, even of another data type or layout.
    non_finite: Hashable = None  # Equal if the same elements are NaN, inf and -inf. None if there are none.

    @property
    def kind(self) -> Hashable:
        """Only digests of the same kind are a finite distance apart."""
        return self.shape, self.sketch.shape, self.non_finite

    def distance_to(self, other: "Digest") -> float:
        """Return the norm of the difference. It is infinite unless the shapes, NaNs and infinities are the same."""
        if self.kind != other.kind:
            return math.inf
        if self.fingerprint == other.fingerprint:
            return 0.0
        return max(_norm(self.sketch - other.sketch), _MIN_RELATIVE_DISTANCE * max(self.norm, other.norm))

    def change_since(self, before: "Digest") -> "Digest":
        """Return the digest of this tensor minus `before`, to compare with another change since the same `before`."""
        sketch = self.sketch - before.sketch
        return replace(self, sketch=sketch, norm=_norm(sketch))


Digests = dict[Key, Digest]


def digests_of(tensors: Tensors) -> Digests:
    return {key: digest_of(tensor) for key, tensor in tensors.items()}


def digest_of(tensor: Tensor) -> Digest:
    """Return a tensor's digest. Those of large tensors can be compared only if both were on one kind of device."""
    values = tensor.detach().resolve_conj()
    if values.is_complex():
        values = torch.view_as_real(values)
    digest = _digest_whole(values) if values.numel() <= _MAX_KEPT_WHOLE else _digest_in_chunks(values)
    return replace(digest, shape=tensor.shape, is_floating_point=tensor.is_floating_point())


def _digest_whole(tensor: Tensor) -> Digest:
    copy = tensor.to(HOST).to(_wide_dtype(tensor), copy=True)  # A tensor cannot be resized after `.numpy()`.
    values = copy.numpy(force=True).ravel() + 0  # The sum turns -0 into 0.
    sketch = values.astype(np.float64)
    non_finite = None
    if not (is_finite := np.isfinite(sketch)).all():
        non_finite = np.nan_to_num(np.where(is_finite, 0, sketch), nan=1, posinf=2, neginf=3).tobytes()
        values = sketch = np.where(is_finite, sketch, 0)
    fingerprint = hash((sketch if tensor.is_floating_point() else values).tobytes())
    return Digest(tensor.shape, tensor.is_floating_point(), _norm(sketch), sketch, fingerprint, non_finite)


def _digest_in_chunks(tensor: Tensor, *, has_non_finite: bool = False) -> Digest:
    sums = next(count for count in _SUM_COUNTS if tensor.numel() % count)
    sketch = torch.zeros(sums, dtype=torch.float64, device=tensor.device)
    norms, hashes, non_finite_hashes = [], [], []
    for number, chunk in enumerate(chunks_of(tensor)):
        values = _flat_and_padded(chunk, sums)
        if has_non_finite:
            kinds = values.masked_fill(values.isfinite(), 0).nan_to_num_(nan=1, posinf=2, neginf=3)
            non_finite_hashes.append(row_hashes(kinds.int()))
            values.nan_to_num_(nan=0, posinf=0, neginf=0)
        hashes.append(row_hashes(values.view(torch.int32)))
        values = values.double()
        norms.append(torch.linalg.vector_norm(values))
        offset = number % _SIGN_OFFSETS
        sketch += values.mul_(_signs(offset, len(values), tensor.device)).view(-1, sums).sum(0)
        del values  # Before the next chunk's temporaries are made.
    # One copy to the host, as each waits for the device.
    parts = [sketch, torch.stack(norms), *(part.view(torch.float64) for part in hashes)]
    host_sketch, host_norms, host_hashes = np.split(torch.cat(parts).numpy(force=True), [sums, sums + len(norms)])
    norm = math.hypot(*host_norms)
    if not (math.isfinite(norm) or has_non_finite):
        return _digest_in_chunks(tensor, has_non_finite=True)
    non_finite = tuple(torch.cat(non_finite_hashes).tolist()) if has_non_finite else None
    return Digest(tensor.shape, tensor.is_floating_point(), norm, host_sketch, host_hashes.tobytes(), non_finite)


def _flat_and_padded(chunk: Tensor, sums: int) -> Tensor:
    """Return a copy in logical order, padded with zeros to whole rows of the sketch."""
    count = chunk.numel()
    flat = torch.zeros(count + -count % sums, dtype=_wide_dtype(chunk), device=chunk.device)
    flat[:count].view(chunk.shape).copy_(chunk)
    return flat.add_(0)  # The sum turns -0 into 0.


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    """Return a type that holds the values exactly, and is the same for 16-bit and fp32 tensors."""
    if not tensor.is_floating_point():
        return torch.int64
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _signs(offset: int, count: int, device: torch.device) -> Tensor:
    """Return part of one fixed sequence of 1 and -1. Only as much of it is kept as the largest chunk has needed."""
    if len(_SIGNS.get(device, ())) < offset + count:
        with allocating_apart(device):
            words = random_integers(math.ceil((count + _SIGN_OFFSETS) / 8), device)
            _SIGNS[device] = words.view(torch.int8).bitwise_or_(1).sign_()
    return _SIGNS[device][offset : offset + count]


def _norm(values: NDArray[np.float64]) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(values).sum())
