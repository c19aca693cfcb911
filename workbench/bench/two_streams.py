"""`lanework bench --suite two-streams --out FOLDER`: record the lessons' hand-written streams and their race."""

import gzip
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lanework.engine.errors import InputError
from lanework.engine.measure.cuda_timeline import trace_events
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import Kernel
from lanework.sample_nets.two_streams import Branch, overlap

from ..present import terminal
from ..present.lessons.two_streams import (
    FINAL_WAIT,
    RECORDING_FILE,
    HandWrittenVariant,
    TwoStreamsRecording,
    module_source,
)
from ..present.wording import number

_TRIALS = 5
# A running sum over a few long rows uses few SMs, and lasts much longer than Python needs to launch it.
_SHAPE = (16, 2**21)
_LAYERS_IN_LAUNCH_ORDER = ("right", "right", "left", "add")


def record_two_streams(out: Path | None) -> None:
    """Record the code, write the result into `out`, and print it."""
    if not torch.cuda.is_available():
        raise InputError("The two-streams suite needs a CUDA GPU.")
    recording = record()
    if out:
        write_atomically(out / RECORDING_FILE, gzip.compress(recording.model_dump_json().encode(), mtime=0))
    variants = {
        "one stream": recording.one_stream,
        "two streams": recording.two_streams,
        "without the wait": recording.without_wait,
    }
    rows = [
        [
            name,
            number(max(kernel.end_us for kernel in variant.kernels) / 1e3),
            str(variant.wrong_results),
            str(variant.wrong_results_on_same_input),
        ]
        for name, variant in variants.items()
    ]
    terminal.print_table([recording.gpu, "ms", f"wrong of {recording.trials}", "with a repeated input"], rows)


def record() -> TwoStreamsRecording:
    """Run the code on one stream, on two, and on two with its final wait deleted."""
    edited: dict[str, Any] = {}
    exec(module_source().replace(FINAL_WAIT, ""), edited)

    def variant(function: Callable[..., Tensor], side: torch.cuda.Stream) -> HandWrittenVariant:
        return _record_variant(partial(function, left=_left, right=_right, side=side))

    return TwoStreamsRecording(
        gpu=torch.cuda.get_device_name(),
        created=date.today(),
        trials=_TRIALS,
        one_stream=variant(overlap, torch.cuda.current_stream()),
        two_streams=variant(overlap, torch.cuda.Stream()),
        without_wait=variant(edited["overlap"], torch.cuda.Stream()),
    )


def _left(x: Tensor) -> Tensor:
    return x.cumsum(dim=1)


def _right(x: Tensor) -> Tensor:
    return x.cumsum(dim=1).cumsum(dim=1)


def _record_variant(function: Branch) -> HandWrittenVariant:
    def is_wrong(x: Tensor) -> bool:
        expected = _left(x) + _right(x)
        result = function(x)
        torch.cuda.synchronize()
        return not torch.equal(result, expected)

    x = torch.randn(_SHAPE, device="cuda")
    # The first calls load kernels and allocate memory. Both may wait for the GPU, which would hide the race.
    for _ in range(3):
        is_wrong(x)
    return HandWrittenVariant(
        wrong_results_on_same_input=sum(is_wrong(x) for _ in range(_TRIALS)),
        wrong_results=sum(is_wrong(torch.randn_like(x)) for _ in range(_TRIALS)),
        kernels=_trace(partial(function, x)),
    )


def _trace(call: Callable[[], Tensor]) -> tuple[Kernel, ...]:
    """Return the kernels of one call, in the order of their launches."""

    def call_twice() -> None:  # The profiler delays the first call's launches.
        for _ in range(2):
            call()
            torch.cuda.synchronize()

    traced = sorted(trace_events(call_twice, torch.device("cuda")), key=lambda event: event.correlation or 0)
    events = traced[len(traced) // 2 :]
    origin_us = min(event.start_us for event in events)
    main_stream = events[-1].stream
    return tuple(
        Kernel(
            name=event.name,
            layer=layer,
            lane=0 if event.stream == main_stream else 1,
            start_us=event.start_us - origin_us,
            duration_us=event.duration_us,
        )
        for event, layer in zip(events, _LAYERS_IN_LAUNCH_ORDER, strict=True)
    )
