"""Finds the nearest of many digests. A deep network has thousands of one shape, too many to compare one by one."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from ..tape.tape import Key
from .digests import Digest, Digests

_MIN_NORM = 1e-30
_SLACK = 1e-4  # Far more than the rounding error of a squared relative distance in float32.


class NearestDigests:
    def __init__(self, digests: Digests) -> None:
        by_kind: dict[Hashable, Digests] = defaultdict(dict)
        for key, digest in digests.items():
            by_kind[digest.kind][key] = digest
        self._groups = {kind: _Group(members) for kind, members in by_kind.items()}

    def find(self, digest: Digest) -> list[Key]:
        """Return the keys of the digests from which this one is least far, relative to their norms, in order."""
        group = self._groups.get(digest.kind)
        return group.find(digest) if group else []


class _Group:
    """Digests of one kind."""

    def __init__(self, digests: Digests) -> None:
        self._items = list(digests.items())
        self._norms = np.array([digest.norm or _MIN_NORM for digest in digests.values()])
        self._sketches = np.stack([_normalised_sketch(digest) for digest in digests.values()])
        self._squared_sketches = np.einsum("ij,ij->i", self._sketches, self._sketches)

    def find(self, digest: Digest) -> list[Key]:
        # Expanding |a - b|² takes one product for all, but it cancels. So it only makes a shortlist.
        with np.errstate(all="ignore"):
            sketch, ratios = _normalised_sketch(digest), (digest.norm or _MIN_NORM) / self._norms
            sizes = self._squared_sketches + np.square(sketch).sum() * np.square(ratios)
            rough = sizes - 2 * np.einsum("ij,j->i", self._sketches, sketch) * ratios
            is_too_far = rough - _SLACK * sizes > np.min(rough + _SLACK * sizes)
        shortlist = (self._items[index] for index in np.flatnonzero(~is_too_far))
        errors = {key: digest.distance_to(other) / (other.norm or _MIN_NORM) for key, other in shortlist}
        least = min(errors.values())
        return [key for key, error in errors.items() if error == least]


def _normalised_sketch(digest: Digest) -> NDArray[np.float32]:
    return (digest.sketch / (digest.norm or _MIN_NORM)).astype(np.float32)
