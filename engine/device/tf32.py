"""Reading and changing whether CUDA may use TF32 for fp32 convolutions and matrix products.

PyTorch has two APIs for this. The old `allow_tf32` flags raise when they are read after the new API was used, so this
module reads the new `fp32_precision` settings, which the old flags also write. A setting of "none" inherits:

    torch.backends ──▶ torch.backends.cudnn ──▶ cudnn.conv, cudnn.rnn, cuda.matmul
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Newer versions of torch start cudnn.conv and cudnn.rnn with a value that means "inherit, or else TF32".
# Python cannot write that value back, so a setting that holds it must not be written at all.
_UNSET = "unset"


def matmul_uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def convolution_uses_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32")


@contextmanager
def convolution_tf32_flipped() -> Iterator[None]:
    """Turn cuDNN's TF32 off within the block if it is on, and on if it is off. Matrix products are not affected.

    Afterwards every setting is as it was, including whether it inherits.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    was_on = convolution_uses_tf32()
    flipped = "ieee" if was_on else "tf32"
    stored = _stored_precisions()
    if stored[cudnn.conv] == _UNSET:  # Change what it inherits, and keep matmul from inheriting that too.
        changes = {matmul: "tf32" if matmul_uses_tf32() else "ieee", cudnn: flipped}
    elif stored[cudnn.rnn] == _UNSET:
        changes = {cudnn.conv: flipped}
    else:
        changes = {cudnn.conv: flipped, cudnn.rnn: flipped}
    with ExitStack() as restore:
        for setting in changes:
            restore.callback(setattr, setting, "fp32_precision", stored[setting])
        if cudnn.rnn in changes and _old_cudnn_flag_is_readable():  # Keep it readable for code inside the block.
            restore.callback(setattr, cudnn, "allow_tf32", was_on)
            cudnn.allow_tf32 = not was_on
        for setting, precision in changes.items():
            setting.fp32_precision = precision
        yield


def _old_cudnn_flag_is_readable() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32 is not None
    except RuntimeError:  # It disagrees with the new settings.
        return False


def _stored_precisions() -> dict[Any, str]:
    """Return the value that each CUDA setting itself holds.

    Reading a setting gives the value after inheritance, so this changes the parents briefly to see which follow them.
    """
    root: Any = torch.backends
    cudnn: Any = torch.backends.cudnn
    stored = {}
    with ExitStack() as restore:
        restore.callback(setattr, root, "fp32_precision", root.fp32_precision)
        root.fp32_precision = "none"
        stored[cudnn] = cudnn.fp32_precision
        restore.callback(setattr, cudnn, "fp32_precision", stored[cudnn])
        for setting in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
            cudnn.fp32_precision = "none"
            without_parent = setting.fp32_precision
            cudnn.fp32_precision = "ieee"
            is_unset = without_parent == "tf32" and setting.fp32_precision == "ieee"
            stored[setting] = _UNSET if is_unset else without_parent
    return stored
