"""Perturbs each result of a tape by about one rounding error, to measure how far rounding alone can move a tensor."""

import math

import torch
from torch import Tensor

from ..kernels.layouts import DTYPES_16_BIT
from ..runtime.buffers import Buffers
from ..runtime.chunks import chunks_of
from ..runtime.step import Step
from ..tape.selections import selected_from
from ..tape.tape import Operation, Tape, View, map_leaves

# About one relative rounding error, by data type and device type.
ROUNDING_ERROR = {
    (torch.bfloat16, "cpu"): 2**-8,
    (torch.bfloat16, "cuda"): 2**-8,
    (torch.float16, "cpu"): 2**-11,
    (torch.float16, "cuda"): 2**-11,
    (torch.float32, "cpu"): 2**-20,  # A long sum collects a few.
    (torch.float32, "cuda"): 2**-11,  # A GPU may multiply fp32 as TF32.
}
# Small fp16 gradients are subnormal. Their spacing is constant, and is one rounding error of a value of this size.
_FP16_SUBNORMAL_SCALE = 2**-13
_MAX_KEY_CANCELLATION = 16
_CONVOLUTION = torch.ops.aten.convolution.default


def rounding_error(dtype: torch.dtype, step: Step) -> float:
    # If the products are in 16 bits, nothing runs as TF32.
    may_be_tf32 = step.precision == "fp32" and step.device.type == "cuda"
    return ROUNDING_ERROR.get((dtype, "cuda" if may_be_tf32 else "cpu"), 0.0)


def can_overwrite(view: View) -> bool:
    is_expanded = any(stride == 0 and size > 1 for size, stride in zip(view.sizes, view.strides, strict=True))
    return view.dtype.is_floating_point and view.count > 0 and not is_expanded


