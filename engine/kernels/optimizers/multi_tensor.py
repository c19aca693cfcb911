"""Arguments of the multi-tensor kernels, which take tuples with a fixed number of slots, one for each tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from torch import Tensor

from ..launching import times_16

T = TypeVar("T")

SLOTS = 16


@dataclass(frozen=True)
class BlockTable:
    """Which programs of a launch take which tensor. Both tuples are encoded with `times_16`."""

    programs: int
    first_blocks: tuple[int, ...]  # Unused slots start past the last block, so no program takes them.
    numels: tuple[int, ...]

    @classmethod
    def of(cls, tensors: Sequence[Tensor], block_size: int) -> "BlockTable":
        starts = list(accumulate((math.ceil(tensor.numel() / block_size) for tensor in tensors), initial=0))
        return cls(
            programs=starts[-1],
            first_blocks=fill_slots([times_16(start) for start in starts[:SLOTS]]),
            numels=fill_slots([times_16(tensor.numel()) for tensor in tensors]),
        )


def fill_slots(values: Sequence[T]) -> tuple[T, ...]:
    """Pad the values to one for each slot, by repeating the last."""
    return tuple(values) + (values[-1],) * (SLOTS - len(values))
