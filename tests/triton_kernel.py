"""A kernel as users write one: launched directly, inside an autograd function."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(source, result, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, tl.load(source + at, at < count) * factor, at < count)


def launch(values, factor):
    values = values.contiguous()
    result = torch.empty_like(values)
    scale[lambda meta: (triton.cdiv(values.numel(), meta["BLOCK"]),)](
        values, result, factor, values.numel(), BLOCK=1024
    )
    return result


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, values, factor):
        context.factor = factor
        return launch(values, factor)

    @staticmethod
    def backward(context, gradient):
        return launch(gradient, context.factor), None


scaled = Scaled.apply
