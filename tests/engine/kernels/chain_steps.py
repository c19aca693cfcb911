"""Small functions of the kinds that the chain generator fuses, and a comparison of their fused steps with eager."""

import math
import random
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch._decomp import decomposition_table
from torch.nn import functional as F

from lanework.engine.capture.recorder import record_once
from lanework.engine.device.torch_private import overriding_kernels
from lanework.engine.planning.placement import one_lane
from lanework.engine.rewrites.own_kernels import use_own_kernels
from lanework.engine.runtime.launcher import start_executor
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import Key
from lanework.engine.tape.verifier import verify
from tests.engine.kernels.own_steps import kernels_enabled
from tests.interpreter import in_interpreter

aten = torch.ops.aten


def tanh_gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.float().pow(3)))).to(x.dtype)


def written_out_rms_norm(x, residual, weight):
    wide = (x + residual).float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def written_out_layer_norm(x, weight):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt() * weight


def library_rms_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight) * 2


def layer_norm_without_bias(x, residual, weight):
    return F.layer_norm(x + residual, weight.shape, weight).float() * 2


def gated(activation):
    def gated_unit(x):
        gate, up = (x * 2).chunk(2, -1)
        return activation(gate) * up

    return gated_unit


def rotary(x, cos, sin):
    """As in Llama, but on only a part of each head, as in Phi and GPT-NeoX."""
    turned, passed = x.transpose(1, 2).split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    half = turned.shape[-1] // 2
    rotated = torch.cat([-turned[..., half:], turned[..., :half]], -1)
    return torch.cat([turned * cos.detach() + rotated * sin.detach(), passed], -1).contiguous()


