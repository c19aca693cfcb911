"""Skip the fp32 copies of 16-bit gradients that an update stores, where only the correctness check would read them.

The check gets the 16-bit gradient, which has the same values. That saves AdamW 4 of its 30 bytes per weight.
"""

from dataclasses import replace

from ...tape.tape import Tape, View
from ..flow import Flow
from .updates import adam_update, sgd_update


def without_fp32_gradient_copies(tape: Tape) -> Tape:
    """Return the tape with those copies left out, and with the 16-bit gradients as outputs in their place."""
    flow = Flow(tape)
    substitutes: dict[int, View] = {}  # The 16-bit gradient, by the buffer of its dropped copy.
    for position in flow.positions():
        update = flow[position]
        if update.operator not in (sgd_update, adam_update):
            continue
        weights, gradients, copies, *other_args = update.args
        for gradient, copy in zip(gradients, copies, strict=True):
            is_unread = copy and flow.users(copy) == [position]
            if is_unread and gradient.is_dense and flow.writers(gradient)[-1] < position:
                substitutes[copy.buffer] = gradient
        copies = [None if copy and copy.buffer in substitutes else copy for copy in copies]
        kept = tuple(view for view in update.creates if view.buffer not in substitutes)
        args = (weights, gradients, copies, *other_args)
        allocates = tuple(view.buffer for view in kept)
        flow.put(position, replace(update, args=args, results=kept, creates=kept, allocates=allocates))

    outputs = dict(tape.outputs)
    for key, view in tape.outputs.items():
        if substitute := substitutes.get(view.buffer):
            outputs[key] = replace(
                view, buffer=substitute.buffer, offset=substitute.offset + view.offset, dtype=substitute.dtype
            )
    return replace(flow.as_tape(), outputs=outputs)
