"""Looks on at an ordinary eager call, to learn whether its backward pass can be replayed and how long it takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ...capture.passes.autograd_graph import Gradients, InnerGraph, is_cast
from ...capture.passes.linked_outputs import INNER_GRADIENT, GradientRequests
from ...capture.passes.recorded_passes import DOUBLE_BACKWARD, REPEATED_BACKWARD
from ...capture.results import objects_in
from ...capture.state_tensors import has_plain_memory
from ...checks.digests import digest_of
from ...device.torch_private import (
    autocast_depth,
    autograd_number_of,
    backward_has_inputs,
    backward_reaches,
    next_autograd_number,
    running_backward_pass,
    tensor_version,
    view_base,
)
from ...errors import GraphBreak
from ...measure.stopwatch import Stopwatch
from .timings import PassTimes

_VIEWS_AND_CASTS = ("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Expand", "ToCopy")
_HIDDEN_EDIT = GraphBreak(
    "the script changes an argument or an output behind autograd's back, before the backward pass"
)
_UNUSED_ARGUMENT = GraphBreak("an argument with a history reaches only outputs that get no gradient. Detach it")


class _Contents:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self._version = tensor_version(tensor)
        self._digest = digest_of(tensor)

    def has_hidden_change(self) -> bool:
        return tensor_version(self._tensor) == self._version and digest_of(self._tensor).distance_to(self._digest) > 0


class Probe:
    """It looks on at one call, and only adds hooks to the call's own autograd nodes, which change no result."""

    def __init__(
        self,
        device: torch.device,
        times: PassTimes,
        on_backward: Callable[[], None],
        on_irregular: Callable[[GraphBreak], None],
    ) -> None:
        self.launch_count = 0
        self.hides_outputs = True  # Whether the call raised, or made autograd nodes that its result does not show.
        self.on_shared_cast: Callable[[], None] | None = None  # For when other code uses a cached cast of a weight too.
        self._device = device
        self._times = times
        self._on_backward = on_backward
        self._on_irregular = on_irregular
        self._backward_pass: int | None = None
        self._running: Stopwatch | None = None
        self._requests = GradientRequests(())
        self._earlier_nodes: list[Node] = []
        self._contents: list[_Contents] = []

    def run(self, call: Callable[[], Any]) -> Any:
        first_number = next_autograd_number()
        with Stopwatch(self._device) as stopwatch:
            result = call()
        self._times.forward.append(stopwatch)
        self.watch_result(result, first_number)
        return result

    def watch_result(self, result: Any, first_number: int) -> None:
        """Look on at the backward pass of a call whose autograd nodes have numbers from `first_number` on."""
        tensors = (value for value in objects_in(result) if isinstance(value, Tensor))
        outputs = [item for item in tensors if item.grad_fn and autograd_number_of(item.grad_fn) >= first_number]
        self.hides_outputs = not outputs and next_autograd_number() > first_number
        self.watch(outputs, InnerGraph(outputs, (), first_number))

    def watch_contents(self, tensors: Iterable[Tensor]) -> None:
        """Also look for changes through `.data` or NumPy, which a replay would miss. This waits for the GPU."""
        self._contents = [_Contents(tensor) for tensor in tensors if has_plain_memory(tensor)]

    def watch(self, outputs: list[Tensor], graph: InnerGraph) -> None:
        """Watch the backward pass of a call that has just ended."""
        if not outputs:
            return
        computing = [node for node in graph.nodes if not node.name().startswith(_VIEWS_AND_CASTS)]
        self.launch_count = len(computing) + len(graph.other_leaves)
        self._requests = GradientRequests([outputs[index] for index in graph.feeding_outputs()])
        self._earlier_nodes = [node for node in graph.earlier_nodes if not _casts_weight(node)]
        # Changing a view in place gives it a new node, which leads straight to that of its base.
        bases = (view_base(output) for output in outputs)
        for output in (*outputs, *(base for base in bases if base is not None and base.grad_fn in graph.nodes)):
            output.grad_fn.register_prehook(self._on_start)  # type: ignore[union-attr]
        min(graph.nodes, key=autograd_number_of).register_hook(self._on_end)
        if self.on_shared_cast and autocast_depth():
            _watch_casts(graph.nodes, self.on_shared_cast)

    def _on_start(self, _gradients: object) -> None:
        backward_pass = running_backward_pass()
        if backward_pass == self._backward_pass:
            return
        if torch.is_grad_enabled():
            self._on_irregular(DOUBLE_BACKWARD)
        elif self._backward_pass is not None:
            self._on_irregular(REPEATED_BACKWARD)
        elif self._requests:
            self._on_irregular(INNER_GRADIENT)
        elif any(contents.has_hidden_change() for contents in self._contents):
            self._on_irregular(_HIDDEN_EDIT)
        elif not (backward_has_inputs() or all(map(backward_reaches, self._earlier_nodes))):
            self._on_irregular(_UNUSED_ARGUMENT)  # A replay's node would lead the backward pass into that history.
        else:
            self._on_backward()
            self._running = Stopwatch(self._device).__enter__()
        self._backward_pass = backward_pass
        self._earlier_nodes, self._contents = [], []

    def _on_end(self, *_gradients: object) -> None:
        if self._running:
            self._running.__exit__()
            self._times.backward.append(self._running)
            self._running = None


def _casts_weight(node: Node) -> bool:
    return is_cast(node) and hasattr(node.next_functions[0][0], "variable")


def _watch_casts(nodes: list[Node], on_shared: Callable[[], None]) -> None:
    """Call `on_shared` if the cast of a weight that these nodes use once gets another gradient than from that use."""
    uses: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for number, (target, _) in enumerate(node.next_functions):
            if target and _casts_weight(target):
                uses[target].append((node, number))

    def note(addresses: list[int], number: int, computed: Gradients, _: Gradients) -> None:
        addresses[:] = [gradient.data_ptr() for gradient in computed[number : number + 1] if gradient is not None]

    def compare(addresses: list[int], arrived: Gradients) -> None:
        if addresses and arrived[0] is not None and arrived[0].data_ptr() != addresses[0]:
            on_shared()

    for cast, ((node, number), *other_uses) in uses.items():
        if not other_uses:
            addresses: list[int] = []
            node.register_hook(partial(note, addresses, number))
            cast.register_prehook(partial(compare, addresses))