def interleaved_rotary(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos.detach(), sin.detach()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def repeated_heads(x):
    return (x * 3)[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def masked_softmax(scores, mask):
    return (scores * 0.3).masked_fill(mask > 1, -torch.inf).softmax(-1)


def to_channels_last(x, shift):
    return F.silu(x + shift).contiguous(memory_format=torch.channels_last)


def shifted_windows(x):
    return F.pad(x.roll((-2, 1), (1, 2)) * 2, (0, 0, 1, -1, 0, 3), value=0.5)


def convolution_and_residual(x, weight, bias):
    x = x.contiguous(memory_format=torch.channels_last)
    return (F.conv2d(x, weight.detach(), bias.detach()) + x).sigmoid()


def in_place(x, y):
    return (x * 2).add_(y).relu_() * 3


def empty_slices(x):
    """The last level of a parallel scan shifts a sequence of one element."""
    unread, read = x.exp()[:, :1], x[:, :1].sigmoid()
    return torch.cat([x, unread[:, :-1], read[:, :-1]], 1) * read


def odds_and_ends(x, y):
    z = torch.where(x > y, x.sigmoid().log(), 1 - y.exp().reciprocal()) + x.relu().square() * y.erf()
    return torch.addcmul(z, x.sin().clamp(-0.5, 0.7), y.cos(), value=2)[:, -1] / (x.abs() + 1).pow(1.5)[:, 0]


# Each function with the shapes of its arguments, and the most operations that may be left of its two passes.
CASES = {
    "tanh GELU": (tanh_gelu, [(3, 7, 21), (21,)], 3),
    "written-out RMSNorm": (written_out_rms_norm, [(3, 7, 21), (3, 7, 21), (21,)], 3),
    "written-out LayerNorm": (written_out_layer_norm, [(3, 7, 21), (21,)], 3),
    "nn.RMSNorm": (library_rms_norm, [(3, 7, 21), (3, 7, 21), (21,)], 3),
    "LayerNorm without a bias": (layer_norm_without_bias, [(3, 7, 21), (1, 7, 21), (21,)], 4),
    "SwiGLU": (gated(F.silu), [(3, 7, 22)], 2),
    "GeGLU": (gated(F.gelu), [(3, 7, 22)], 2),
    "rotary": (rotary, [(2, 5, 3, 10), (5, 6), (5, 6)], 2),
    "interleaved rotary": (interleaved_rotary, [(2, 3, 5, 6), (5, 3), (5, 3)], 2),
    "repeated heads": (repeated_heads, [(2, 2, 5, 6)], 2),
    "masked softmax": (masked_softmax, [(2, 3, 9, 9), (9, 9)], 3),
    "change of layout": (to_channels_last, [(2, 9, 5, 3), (9, 1, 1)], 3),
    "shifted windows": (shifted_windows, [(2, 5, 4, 3)], 2),
    "bias and residual": (convolution_and_residual, [(2, 5, 3, 4), (5, 5, 1, 1), (5,)], 6),
    "in place": (in_place, [(5, 7), (5, 7)], 2),
    "empty slices": (empty_slices, [(3, 2, 7)], 12),
    "odds and ends": (odds_and_ends, [(5, 3, 7), (5, 3, 7)], 4),
}


def random_function(seed):
    """Return a function of one tensor: a random sequence of views, copies, reductions and pointwise operations."""

    def function(x):
        choose = random.Random(seed)
        values = [x]
        for _ in range(choose.randint(3, 12)):
            x = choose.choice(values[-3:])
            result = _random_operation(choose, x, [y for y in values if y.shape == x.shape])
            if result.dim() and 0 < result.numel() <= 4000:
                values.append(result)
        return values[-1] * choose.choice(values).flatten()[0]

    return function


def _random_operation(choose, x, same_shape):
    other, dim = choose.choice(same_shape), choose.randrange(x.dim())
    size, start = x.shape[dim], choose.randrange(x.shape[dim])
    factor = math.gcd(x.numel(), choose.choice([2, 3, 4, 5, 6, 8]))
    operations = [
        lambda: x + other,
        lambda: x * other.tanh(),
        lambda: x.clone().sub_(other, alpha=2).sigmoid_(),
        lambda: _overwritten_after_reading(x.detach() * 2, dim, start) * x,
        lambda: x * other.narrow(dim, start, 1),
        lambda: x.transpose(dim, -1),
        lambda: x.movedim(dim, 0).contiguous(),
        lambda: x.reshape(factor, -1),
        lambda: x.reshape(-1, factor),
        lambda: x.unflatten(dim, (math.gcd(size, factor), -1)),
        lambda: x[(slice(None),) * dim + (slice(start, None, choose.randint(1, 3)),)],
        lambda: x.select(dim, start),
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
        lambda: torch.cat([x, other.narrow(dim, start, size - start)], dim),
        lambda: torch.stack([x, other], dim),
        lambda: x.roll(start, dim),
        lambda: F.pad(x, (start % 3 - 1, 2), value=0.5),
        lambda: x.sum(dim),
        lambda: x.flatten(0, dim).sum(0, keepdim=True),
        lambda: x - other.mean(-1, keepdim=True),
        lambda: x.softmax(-1),
        lambda: F.normalize(x.abs() + 1, dim=-1),
    ]
    return choose.choice(operations)()


def _overwritten_after_reading(x, dim, length):
    before = x.cos()
    x.narrow(dim, 0, length).neg_()
    return before + x


class FunctionStep:
    """A function's forward and backward pass. Its arguments are slices, so they are neither dense nor aligned."""

    def __init__(self, function, shapes, dtype=torch.float32, device="cpu", *, sliced=True):
        torch.manual_seed(0)
        self.function, self.device = function, device
        self.arguments = []
        for *outer, last in shapes:
            whole = torch.randn(*outer, last + sliced, dtype=dtype, device=device)
            self.arguments.append(whole[..., -last:].requires_grad_())
        with self._cuda_operators():
            self.gradient = torch.randn_like(function(*self.arguments))

    def run(self):
        result = self.function(*self.arguments)
        gradients = torch.autograd.grad(result, self.arguments, self.gradient, allow_unused=True)
        outputs = {Key("gradient", str(number)): grad for number, grad in enumerate(gradients) if grad is not None}
        return outputs | {Key("result", "result"): result.detach()}

    def record(self):
        with self._cuda_operators():
            return record_once(self.run, nn.Identity(), self.arguments).tape

    def rewritten(self):
        tape = self.record()
        with kernels_enabled() if self.device == "cpu" else nullcontext():
            verify(rewritten := use_own_kernels(tape))
        return rewritten

    def assert_matches_eager(self, tape, **tolerance):
        graph = operation_graph(tape)
        with self._cuda_operators(), start_executor(tape, graph, one_lane(graph)) as executor:
            torch.testing.assert_close(executor.run(), self.run(), **tolerance)

    @contextmanager
    def _cuda_operators(self):
        """Give the CPU the two operators that `nn.RMSNorm` calls on CUDA, in PyTorch's reference implementation."""
        operators = aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default

        def rms_norm(x, shape, weight=None, eps=None):
            return aten._fused_rms_norm(x, shape, weight, eps)[0]

        with (
            overriding_kernels("CPU", {operator: decomposition_table[operator] for operator in operators}),
            overriding_kernels("AutogradCPU", {aten.rms_norm.default: rms_norm}),
        ):
            yield


def on(device, check, *arguments):
    """Call a check with the device as its first argument, in Triton's interpreter if that is the CPU."""
    return in_interpreter(check, device, *arguments) if device == "cpu" else check(device, *arguments)