class ResultPerturbation:
    """The noise of one run. Runs 2n and 2n + 1 have opposite signs, so that a ReLU at its threshold flips in one."""

    def __init__(self, step: Step, tape: Tape, run_number: int) -> None:
        self._step = step
        self._generator = torch.Generator(step.device).manual_seed(run_number // 2)
        self._sign = (-1) ** run_number
        self._exact_buffers = _exact_buffers(tape)
        results = (view for operation in tape.operations for view in operation.results if view)
        self._largest_elements = max((view.count for view in results), default=0)

    def apply_to_query_gradient(self, operation: Operation, buffers: Buffers) -> None:
        """If the operation is the backward of attention on a GPU, move its query gradient by one rounding error."""
        if adds_in_any_order(operation) and (view := operation.results[0]) and can_overwrite(view):
            self._perturb(buffers.tensor(view), buffers.tensor(view))

    def apply(self, operation: Operation, buffers: Buffers) -> None:
        """Perturb the results of an operation that has just run."""
        for view in filter(None, operation.results):
            if view.buffer not in operation.allocates or view.buffer in self._exact_buffers or not can_overwrite(view):
                continue
            result = buffers.tensor(view)
            if operation.operator is _CONVOLUTION and view.dtype == torch.float32:
                self._perturb(result, self._with_perturbed_weight(operation, buffers))
            elif _is_attention_backward(operation) and view == operation.results[0] and view.dtype in DTYPES_16_BIT:
                self._perturb(result, result, result * _key_cancellation(buffers.tensor(operation.argument("key"))))
            else:
                self._perturb(result, _unrounded(operation, buffers, result), _size_of_sum(operation, view, buffers))

    def _perturb(self, result: Tensor, unrounded: Tensor, magnitude: Tensor | None = None) -> None:
        """Set a result to its value before rounding, plus one rounding error of `magnitude` or of that value."""
        error = self._sign * rounding_error(result.dtype, self._step)
        largest = torch.finfo(result.dtype).max
        tensors = result, unrounded, unrounded if magnitude is None else magnitude
        for chunk, exact, scale in zip(*(chunks_of(tensor, self._largest_elements) for tensor in tensors), strict=True):
            if result.dtype == torch.float16:
                scale = scale.float().abs().clamp_min_(_FP16_SUBNORMAL_SCALE) * scale.sign()
            noise = torch.empty(chunk.shape, device=result.device).uniform_(-1, 1, generator=self._generator)
            perturbed = torch.addcmul(exact, scale, noise, value=error).clamp_(-largest, largest)
            del noise
            size = exact.abs()
            # Rounding never takes a value past ±1, and binary_cross_entropy asserts that its inputs are not.
            perturbed = torch.where(size <= 1, perturbed.clamp(-1, 1), perturbed)
            chunk.copy_(torch.where(size < math.inf, perturbed, exact))  # A mask's -inf must not become NaN.

    def _with_perturbed_weight(self, convolution: Operation, buffers: Buffers) -> Tensor:
        """Return an fp32 convolution's result with its weight rounded too, as TF32 rounds it.

        That error is the same at every position, so unlike the result's own it does not average out in a mean.
        """
        images, weight, *rest = map_leaves(convolution.args, View, buffers.tensor)
        perturbed = torch.empty_like(weight)
        self._perturb(perturbed, weight)
        result: Tensor = convolution.operator(images, perturbed, *rest, **convolution.kwargs)
        return result


def _is_attention_backward(operation: Operation) -> bool:
    return "scaled_dot_product" in operation.kind and "backward" in operation.kind


def adds_in_any_order(operation: Operation) -> bool:
    """Return whether the operation is a library's attention backward, which sums the query gradient with atomics."""
    return _is_attention_backward(operation) and "cpu" not in operation.kind


def _key_cancellation(keys: Tensor) -> float:
    """Return how many times larger the terms of attention's query gradient are than their sum.

    That gradient adds up the keys with 16-bit weights whose sum is zero. What all keys have in common cancels, but
    its rounding errors do not.
    """
    spread = torch.linalg.vector_norm(keys - keys.mean(-2, keepdim=True), dtype=torch.float32)
    ratio = torch.linalg.vector_norm(keys, dtype=torch.float32) / spread
    return ratio.nan_to_num(1).clamp(1, _MAX_KEY_CANCELLATION).item()


def _exact_buffers(tape: Tape) -> set[int]:
    """Return the buffers that must not be perturbed, or a maximum's backward pass would find no input equal to it."""
    compared = {view.buffer for operation in tape.operations if operation.kind == "eq" for view in operation.views()}
    return {
        buffer
        for operation in tape.operations
        for buffer in operation.allocates
        if selected_from(operation) or (operation.origin.phase == "backward" and buffer in compared)
    }


def _unrounded(operation: Operation, buffers: Buffers, result: Tensor) -> Tensor:
    """Return a 16-bit sum in fp32, and any other result as it is.

    Rounding a sum is not always noise: a term that is far smaller than the other, such as a pooled gradient, is lost at
    every position alike. A kernel that keeps the term then differs from eager by more than chance would explain.
    """
    if operation.operator != torch.ops.aten.add.Tensor or result.dtype.itemsize > 2:
        return result
    terms = map_leaves(operation.args, View, lambda view: buffers.tensor(view).float())
    total: Tensor = operation.operator(*terms, **operation.kwargs)
    return total


def _size_of_sum(operation: Operation, result: View, buffers: Buffers) -> Tensor | None:
    """For a sum, such as a bias gradient, return the norm of the terms and the sum together.

    A fused kernel adds the terms in another order, unrounded, and before a probe resets them. Where they cancel,
    their rounding errors are far larger than the sum's own.
    """
    if operation.operator == torch.ops.aten.sum.dim_IntList:
        dims = operation.argument("dim") or None
    elif operation.kind == "convolution_backward" and result == operation.results[2]:
        dims = [0, *range(2, len(operation.args[0].sizes))]
    else:
        return None
    if result.dtype not in (*DTYPES_16_BIT, torch.float32) or result.dtype != operation.args[0].dtype:
        return None
    terms = buffers.tensor(operation.args[0])
    norm = torch.linalg.vector_norm(terms, dim=dims, dtype=torch.float32)
    if terms.dtype == torch.float16:
        norm.clamp_min_(_FP16_SUBNORMAL_SCALE * math.sqrt(terms.numel() / result.count))
    return torch.hypot(norm.reshape(result.sizes), buffers.tensor(result).float())
