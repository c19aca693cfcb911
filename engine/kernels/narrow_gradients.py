"""An update that takes in a gradient's cast need not store the fp32 copy, if only the check would read it.

The check is given the 16-bit gradient, which has the same values. That saves AdamW 4 of its 30 bytes a weight.
"""

from dataclasses import replace

from ..tape.tape import Tape, View
from .flow import Flow
from .updates import adam_update, sgd_update


def with_narrow_gradients(tape: Tape) -> Tape:
    flow, narrow = Flow(tape), dict[int, View]()  # By the copy's buffer.
    for at in flow.positions():
        if (update := flow[at]).operator not in (sgd_update, adam_update):
            continue
        weights, gradients, copies, *rest = update.args
        for gradient, copy in zip(gradients, copies, strict=True):
            if copy and flow.users(copy) == [at] and flow.fills_buffer(gradient) and flow.writers(gradient)[-1] < at:
                narrow[copy.buffer] = gradient
        copies = [None if copy and copy.buffer in narrow else copy for copy in copies]
        made = tuple(view for view in update.creates if view.buffer not in narrow)
        buffers, args = tuple(view.buffer for view in made), (weights, gradients, copies, *rest)
        flow.put(at, replace(update, args=args, results=made, creates=made, allocates=buffers))

    def output(view: View) -> View:
        gradient = narrow.get(view.buffer)
        return replace(view, buffer=gradient.buffer, dtype=gradient.dtype) if gradient else view

    return replace(flow.as_tape(), outputs={key: output(view) for key, view in tape.outputs.items()})
