"""Splits a recorded call into segments, with a host call after each but the last.

    forward, backward │ optimizer.step() │ update a moving average
         segment 0    │    host call     │        segment 1

A host call is Python that really runs in every replay, so nothing that it does needs to be recorded or guarded.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..tape.tape import ExternKernel, Key, Operation, Tape, View, tensor_over

# Marks a host call on a tape. Its arguments are the gradients that the call saw, and their parameters' names.
HOST_CALL = ExternKernel("host call", lambda names, gradients: None, ("names", "gradients"))


@dataclass(frozen=True)
class SegmentTape:
    tape: Tape
    call_views: dict[Key, View]  # Each output of `tape`, as a view on the whole call's tape.
    gradients: tuple[View | None, ...] = ()  # What the host call after the segment reads.
    gradient_names: tuple[str, ...] = ()
    host_setup: Any = None  # The HostSetup of that call.


def host_calls_on(tape: Tape) -> list[Operation]:
    return [operation for operation in tape.operations if operation.operator is HOST_CALL]


def persistent_outputs(tape: Tape) -> dict[View, torch.Tensor]:
    """Return the call's outputs, and the gradients that its host calls read, which no segment allocates."""
    views = [*tape.outputs.values(), *(view for host_call in host_calls_on(tape) for view in host_call.views())]
    return {view: tensor_over(tape.persistent[view.buffer], view) for view in views if view.buffer in tape.persistent}


def split_at_host_calls(tape: Tape) -> list[SegmentTape]:
    """Split the tape. Each segment is its own CUDA graph, so it copies what later ones read to static buffers."""
    groups: list[list[Operation]] = [[]]
    outputs = {view: key for key, view in tape.outputs.items()}
    for operation in tape.operations:
        if operation.operator is not HOST_CALL:
            groups[-1].append(operation)
            continue
        for name, view in zip(*operation.args, strict=True):
            if view:
                outputs.setdefault(view, Key("gradient", f"{name} at update {len(groups)}"))
        groups.append([])

    persistent = dict(tape.persistent)
    buffer_bytes = dict(tape.buffer_bytes)
    segments = []
    for index, (operations, host_call) in enumerate(zip(groups, [*host_calls_on(tape), None], strict=True)):
        producers = {buffer: operation for operation in operations for buffer in operation.allocates}
        read_later = {view.buffer for group in groups[index + 1 :] for operation in group for view in operation.views()}
        static_buffers = {}
        for buffer, producer in producers.items():
            if buffer in read_later:
                static = static_buffers[buffer] = max(buffer_bytes) + 1
                size = buffer_bytes[static] = buffer_bytes[buffer]
                persistent[static] = torch.zeros(size, dtype=torch.uint8, device=tape.device).untyped_storage()
                operations.append(_copy_whole_buffer(producer, buffer, static, size))
        call_views = {key: view for view, key in outputs.items() if view.buffer in producers}
        segment_tape = replace(
            tape,
            operations=tuple(operations),
            outputs={
                key: replace(view, buffer=static_buffers.get(view.buffer, view.buffer))
                for key, view in call_views.items()
            },
            persistent=dict(persistent),
            buffer_bytes=buffer_bytes,
        )
        names, gradients = host_call.args if host_call else ((), ())
        setup = host_call.kwargs.get("setup") if host_call else None
        segments.append(SegmentTape(segment_tape, call_views, tuple(gradients), tuple(names), setup))
        persistent |= {buffer: persistent[static] for buffer, static in static_buffers.items()}
    return segments


def _copy_whole_buffer(producer: Operation, buffer: int, target: int, size: int) -> Operation:
    def fills_buffer(view: View) -> bool:
        plain = not (view.conjugate or view.negative)
        return view.buffer == buffer and view.is_dense and view.byte_range == (0, size) and plain

    # Fusion cannot follow memory that is read as another type, so a view of raw bytes is the last resort.
    as_bytes = View(buffer, offset=0, sizes=(size,), strides=(1,), dtype=torch.uint8)
    source = next((view for view in producer.results if view and fills_buffer(view)), as_bytes)
    return Operation(
        torch.ops.aten.copy_.default, (replace(source, buffer=target), source), {}, (), (), producer.origin
    )
