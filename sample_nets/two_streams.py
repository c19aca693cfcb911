"""Two branches, overlapped by hand in plain PyTorch. The lesson "Streams by hand" shows this code."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.cuda import Stream

Branch = Callable[[Tensor], Tensor]


def overlap(x: Tensor, left: Branch, right: Branch, side: Stream) -> Tensor:
    """Return left(x) + right(x). `side` is a torch.cuda.Stream()."""
    main = torch.cuda.current_stream()
    x_ready = main.record_event()
    with torch.cuda.stream(side):  # Launch into the side stream.
        side.wait_event(x_ready)
        b = right(x)
        b_ready = side.record_event()
    a = left(x)  # Back in the main stream.
    main.wait_event(b_ready)
    b.record_stream(main)  # Keep b's memory until main has used it.
    return a + b
