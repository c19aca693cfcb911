"""Arithmetic for launch grids, and the facts about a GPU that it needs."""

import math
from functools import cache

import torch

from ..device.readiness import compute_capability


def balanced_program_count(tiles: int, limit: float) -> int:
    """Return how many programs, up to `limit`, share the tiles so that all get about the same number."""
    tiles_per_program = math.ceil(tiles / limit)
    return math.ceil(tiles / tiles_per_program)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def times_16(number: int) -> int:
    """Encode an integer for a tuple argument of a kernel, which divides it by 16 again.

    Triton recompiles a kernel according to which integers in a tuple are multiples of 16. This way all of them are.
    """
    return 16 * number


@cache
def sm_count(device: torch.device) -> int:
    """Return the GPU's number of SMs. Triton's interpreter on a CPU gets 2."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@cache
def supports_dependent_launch(device: torch.device) -> bool:
    """Return whether a kernel can start while the previous one ends: programmatic dependent launch, from Hopper on."""
    return device.type == "cuda" and (compute_capability(device) or (0, 0)) >= (9, 0)
