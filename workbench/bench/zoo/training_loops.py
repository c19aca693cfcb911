"""Builds one of the zoo's networks, and sets up its training loop under `accelerate` or as a baseline."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lanework.engine import accelerate
from lanework.engine.errors import RunError
from lanework.engine.runs.run import COMPILED_IN_GRAPH, REDUCE_OVERHEAD
from lanework.engine.spec.schedules import FUSED, ScheduleSpec
from lanework.engine.spec.settings import Precision

from ..gpu_sharing import ShareGpu, sharing_unless_timing
from ..user_steps import capture_whole_step, make_optimizer, make_step
from .catalogue import ZooNetwork
from .networks.task import Task

_TINY_BATCH = 2
_LEARNING_RATES = {"sgd": 1e-3, "adamw": 1e-4}
_MAX_CALLS_BEFORE_REPLAY = 12
_COMPILED_WARM_UP_CALLS = 4  # reduce-overhead records its graphs after the first.


@dataclass(frozen=True)
class ZooLoop:
    next_step: Callable[[], Tensor]  # What is timed. It returns the loss.
    first_loss: Tensor
    schedule: str | None = None
    notes: tuple[str, ...] = ()
    eager_calls: Callable[[], int] = lambda: 0  # How many calls have not been replays.


@dataclass(frozen=True)
class ZooTraining:
    """A network on its device, with the batch that every step trains on."""

    task: Task
    optimizer_name: str
    device: torch.device
    precision: Precision

    def make_step(self, compute_loss: Callable[..., Tensor], *, fused: bool) -> tuple[Callable[..., Tensor], Optimizer]:
        trained = [parameter for parameter in self.task.model.parameters() if parameter.requires_grad]
        optimizer = make_optimizer(self.optimizer_name, trained, _LEARNING_RATES[self.optimizer_name], fused=fused)
        return make_step(compute_loss, optimizer, self.device, self.precision), optimizer


def import_builder(network: ZooNetwork) -> Callable[[int, bool], Task]:
    module, _, function = network.builder.partition(":")
    build: Callable[[int, bool], Task] = getattr(import_module(f".networks.{module}", __package__), function)
    return build


def build_training(network: ZooNetwork, device: torch.device, precision: Precision, *, tiny: bool) -> ZooTraining:
    """Build a network from a fixed seed. Its images and convolutions' weights are channels-last."""
    build = import_builder(network)
    torch.manual_seed(0)
    with device:
        task = build(_TINY_BATCH if tiny else network.batch, tiny)
    task.model.to(device).train().to(memory_format=torch.channels_last)
    batch = tuple(
        item.contiguous(memory_format=torch.channels_last) if item.dim() == 4 else item for item in task.batch
    )
    return ZooTraining(replace(task, batch=batch), network.optimizer, device, precision)


def start_accelerated(training: ZooTraining, schedule: str, budget_s: float | None, share: ShareGpu) -> ZooLoop:
    """Wrap an ordinary step, which has PyTorch's default optimizer, and call it until it is replayed."""
    plain_step, optimizer = training.make_step(training.task.compute_loss, fused=False)
    spec = ScheduleSpec.parse(schedule)
    step = accelerate(
        plain_step, optimizer=optimizer, schedule=str(spec.without(FUSED)), budget_s=budget_s, fuse=FUSED in spec
    )
    losses: list[Tensor] = []
    with sharing_unless_timing(share):
        while not step.replays:
            if len(losses) == _MAX_CALLS_BEFORE_REPLAY:
                raise RunError(step.explain())
            losses.append(step(*training.task.batch))
    share(True)
    return ZooLoop(
        partial(step, *training.task.batch),
        first_loss=losses[0],
        schedule=step.schedule,
        notes=tuple(step._cache.entries[-1].compiled.remarks()),
        eager_calls=lambda: step._cache.miss_reasons.total(),
    )


def start_baseline(training: ZooTraining, method: str, share: ShareGpu) -> ZooLoop:
    """Compile the forward pass and the loss with torch.compile, and train with a fused optimizer."""
    task = training.task
    notes = ("The baseline leaves out LayerDrop's draws, as its rate is 0.",) if _skip_layer_drop(task.model) else ()
    _hide_recurrent_layers(task.model)
    with torch.no_grad():  # transformers installs some hooks in a model's first call, which would break the graph.
        task.compute_loss(*task.batch)
    mode = "reduce-overhead" if method == REDUCE_OVERHEAD else None
    step, optimizer = training.make_step(torch.compile(task.compute_loss, mode=mode, dynamic=False), fused=True)
    static_batch = [item.clone() for item in task.batch]
    losses: list[Tensor] = []

    def step_on_static_batch() -> Tensor:
        losses.append(step(*static_batch))
        return losses[-1]

    def replay() -> Tensor:
        for static, item in zip(static_batch, task.batch, strict=True):
            static.copy_(item)
        graph.replay()
        return static_loss.clone()

    def step_without_graph() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return step(*task.batch).clone()

    if method == COMPILED_IN_GRAPH:
        graph, static_loss = capture_whole_step(step_on_static_batch, optimizer, training.device, share)
        return ZooLoop(replay, losses[0], notes=notes)
    # The first call both compiles and chooses cuDNN's algorithms, and for that it needs the GPU to itself.
    torch.backends.cudnn.benchmark = training.device.type == "cuda"
    has_convolutions = any(parameter.dim() > 2 for parameter in task.model.parameters())
    share(not (torch.backends.cudnn.benchmark and has_convolutions))
    losses += [step_without_graph() for _ in range(_COMPILED_WARM_UP_CALLS)]
    share(True)
    return ZooLoop(step_without_graph, losses[0], notes=notes)


class _Uncompiled(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    @torch.compiler.disable
    def forward(self, *inputs: Tensor) -> Any:
        return self.layer(*inputs)


def _hide_recurrent_layers(model: nn.Module) -> None:
    """Keep cuDNN's RNNs out of torch.compile's sight. Otherwise it gives up on the whole function that calls one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.RNNBase):
                setattr(parent, name, _Uncompiled(child))


def _skip_layer_drop(model: nn.Module) -> bool:
    """Remove LayerDrop's draws where its rate is 0, in this process. Return whether the model has such a LayerDrop.

    Older releases of transformers compare `torch.rand([])` with the rate even then. That breaks torch.compile's graph
    in every layer, so a user who cared about speed would delete those lines.
    """

    def rand(size: Any, *args: Any, **kwargs: Any) -> Any:
        return 1.0 if size == [] else torch.rand(size, *args, **kwargs)

    torch_without_draws = ModuleType("torch_without_draws")
    vars(torch_without_draws).update(vars(torch), __name__="torch_without_draws", rand=rand)
    owners = [module for module in model.modules() if _layer_drop_rate(module) == 0]
    for owner in owners:
        if type(owner).__module__.startswith("transformers.models."):
            vars(sys.modules[type(owner).__module__])["torch"] = torch_without_draws
    return bool(owners)


def _layer_drop_rate(module: nn.Module) -> float | None:
    return getattr(module, "layerdrop", getattr(getattr(module, "config", None), "layerdrop", None))
