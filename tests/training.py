"""Small trainers, and a comparison with eager PyTorch that shares no code with the product's own check."""

import copy
import random
import time
from itertools import islice

import torch
from torch import nn
from torch.nn import functional

from lanework.engine import Settings, Workload
from lanework.engine.capture.origins import OriginTracker
from lanework.engine.device.hardware import choose_device
from lanework.engine.device.torch_private import spin
from lanework.engine.rewrites.fusion.fx_graph import trace_graph
from lanework.engine.rewrites.fusion.stages import CompiledStage, Stages
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.tape.tape import LOSS_KEY, Key
from lanework.engine.workloads.trainer import Trainer

SCHEDULES = ["serial", "branch-parallel", "pipelined", "batch-parallel"]
SHAPE = (2, 6, 6)


class Net(nn.Module):
    """A network from a forward function and its layers."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def conv(inputs=4, outputs=4, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def head(channels=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 36, 3))


def two_branches():
    return Net(
        lambda m, x: m.head(m.left(y := m.stem(x)).relu() + m.right(y).tanh()),
        stem=conv(2),
        left=conv(),
        right=conv(size=1),
        head=head(),
    )


def make_workload(model, samples=40):
    generator = torch.Generator().manual_seed(1)
    data = (
        torch.randn(samples, *SHAPE, generator=generator),
        torch.randint(3, (samples,), generator=generator),
    )
    return Workload(model, data=data, held_out=data)


def make_trainer(model, device, **changes):
    settings = Settings.parse(**{"network": "test", "batch": 8, "lanes": 3, "device": device} | changes)
    workload = model if isinstance(model, Workload) else make_workload(model)
    return Trainer(workload, settings, choose_device(device)), settings


def tape_of(trainer, fragments=1):
    return trainer.capture(fragments).program.segments[0].tape


def compile_program(trainer, schedule, settings):
    return trainer.compiler().compile(ScheduleSpec.parse(schedule), trainer.compile_options(settings))


def compile_for(trainer, schedule, settings):
    """Return the compiled step's only segment."""
    return compile_program(trainer, schedule, settings).main


def delays(device, seed):
    """A launch hook that holds lanes up at random, so that a missing wait shows."""
    chance = random.Random(seed)

    def hook(launch):
        if chance.random() < 0.15:
            spin(400_000) if device == "cuda" else time.sleep(0.001)

    return hook


def assert_trains_like_eager(model, device, schedule, steps=3, seed=0, **changes):
    """Train a copy in a hand-written loop, and compare every tensor after every step."""
    trainer, settings = make_trainer(model, device, **changes)
    twin = copy.deepcopy(trainer.model)
    trainable = [parameter for parameter in twin.parameters() if parameter.requires_grad]
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(trainable, settings.learning_rate, 0.9, fused=True)
    else:
        optimizer = torch.optim.AdamW(trainable, settings.learning_rate, fused=True)
    compiled = compile_for(trainer, schedule, settings)
    bf16 = settings.precision == "bf16"
    with compiled.start(delays(device, seed)) as executor:
        for step, batch in enumerate(islice(trainer.feed.batches(), 2, 2 + steps)):
            trainer.load(batch)
            torch.manual_seed(step)
            executor.step()
            torch.manual_seed(step)
            optimizer.zero_grad()
            loss = 0
            for *inputs, labels in zip(*(t.tensor_split(compiled.fragments) for t in batch), strict=True):
                with executor.limited_to_lane_cores():
                    with torch.autocast(device, torch.bfloat16, enabled=bf16):
                        part = functional.cross_entropy(twin(*inputs), labels) * (len(labels) / settings.batch)
                    part.backward()
                loss += part.detach()
            optimizer.step()
            gradients = {Key("gradient", name): p.grad for name, p in twin.named_parameters() if p.grad is not None}
            torch.testing.assert_close(executor.outputs, {LOSS_KEY: loss, **gradients})
            torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict())
    return trainer, compiled


def trace_passes(trainer):
    """Return the step's forward and backward pass as a function, and as the FX graph that fusion starts from."""
    functions = []
    Stages(tape_of(trainer)).compile(lambda function: CompiledStage(functions.append(function), ()))
    (passes,) = functions
    with (tracker := OriginTracker(trainer.model)).following():
        return passes, trace_graph(passes, tracker, trainer.device)


def traced_passes(model, images):
    def passes():
        loss = model(images).sin().mean()
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]

    with (tracker := OriginTracker(model)).following():
        return passes, trace_graph(passes, tracker, images.device)
