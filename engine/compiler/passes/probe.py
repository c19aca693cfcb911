"""Looks on at an ordinary eager call, to learn whether its backward pass can be replayed and how long it takes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...capture.passes.autograd_graph import InnerGraph
from ...capture.passes.recording import DOUBLE_BACKWARD, REPEATED_BACKWARD
from ...capture.results import objects_in
from ...device.torch_private import (
    autograd_number_of,
    backward_has_inputs,
    next_autograd_number,
    running_backward_pass,
    tensor_hooks,
)
from ...errors import GraphBreak
from ...measure.stopwatch import Stopwatch
from .timings import PassTimes

_INNER_GRADIENT = GraphBreak("the script takes the gradient of one of its outputs, from which another is computed")


class Probe:
    """Call `run` once. It only adds hooks to the call's own autograd nodes, which change no result."""

    def __init__(
        self,
        device: torch.device,
        times: PassTimes,
        on_backward: Callable[[], None],
        on_irregular: Callable[[GraphBreak], None],
    ) -> None:
        self.node_count = 0
        self._device = device
        self._times = times
        self._on_backward = on_backward
        self._on_irregular = on_irregular
        self._backward_pass: int | None = None
        self._running: Stopwatch | None = None
        self._feeding: list[weakref.ref[Tensor]] = []

    def run(self, call: Callable[[], Any]) -> Any:
        first_number = next_autograd_number()
        with Stopwatch(self._device) as stopwatch:
            result = call()
        self._times.forward.append(stopwatch)
        tensors = (value for value in objects_in(result) if isinstance(value, Tensor))
        outputs = [item for item in tensors if item.grad_fn and autograd_number_of(item.grad_fn) >= first_number]
        if not outputs:
            return result
        graph = InnerGraph(outputs, (), first_number)
        self.node_count = len(graph.nodes)
        self._feeding = [weakref.ref(outputs[index]) for index in graph.feeding_outputs()]
        for output in outputs:
            output.grad_fn.register_prehook(self._on_start)  # type: ignore[union-attr]
        min(graph.nodes, key=autograd_number_of).register_hook(self._on_end)
        return result

    def _on_start(self, _gradients: object) -> None:
        backward_pass = running_backward_pass()
        if backward_pass == self._backward_pass:
            return
        if torch.is_grad_enabled():
            self._on_irregular(DOUBLE_BACKWARD)
        elif self._backward_pass is not None:
            self._on_irregular(REPEATED_BACKWARD)
        elif self._feeding and (backward_has_inputs() or any(map(_wants_gradient, self._feeding))):
            self._on_irregular(_INNER_GRADIENT)
        else:
            self._on_backward()
            self._running = Stopwatch(self._device).__enter__()
        self._backward_pass = backward_pass

    def _on_end(self, *_gradients: object) -> None:
        if self._running:
            self._running.__exit__()
            self._times.backward.append(self._running)
            self._running = None


def _wants_gradient(reference: "weakref.ref[Tensor]") -> bool:
    tensor = reference()
    return tensor is not None and (tensor.retains_grad or any(tensor_hooks(tensor)))
