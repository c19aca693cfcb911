"""Read-only copies of tensors on the host. Copies of the same bytes share their memory.

Setting up saves the same weights at several levels, and restores them many times. A fingerprint tells, far faster than
a copy over PCIe, that a tensor has been saved already or still has its saved value.
"""

from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..device.hardware import using_cores
from .fingerprints import Fingerprint, fingerprint_of

HOST = torch.device("cpu")

_MIN_SHARED_BYTES = 2**18  # A smaller tensor is quicker to copy than to hash.
_STAGING_WORDS = 2**23
# Each piece waits for its slowest thread, so with all cores one busy program would slow a copy several times over.
_MAX_COPYING_CORES = 8  # And at most half of them.

_SAVED: WeakValueDictionary[tuple[int, Fingerprint], NDArray[np.int32]] = WeakValueDictionary()


class HostCopy:
    values: Tensor  # With the original's shape, and its strides if it was dense. Never write to it.

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        self._fingerprint: Fingerprint | None = None
        words = _words_of(tensor)
        if words is None:
            self.values = tensor.to(HOST, copy=True)
            return
        self._fingerprint = fingerprint_of(words)
        saved = _SAVED.get((len(words), self._fingerprint))
        if saved is None:
            saved = np.empty(len(words), dtype=np.int32)  # NumPy asks for huge pages, which are faster to fill.
            _transfer(torch.from_numpy(saved), words)
            _SAVED[len(words), self._fingerprint] = saved
        self._words = torch.from_numpy(saved)
        self.values = self._words.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def copy_to(self, target: Tensor) -> None:
        """Give a tensor of the same shape these values."""
        words = self._matching_words(target)
        if words is None:
            target.detach().copy_(self.values)
        else:
            _transfer(words, self._words)

    def restore(self, original: Tensor) -> None:
        """Like `copy_to`, for a tensor that may well have these values still."""
        is_borrowed = (
            original.is_cpu and original.layout == torch.strided and not original.untyped_storage().resizable()
        )
        if is_borrowed and torch.equal(original, self.values):
            return  # Memory that belongs to NumPy may be a read-only map of a file, where a write would crash.
        words = None if original.is_cpu else self._matching_words(original)
        if words is None or fingerprint_of(words) != self._fingerprint:
            self.copy_to(original)

    def to(self, device: torch.device) -> Tensor:
        """Return a new tensor with these values."""
        tensor = torch.empty_like(self.values, device=device)
        self.copy_to(tensor)
        return tensor

    def _matching_words(self, tensor: Tensor) -> Tensor | None:
        values = self.values
        same_layout = (tensor.dtype, tensor.shape, tensor.stride()) == (values.dtype, values.shape, values.stride())
        return _words_of(tensor.detach()) if self._fingerprint and same_layout else None


def _words_of(tensor: Tensor) -> Tensor | None:
    """Return the memory of a large, dense and plain tensor as int32, or None for any other tensor."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or tensor.is_conj() or tensor.is_neg() or tensor.nbytes < _MIN_SHARED_BYTES:
        return None
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    is_aligned = tensor.nbytes % 4 == 0 and tensor.storage_offset() * tensor.itemsize % 4 == 0
    return in_memory_order.view(-1).view(torch.int32) if in_memory_order.is_contiguous() and is_aligned else None


def _transfer(target: Tensor, source: Tensor) -> None:
    """Copy flat words. To or from a GPU they pass through pinned memory, so that several cores do the host's part."""
    if target.device == source.device:
        target.copy_(source)
        return
    staging = torch.empty(_STAGING_WORDS, dtype=torch.int32, device=HOST, pin_memory=True)
    with using_cores(min(max(torch.get_num_threads() // 2, 1), _MAX_COPYING_CORES)):
        for target_part, source_part in zip(target.split(_STAGING_WORDS), source.split(_STAGING_WORDS), strict=True):
            if source.is_cpu:
                target_part.copy_(source_part.pin_memory(), non_blocking=True)  # It travels while the next is staged.
            else:
                target_part.copy_(staging[: len(source_part)].copy_(source_part))
