"""Sets cuDNN's process-wide flags for a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def cudnn_flags(**flags: bool) -> Iterator[None]:
    """Set these flags of `torch.backends.cudnn` in the block. PyTorch's own context also resets all the others."""
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        yield
