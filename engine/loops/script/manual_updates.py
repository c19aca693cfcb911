"""Notices that a script updates its weights by hand, as in `p.data -= lr * p.grad`.

No hook sees such an update, but the weights differ from one backward pass to the next. The end of the backward pass
that follows an update then stands in for the update's own end.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ...errors import SourceLine

_MAX_PASSES_PER_UPDATE = 128


class ManualUpdates:
    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}  # Of each leaf's values, at the latest backward pass.
        self._passes: list[tuple[SourceLine, ...]] = []  # The lines of the backward passes since the last update.
        self._has_seen_update = False
        self._passes_per_update: int | None = None

    @property
    def parameters(self) -> list[Tensor]:
        """The Parameters that got gradients or, if there are none, the plain tensors that did."""
        return [leaf for leaf in self._sums if isinstance(leaf, nn.Parameter)] or list(self._sums)

    @property
    def _has_given_up(self) -> bool:
        """Looking is slow, and a script may compute gradients without ever training, as for saliency maps."""
        return self._passes_per_update is None and len(self._passes) >= _MAX_PASSES_PER_UPDATE

    def note_graph(self, outputs: Iterable[Tensor]) -> None:
        """Call this before each backward pass."""
        if self._passes_per_update is not None or self._has_given_up:
            return
        self._sums |= {leaf: _sum_of(leaf) for leaf in _leaves_of(outputs) if leaf not in self._sums}
        self._sums = {leaf: self._sums[leaf] for leaf in self.parameters}

    def follows_update(self, lines: tuple[SourceLine, ...]) -> bool:
        """Return whether the backward pass that these lines have just run is the first since an update.

        Comparing weights waits for the GPU, and would be recorded. So after two updates, passes are only counted.
        """
        if self._has_given_up:
            return False
        self._passes.append(lines)
        if self._passes_per_update is None:
            if not self._weights_changed():
                return False
            if self._has_seen_update:  # Passes from one line accumulate. Those from several form a cycle by themselves.
                self._passes_per_update = len(self._passes) if len(set(self._passes)) == 1 else 1
            self._has_seen_update = True
        elif len(self._passes) < self._passes_per_update:
            return False
        self._passes.clear()
        return True

    def _weights_changed(self) -> bool:
        before = self._sums
        self._sums = {leaf: _sum_of(leaf) for leaf in before}
        return any(before[leaf].item() != self._sums[leaf].item() for leaf in before)


def _sum_of(leaf: Tensor) -> Tensor:
    return leaf.detach().sum(dtype=torch.promote_types(leaf.dtype, torch.float32))


def _leaves_of(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the plain, dense tensors that autograd would accumulate gradients into."""
    waiting = [output.grad_fn for output in outputs]
    visited = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        waiting += [following for following, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, Tensor) and type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
            yield leaf
