"""Express one optimizer step as operations on buckets of tensors, each of which can start once its gradients exist."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ...tape.buckets import split_into_buckets
from ...tape.tape import Operation, View
from ..flow import Flow, Position
from ..layouts import DTYPES, MAX_ELEMENTS, is_upcast
from ..rule import call
from .multi_tensor import SLOTS
from .updates import UpdateSettings, adam_update, sgd_update


@dataclass(frozen=True)
class UpdateTensors:
    """The tensors of an update, as parallel lists. A list is empty if the optimizer has no such state."""

    weights: list[View]
    gradients: list[View]
    momentum_buffers: list[View] = field(default_factory=list)
    exp_avgs: list[View] = field(default_factory=list)
    exp_avg_sqs: list[View] = field(default_factory=list)
    steps: list[View] = field(default_factory=list)

    def select(self, indices: Sequence[int]) -> "UpdateTensors":
        """Return the tensors of the weights with these indices, in this order."""
        lists = {name: [views[index] for index in indices] for name, views in vars(self).items() if views}
        return replace(self, **lists)

    def is_supported(self, flow: Flow, index: int) -> bool:
        """Return whether the kernels can update this weight. Its gradient and state need its dtype and layout."""
        weight = self.weights[index]
        state = (self.momentum_buffers, self.exp_avgs, self.exp_avg_sqs)
        elementwise = [views[index] for views in (self.weights, self.gradients, *state) if views]
        steps = self.steps[index : index + 1]
        return (
            weight.is_dense
            and 0 < weight.count <= MAX_ELEMENTS
            and weight.dtype in DTYPES
            and all(view.dtype == weight.dtype and view.laid_out_like(weight) for view in elementwise)
            and all(step.dtype == torch.float32 and not step.sizes for step in steps)
            and all(flow.is_on_device(view) for view in (*elementwise, *steps))
        )


def update_buckets(weight_count: int) -> list[list[int]]:
    """Return the buckets, as indices of weights, in the order that they run. Weight 0's gradient is ready last."""
    return split_into_buckets(range(weight_count), max_items=SLOTS)[::-1]


def build_bucketed_update(
    flow: Flow,
    position: Position,
    tensors: UpdateTensors,
    *,
    lr: float | View,
    settings: UpdateSettings,
    corrections: View | None,
) -> list[Operation]:
    """Return the Triton updates that replace the operation at `position`, whose second argument lists the gradients.

    The weights in `tensors` have one dtype, and start with the one whose gradient is ready last. `corrections` is as in
    `adam_update`, and None for SGD. The gradients' casts to fp32 that the updates absorb are removed from the flow.
    """
    origin = flow[position].origin
    casts = _absorbable_casts(flow, position, tensors.gradients)
    gradients = list(tensors.gradients)
    fp32_copies: list[View | None] = [None] * len(gradients)
    for index, cast in casts.items():
        gradients[index] = flow[cast].args[0]
        fp32_copies[index] = flow.result(cast)
        flow.remove(cast)
    tensors = replace(tensors, gradients=gradients)

    operations = []
    for indices in update_buckets(len(gradients)):
        bucket = tensors.select(indices)
        copies = [fp32_copies[index] for index in indices]
        shared = {"weights": bucket.weights, "gradients": bucket.gradients, "cast": copies, "lr": lr}
        if corrections is None:
            update = call(
                sgd_update, origin, copies, **shared, momentum_buffers=bucket.momentum_buffers, settings=settings
            )
        else:
            update = call(
                adam_update,
                origin,
                copies,
                **shared,
                exp_avgs=bucket.exp_avgs,
                exp_avg_sqs=bucket.exp_avg_sqs,
                corrections=corrections.narrow(1, indices[0], len(indices)),
                settings=settings,
            )
        operations.append(update)
    return operations


def _absorbable_casts(flow: Flow, update: Position, gradients: Sequence[View]) -> dict[int, Position]:
    """Return the casts that the update can do itself, by the gradient's index. All are from the same 16-bit dtype."""
    casts: dict[int, Position] = {}
    dtype = None
    for index, gradient in enumerate(gradients):
        if cast := _cast_that_can_wait(flow, gradient, update):
            dtype = dtype or flow[cast].args[0].dtype
            if flow[cast].args[0].dtype == dtype:
                casts[index] = cast
    return casts


def _cast_that_can_wait(flow: Flow, gradient: View, update: Position) -> Position | None:
    """Find the cast that produced this gradient, unless something such as clipping needs it before the update."""
    writer = flow.last_writer(gradient, update)
    if not writer or not is_upcast(flow[writer]) or not flow.fills_buffer(gradient):
        return None
    uses = sum(view.buffer == gradient.buffer for view in flow[update].args[1])
    return writer if uses == 1 and flow.can_move([writer], update) else None
