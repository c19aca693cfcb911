"""A recorded call as a program: tapes, with a host call after each but the last.

    forward, backward │ optimizer.step() │ update a moving average
         segment 0    │    host call     │        segment 1

A host call is Python that runs for real in every replay, so whatever it does needs no following.
"""

from dataclasses import dataclass, replace
from itertools import count

import torch

from ..tape.tape import ExternKernel, Key, Operation, Tape, View

# Stands on a tape where a host call was made, and holds the gradients that it saw, by parameter.
HOST_CALL = ExternKernel("host call", lambda names, gradients: None, ("names", "gradients"))


@dataclass(frozen=True)
class Segment:
    tape: Tape
    provides: dict[Key, View]  # Each of its tape's outputs, as the whole call's tape knows it.
    gradients: tuple[View | None, ...] | None  # For the host call after it. None after the last segment.
    gradient_names: tuple[str, ...] = ()


def cut_at_host_calls(tape: Tape) -> list[Segment]:
    """What a later segment reads is copied to memory that lasts, since each segment is a graph of its own."""
    pieces: list[list[Operation]] = [[]]
    stops: list[Operation | None] = []
    wanted = {view: key for key, view in tape.outputs.items()}
    for operation in tape.operations:
        if operation.operator is HOST_CALL:
            for name, view in zip(*operation.args, strict=True):
                if view:
                    wanted.setdefault(view, Key("gradient", f"{name} at update {len(pieces)}"))
            stops.append(operation)
            pieces.append([])
        else:
            pieces[-1].append(operation)
    persistent, buffer_bytes = dict(tape.persistent), dict(tape.buffer_bytes)
    numbers = count(max(buffer_bytes, default=0) + 1)
    segments = []
    for index, (operations, stop) in enumerate(zip(pieces, [*stops, None], strict=True)):
        made = {buffer: operation for operation in operations for buffer in operation.allocates}
        later = {view.buffer for piece in pieces[index + 1 :] for operation in piece for view in operation.views()}
        homes = {buffer: next(numbers) for buffer in made if buffer in later}
        for buffer, home in homes.items():
            size = buffer_bytes[home] = buffer_bytes[buffer]
            persistent[home] = torch.zeros(size, dtype=torch.uint8, device=tape.device).untyped_storage()
            # Fusion cannot follow memory that is read as another type, so bytes are the last resort.
            whole = (v for v in made[buffer].results if v and v.buffer == buffer and _fills(v, size))
            source = next(whole, View(buffer, 0, (size,), (1,), torch.uint8))
            target = replace(source, buffer=home)
            operations.append(
                Operation(torch.ops.aten.copy_.default, (target, source), {}, (), (), made[buffer].origin)
            )
        provides = {key: view for view, key in wanted.items() if view.buffer in made}
        outputs = {key: replace(view, buffer=homes.get(view.buffer, view.buffer)) for key, view in provides.items()}
        own = replace(
            tape, operations=tuple(operations), outputs=outputs, persistent=dict(persistent), buffer_bytes=buffer_bytes
        )
        names, gradients = map(tuple, stop.args) if stop else ((), None)
        segments.append(Segment(own, provides, gradients, names))
        persistent |= {buffer: persistent[home] for buffer, home in homes.items()}
    return segments


def _fills(view: View, size: int) -> bool:
    return view.is_dense and view.byte_range == (0, size) and not (view.conjugate or view.negative)
