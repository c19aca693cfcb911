"""Evaluates gradient-boosted regression trees with NumPy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BoostedTrees:
    """The nodes of all trees, in flat arrays. The prediction is the sum of the leaves that a row reaches."""

    roots: NDArray[np.int32]
    features: NDArray[np.int8]  # The column that each node tests, or -1 for a leaf.
    values: NDArray[np.float32]  # A leaf's value, or the threshold above which a row goes right.
    right_offsets: NDArray[np.uint8]  # How much later a node's right child is. Its left child is the next node.

    def predict(self, rows: NDArray[np.float32]) -> NDArray[np.float64]:
        row_count, tree_count = len(rows), len(self.roots)
        nodes = np.tile(self.roots, row_count)  # Where each row is in each tree.
        descending = np.flatnonzero(self.features[nodes] >= 0)
        while len(descending):
            current = nodes[descending]
            goes_right = rows[descending // tree_count, self.features[current]] > self.values[current]
            current += np.where(goes_right, self.right_offsets[current], 1)
            nodes[descending] = current
            descending = descending[self.features[current] >= 0]
        return self.values[nodes].reshape(row_count, tree_count).sum(1, dtype=np.float64)
