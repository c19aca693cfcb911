"""Tells which layer, phase and fragment (micro-batch) of a running step each operation belongs to.

In the forward pass, global module hooks keep a stack of the layers being called. The backward pass calls no layers, but
autograd numbers its nodes in the order that the forward pass creates them. So the tracker notes the next number at each
layer boundary, and looks the running node's number up among those:

    forward    enter conv (7)    leave conv (8)    enter fc (9)    leave fc (11)
    backward   node 10 is running, and 9 <= 10 < 11, so this is fc's backward
"""

import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..device.patches import SharedContext, only_on_this_thread
from ..device.torch_private import next_autograd_number, optimizer_step_hooks, running_autograd_number
from ..runs.run import LOSS, OPTIMIZER, TOP_LEVEL, Layer
from ..tape.tape import Origin, leaves

# AccumulateGrad nodes get the highest possible number, not their place in the forward pass.
_ACCUMULATE_GRAD_NUMBER = 2**63
_UPDATE = Origin(OPTIMIZER, "update")

_active_tracker: ContextVar["OriginTracker | None"] = ContextVar("active_tracker", default=None)


def begin_pass(fragment: int) -> None:
    """Tell the active tracker, if there is one, that this fragment's forward pass comes next."""
    if tracker := _active_tracker.get():
        tracker.begin_pass(fragment)


@contextmanager
def attributed_by(find: Callable[[bool], Origin | None]) -> Iterator[None]:
    """Let `find` give the running operation's origin, for code that calls no layers, such as compiled code.

    Its argument is True for a fused kernel, which holds several layers' work, and False for a plain operator.
    """
    tracker = _active_tracker.get()
    if tracker:
        tracker.find_origin = find
    yield
    if tracker:
        tracker.find_origin = None


@contextmanager
def outside_update() -> Iterator[None]:
    """Attribute the block to layers, although it runs inside `optimizer.step()`, as an optimizer's closure does."""
    tracker = _active_tracker.get()
    if tracker:
        tracker.set_updating(False)
    yield
    if tracker:
        tracker.set_updating(True)


class OriginTracker:
    """Follows the calls of one model's layers. Within `following()`, `current()` gives the running origin."""

    def __init__(self, model: nn.Module) -> None:
        self.python_random_in: Origin | None = None  # The first unrecorded draw from Python or NumPy.
        self.find_origin: Callable[[bool], Origin | None] | None = None  # See `attributed_by`.
        self._model = model
        self._layer_names = {id(module): name or TOP_LEVEL for name, module in model.named_modules()}
        self._layer_stack: list[str] = []
        self._output_shapes: dict[str, tuple[int, ...]] = {}
        self._updating = False
        self._fragment = 0
        self._site = 0  # Counts layer boundaries; see `Origin.site`.
        self._first_site = 0  # Where the count stood when fragment 0 began.
        self._origin = Origin(LOSS, "loss")
        self._backward_origin = self._origin
        # For each site: the number of the first autograd node created there, and the origin there.
        self._first_node_numbers: list[int] = []
        self._forward_origins: list[Origin] = []
        self._has_drawn: Callable[[], bool] | None = None  # Set only while looking for the first draw.

    @contextmanager
    def following(self, has_drawn: Callable[[], bool] | None = None) -> Iterator[None]:
        """Follow the layers and optimizers that this thread calls. `has_drawn` sets `python_random_in`."""
        self._has_drawn = has_drawn
        with (
            torch.autograd.set_multithreading_enabled(False),  # Autograd's GPU thread numbers its nodes separately.
            _without_global_hook_warning,
            register_module_forward_pre_hook(only_on_this_thread(self._enter_layer)),
            register_module_forward_hook(only_on_this_thread(self._leave_layer), always_call=True),
            optimizer_step_hooks(before=lambda *_: self.set_updating(True), after=lambda *_: self.set_updating(False)),
        ):
            token = _active_tracker.set(self)
            try:
                self._start_site()
                yield
                self._start_site()
            finally:
                _active_tracker.reset(token)

    def current(self, *, fused: bool = False) -> Origin:
        """Return the origin of the operation that is running. `fused` says that it is a kernel, not an operator."""
        if self.find_origin:  # An operation that Inductor added has no origin, and takes the previous one.
            self._origin = self.find_origin(fused) or self._origin
        node_number = running_autograd_number()
        if node_number is None:
            return self._origin
        # An AccumulateGrad node runs right after the node that feeds it, and keeps that node's origin.
        if node_number < _ACCUMULATE_GRAD_NUMBER:
            index = max(bisect_right(self._first_node_numbers, node_number) - 1, 0)
            forward = self._forward_origins[index]
            self._backward_origin = Origin(forward.layer, "backward", self._origin.fragment, forward.site)
        return self._backward_origin

    def begin_pass(self, fragment: int) -> None:
        """Start a fragment's forward pass. The fragments of one batch share site numbers; the next batch gets new."""
        if fragment == 0:
            self._first_site = self._site
        self._fragment = fragment
        self._site = self._first_site
        self._start_site()

    def set_updating(self, updating: bool) -> None:
        """Start or stop attributing everything to the optimizer."""
        self._updating = updating
        self._start_site()

    def layers(self) -> tuple[Layer, ...]:
        """Describe each of the model's modules, with the shape of its first output if it was called."""
        parameter_counts: Counter[str] = Counter()
        for name, parameter in self._model.named_parameters():  # A tied weight counts for its first module only.
            parameter_counts[name.rpartition(".")[0]] += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        return tuple(
            Layer(
                name=name or TOP_LEVEL,
                kind=str(getattr(module, "layer_kind", type(module).__name__)),
                parameters=parameter_counts[name],
                output_shape=self._output_shapes.get(name or TOP_LEVEL),
            )
            for name, module in self._model.named_modules()
        )

    def _enter_layer(self, module: nn.Module, _inputs: Any) -> None:
        if self._is_forward_call(module):
            self._layer_stack.append(self._layer_names[id(module)])
            self._start_site()

    def _leave_layer(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        if self._is_forward_call(module):
            name = self._layer_stack.pop()
            tensor = next(leaves(output, torch.Tensor), None)
            if tensor is not None:
                self._output_shapes.setdefault(name, tuple(tensor.shape))
            self._start_site()

    def _is_forward_call(self, module: nn.Module) -> bool:
        # Activation checkpointing calls layers again during the backward pass.
        return id(module) in self._layer_names and running_autograd_number() is None

    def _start_site(self) -> None:
        """Note a boundary, at which a layer, a pass or an update starts or ends, and set the origin after it."""
        if self._has_drawn and self._has_drawn():
            self.python_random_in = self._origin
            self._has_drawn = None
        self._site += 1
        if self._updating:
            self._origin = _UPDATE
        elif self._layer_stack:
            self._origin = Origin(self._layer_stack[-1], "forward", self._fragment, self._site)
        else:
            self._origin = Origin(LOSS, "loss", self._fragment, self._site)
        self._first_node_numbers.append(next_autograd_number())
        self._forward_origins.append(self._origin)


@contextmanager
def _ignoring_global_hook_warning() -> Iterator[None]:
    """A module under torch.compile warns about global hooks, which here are the tracker's and not the user's."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        yield


_without_global_hook_warning = SharedContext(_ignoring_global_hook_warning)
