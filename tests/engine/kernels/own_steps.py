"""Tiny networks with each pattern that the kernel rules match, and a check of a rewritten tape against eager."""

import copy
import inspect
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import torch
from torch import nn

from lanework.engine.capture.origins import OriginTracker
from lanework.engine.capture.recorder import record_once
from lanework.engine.kernels import availability
from lanework.engine.kernels.optimizers import fused_optimizers
from lanework.engine.planning.placement import around_critical_path
from lanework.engine.rewrites import own_kernels
from lanework.engine.rewrites.fusion import graph_kernels, graph_rewrites
from lanework.engine.rewrites.fusion.fx_graph import trace_graph
from lanework.engine.runtime.launcher import start_executor
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import Key
from lanework.engine.tape.verifier import verify
from tests.interpreter import in_interpreter
from tests.training import Net

_try_kernels = inspect.unwrap(fused_optimizers._try_kernels)  # Without its cache.


def unit(inputs, outputs=8, activation=nn.ReLU):
    """Return a convolution, a BatchNorm and an activation."""
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.weight, 1, 0.3)
    nn.init.normal_(norm.bias, 0, 0.3)
    after = [activation(inplace=True)] if activation else []
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), norm, *after)


def residual():
    def forward(m, x):
        x = m.stem(x)
        x = m.first(x).add_(m.side(x)).relu_()
        x = torch.relu(x + m.second(x))
        return m.last(m.swish(x))

    layers = {name: unit(8, activation=None) for name in ("first", "side", "second")}
    return Net(forward, stem=unit(4), swish=unit(8, 6, nn.SiLU), last=nn.Conv2d(6, 8, 1, bias=False), **layers)


def branching():
    def forward(m, x):
        x = m.stem(x).relu_()
        x = torch.cat([m.left(x), torch.cat([m.biased(x).relu(), m.right(x)], 1), m.pool(x)], 1)
        return m.a(x) + m.b(x) + m.c(x)

    layers = {name: nn.Conv2d(29, 8, 1, bias=name == "a") for name in "abc"}
    biased = {"stem": nn.Conv2d(4, 8, 1), "biased": nn.Conv2d(8, 5, 1)}
    return Net(forward, left=unit(8), right=unit(8), pool=nn.MaxPool2d(3, 1, 1), **biased, **layers)


def stem(size, stride, bias):
    return nn.Sequential(nn.Conv2d(3, 24, size, stride, 1, bias=bias), nn.ReLU(inplace=True))


def depthwise(size, stride, padding, channels=6):
    layer = nn.Conv2d(channels, channels, size, stride, padding, groups=channels)
    return nn.Sequential(nn.Conv2d(4, channels, 1), layer, nn.Conv2d(channels, 8, 1))


def patches():
    return nn.Sequential(nn.Conv2d(3, 8, (9, 3), (9, 3)), nn.Conv2d(8, 8, 1))


def transformer(width=12, classes=21):
    """The casts are those of autocast on a GPU. It has a LayerNorm before a branch, after an add, and between casts."""

    def forward(m, images):
        x = m.entry_norm(m.entry(images.permute(0, 2, 3, 1).flatten(1, 2)).float()).to(torch.half)
        x = x.float() * m.scale.cos() + m.kinds(torch.arange(x.shape[1], device=x.device) % 2)
        x = x + m.down(nn.functional.gelu(m.up(m.before(x))))
        x = m.after(x + m.mix(x))
        x = x + m.query(x) * nn.functional.gelu(m.key(x), approximate="tanh")
        targets = torch.arange(x.shape[0] * x.shape[1], device=x.device) % classes
        return nn.functional.cross_entropy(m.out(x).float().flatten(0, 1), targets, ignore_index=2)

    layers = {name: nn.Linear(width, width) for name in ("mix", "query", "key")}
    layers |= {name: nn.LayerNorm(width) for name in ("entry_norm", "before", "after")}
    layers |= {"up": nn.Linear(width, 2 * width), "down": nn.Linear(2 * width, width), "out": nn.Linear(width, classes)}
    model = Net(forward, entry=nn.Linear(4, width), kinds=nn.Embedding(3, width), **layers)
    model.scale = nn.Parameter(torch.ones(width))
    for norm in (model.entry_norm, model.before, model.after):
        nn.init.normal_(norm.weight, 1, 0.3)
    return model


