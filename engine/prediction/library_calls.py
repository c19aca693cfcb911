"""Breaks a convolution into the calls that PyTorch makes for it: layout copies, and one call for each gradient.

The model then prices a whole backward pass and its split parts alike, and its errors largely cancel in a speedup.
"""

import math
from dataclasses import replace

from ..tape.work import CONVOLUTIONS
from .signatures import OperationSignature, Scalar, TensorLayout

_ONE_GRADIENT_MASKS = ((True, False, False), (False, True, False))


def library_calls(signature: OperationSignature) -> list[OperationSignature]:
    """Return the calls that an operation makes. Any but a convolution is one call."""
    if signature.kind not in CONVOLUTIONS:
        return [signature]
    calls = [_one_tensor_call("clone", source, copy, ()) for source, copy in _layout_copies(signature)]
    mask = signature.scalar("output_mask")
    if mask is None:
        return [*calls, signature]
    others = tuple(scalar for scalar in signature.scalars if scalar[0] != "output_mask")
    for own_mask, is_wanted in zip(_ONE_GRADIENT_MASKS, mask, strict=False):
        if is_wanted:
            calls.append(replace(signature, scalars=(*others, ("output_mask", own_mask))))
    if mask[2]:
        gradient = signature.required("grad_output")
        dimensions = (0, *range(2, len(gradient.sizes)))
        calls.append(_one_tensor_call("sum", gradient, signature.results[-1], (("dim", dimensions),)))
    return calls


def copied_bytes(signature: OperationSignature) -> int:
    """Return the memory that a convolution's layout copies take while it runs."""
    return sum(copy.nbytes for _, copy in _layout_copies(signature)) if signature.kind in CONVOLUTIONS else 0


def runs_channels_last(convolution: OperationSignature) -> bool:
    """Return whether PyTorch runs a convolution in the channels-last format: if its input or its weight has it."""
    weight = convolution.required("weight")
    # The strides of a 1×1 weight also tell its format, although both formats store the same bytes.
    has_marked_strides = len(weight.sizes) > 3 and (weight.strides[-1] > 1 or math.prod(weight.sizes[2:]) > 1)
    return convolution.required("input").is_channels_last or (has_marked_strides and weight.strides[1] == 1)


def _layout_copies(convolution: OperationSignature) -> list[tuple[TensorLayout, TensorLayout]]:
    """Return each activation that is not contiguous in the convolution's format, with its copy."""
    channels_last = runs_channels_last(convolution)
    activations = [layout for name, layout in convolution.tensors if name in ("input", "grad_output")]
    pairs = [(layout, layout.contiguous(channels_last=channels_last)) for layout in activations]
    return [(source, copy) for source, copy in pairs if source.extents != copy.extents]


def _one_tensor_call(
    kind: str, source: TensorLayout, result: TensorLayout, scalars: tuple[tuple[str, Scalar], ...]
) -> OperationSignature:
    return OperationSignature(
        kind=kind,
        tensors=(("self", source),),
        scalars=scalars,
        results=(result,),
        flops=0,
        bytes_moved=source.nbytes + result.nbytes,
        is_pointwise=kind == "clone",
    )
