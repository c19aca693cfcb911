"""Hashes a tensor's bits on its own device, so that it can be compared with an earlier one without keeping that.

Each row of 32-bit words is multiplied by fixed 64-bit random numbers, and summed with wrap-around. Two rows that differ
have the same sum with a probability of at most 2⁻³², and typically 2⁻⁶⁴.
"""

from functools import cache

import torch
from torch import Tensor

from .chunks import chunk_elements

Fingerprint = tuple[int, ...]

_ROW_WORDS = 2**16
# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def fingerprint_of(words: Tensor) -> Fingerprint:
    """Return the fingerprint of a flat int32 tensor."""
    return tuple(torch.cat([row_hashes(chunk) for chunk in words.split(chunk_elements(words.device))]).tolist())


def row_hashes(words: Tensor) -> Tensor:
    """Return the part of a fingerprint for one chunk of int32 words, without waiting for the device."""
    multipliers = _multipliers(words.device)
    whole = len(words) - len(words) % _ROW_WORDS
    hashes = []
    if whole:
        hashes.append((words[:whole].view(-1, _ROW_WORDS) * multipliers).sum(1))
    if rest := len(words) - whole:
        hashes.append((words[whole:] * multipliers[:rest]).sum(0, keepdim=True))
    return torch.cat(hashes)


def random_integers(count: int, device: torch.device) -> Tensor:
    """Return SplitMix64's first numbers. This uses no generator, so a recording cannot take it for the step's draw."""
    numbers = torch.arange(1, count + 1, dtype=torch.int64, device=device).mul_(_INCREMENT)
    for shift, multiplier in _MIXING_ROUNDS:
        shifted = (numbers >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # The mask makes the shift unsigned.
        numbers.bitwise_xor_(shifted).mul_(multiplier)
    return numbers


@cache
def _multipliers(device: torch.device) -> Tensor:
    return random_integers(_ROW_WORDS, device) | 1
