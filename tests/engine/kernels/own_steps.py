"""Steps that hold each pattern of the kernel rules, and a comparison of a rewritten tape with the real step.

Run as a program, with TRITON_INTERPRET=1, it checks the kernels on the CPU.
"""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from lanework.engine.capture.origins import OriginTracker
from lanework.engine.capture.recorder import record_once
from lanework.engine.kernels import availability, updates
from lanework.engine.kernels.tiling import Tiling, tiled_by
from lanework.engine.planning.placement import around_critical_path
from lanework.engine.rewrites import own_kernels
from lanework.engine.rewrites.fusion import graph_kernels, graph_rewrites
from lanework.engine.rewrites.fusion.fx_graph import graph_of
from lanework.engine.runtime.launcher import start_executor
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import Key
from lanework.engine.tape.verifier import verify
from tests.training import Net


def unit(inputs, outputs=8, activation=nn.ReLU):
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.weight, 1, 0.3), nn.init.normal_(norm.bias, 0, 0.3)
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
    """The step with its passes as Inductor would be given them. They run as they stand."""
    tracker = OriginTracker(step.model)
    with tracker.following():
        graph = graph_of(step.passes, tracker, step.images.device)
    graph_kernels.use_own_kernels(graph.module.graph, graph.origins, step.images.device)
    graph_rewrites.sum_into_small_tables(graph.module.graph, graph.origins)
    graph_rewrites.scatter_into_sums(graph.module.graph, graph.origins)
    graph.module.recompile()
    return partial(graph.module, *graph.inputs)


class TinyStep:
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
        return (loss := self.loss()).detach(), *torch.autograd.grad(loss, list(self.model.parameters()))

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

    def rewritten(self, *rewrites, **facts):
        tape = replace(self.record(), **facts)
        for rewrite in rewrites or (own_kernels.use_own_kernels, own_kernels.use_own_updates):
            verify(tape := rewrite(tape))
        return tape

    def assert_replays(self, tape, steps=2, **tolerance):
        """On three lanes, against the real step of a copy. The weights are loaded anew in between."""
        graph = operation_graph(tape)
        with start_executor(tape, graph, around_critical_path(graph, 3 if tape.device.type == "cuda" else 1)) as own:
            for _ in range(steps):
                self.model.load_state_dict({name: (t * 0.9).to(t.dtype) for name, t in self.model.state_dict().items()})
                twin = copy.deepcopy(self)
                torch.testing.assert_close((own.run(), self.state()), (twin.run(), twin.state()), **tolerance)


@contextmanager
def pretending_a_gpu():
    """The rules then edit a CPU's tapes too. Only Triton's interpreter can run those."""
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(availability, covers=lambda device: True, require_triton=lambda device: None)
        )
        stack.enter_context(patch.object(updates, "_gives_pytorchs_bits", lambda *_: True))
        yield


def check_in_interpreter():
    sgd = {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}
    windows = (3, 1, 1), (5, 2, 2), (3, 2, 0)
    one_kernel, two_kernels, three_kernels = Tiling(128, 1, 8), *(Tiling(64, 1, 8, 1, 1.5, n) for n in (2, 3))
    with pretending_a_gpu(), np.errstate(over="ignore"):
        for build, tiling, options in (
            (residual, three_kernels, sgd),
            (residual, one_kernel, {"optimizer": torch.optim.AdamW, "eps": 1e-2}),
            (branching, two_kernels, {"momentum": 0.9}),
        ):
            with tiled_by(tiling):
                step = TinyStep(build, **options)
                step.assert_replays(step.rewritten(), steps=1, rtol=1e-4, atol=1e-5)
        for size, stride, bias in ((7, 2, False), ((3, 2), 1, True)):
            step = TinyStep(partial(stem, size, stride, bias), dtype=torch.float16, size=(2, 3, 9, 8), momentum=0.9)
            step.assert_replays(step.rewritten(own_kernels.use_own_kernels), steps=1, rtol=1e-2, atol=1e-3)
        for build, size, kind in (
            *((partial(depthwise, *window), (2, 4, 6, 7), "depthwise_input_gradient") for window in windows),
            (patches, (2, 3, 19, 7), "mm"),
            (transformer, (2, 4, 5, 3), "layer_norm_backward"),
        ):
            with tiled_by(Tiling(128, 1, 8, 1, 1, pixels=3)):
                step = TinyStep(build, size=size, dtype=torch.float16, momentum=0.9)
                tape = step.rewritten(own_kernels.use_own_kernels)
                assert any(operation.kind == kind for operation in tape.operations)
                step.assert_replays(tape, steps=1, rtol=1e-2, atol=2e-4)
        with tiled_by(Tiling(128, 1, 8, 1, 1)):
            step.assert_replays(step.rewritten(own_kernels.use_own_updates, drops_gradients=True), 1, check_dtype=False)
        compiled = through_fx(step)
        with torch.no_grad():
            fused = compiled()
        torch.testing.assert_close(tuple(fused), step.passes(), rtol=1e-2, atol=2e-4)