def through_fx(step):
    """Return a function that runs the FX graph which Inductor would be given, without compiling it."""
    tracker = OriginTracker(step.model)
    with tracker.following():
        graph = trace_graph(step.passes, tracker, step.images.device)
    graph_kernels.use_own_kernels(graph.module.graph, graph.origins, step.images.device)
    graph_rewrites.sum_into_small_tables(graph.module.graph, graph.origins)
    graph_rewrites.scatter_into_sums(graph.module.graph, graph.origins)
    graph.module.recompile()
    return partial(graph.module, *graph.inputs)


class TinyStep:
    """A training step on one fixed batch, with a fused optimizer."""

    def __init__(self, build, device="cpu", optimizer=torch.optim.SGD, dtype=None, size=(2, 4, 5, 3), **options):
        torch.manual_seed(0)
        self.model = build().to(device, memory_format=torch.channels_last)
        self.optimizer = optimizer(self.model.parameters(), 0.05, fused=True, **options)
        self.images = torch.randn(size, device=device).contiguous(memory_format=torch.channels_last)
        self.dtype = dtype
        self.run()

    def loss(self):
        with torch.autocast(self.images.device.type, self.dtype, enabled=bool(self.dtype)):
            return self.model(self.images).float().sin().mean()

    def passes(self):
        loss = self.loss()
        return loss.detach(), *torch.autograd.grad(loss, list(self.model.parameters()))

    def run(self):
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        outputs = {Key("gradient", name): p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        self.optimizer.zero_grad()
        return outputs | {Key("loss", "loss"): loss.detach()}

    def state(self):
        return self.model.state_dict(), list(self.optimizer.state.values())

    def record(self):
        return record_once(self.run, self.model, [self.images]).tape

    def rewritten(self, *rewrites, **tape_fields):
        """Return the step's tape after these rewrites or, by default, with all of Lanework's kernels."""
        tape = replace(self.record(), **tape_fields)
        for rewrite in rewrites or (own_kernels.use_own_kernels, own_kernels.use_own_updates):
            tape = rewrite(tape)
            verify(tape)
        return tape

    def assert_replays(self, tape, steps=2, **tolerance):
        """Compare replays of the tape with eager steps of a copy. New weights are loaded before each."""
        graph = operation_graph(tape)
        lanes = 3 if tape.device.type == "cuda" else 1
        with start_executor(tape, graph, around_critical_path(graph, lanes)) as executor:
            for _ in range(steps):
                self.model.load_state_dict({name: (t * 0.9).to(t.dtype) for name, t in self.model.state_dict().items()})
                eager = copy.deepcopy(self)
                torch.testing.assert_close((executor.run(), self.state()), (eager.run(), eager.state()), **tolerance)


@contextmanager
def pretending_a_gpu(*, inexact_updates=False):
    """Let the rules edit a CPU's tapes. Only Triton's interpreter can run the result.

    The update rule's trial really runs, in the interpreter. The kernels round as CUDA's optimizers do, and a CPU's may
    not. So a test that needs the update kernels asks for `inexact_updates`, and the trial then accepts close results.
    """

    def try_kernels(*arguments):
        return in_interpreter(_update_trial, *arguments, inexact=inexact_updates)

    with kernels_enabled(), patch.object(fused_optimizers, "_try_kernels", try_kernels):
        yield


@cache
def _update_trial(*arguments, inexact):
    comparison = partial(torch.allclose, rtol=1e-5, atol=1e-5) if inexact else torch.equal
    with patch.object(torch, "equal", comparison):
        return _try_kernels(*arguments)


@contextmanager
def kernels_enabled():
    """Count the CPU as a supported GPU. The outcomes of trials are not cached, so that they reach no other test."""
    with (
        patch.multiple(availability, supports_device=lambda device: True, require_triton=lambda device: None),
        patch.object(fused_optimizers, "_try_kernels", _try_kernels),
    ):
        yield


def count_kinds(tape):
    return Counter(operation.kind for operation in tape.operations)
