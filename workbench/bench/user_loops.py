"""One network trained in each of the loops suite's ways. A Trainer lends its model, loss and batches.

Each way gives a call to time, which takes a new batch and steps a scheduler, and the losses of its first steps.
It calls `share(False)` before what needs the GPU to itself, and `share(True)` after that.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lanework.engine import accelerate
from lanework.engine.compiler.compiler import Compiler, Untimed
from lanework.engine.device.hardware import choose_device
from lanework.engine.device.torch_private import note_stepped
from lanework.engine.errors import RunError
from lanework.engine.experiment.alone import steady_work
from lanework.engine.measure.timing import Work
from lanework.engine.schedules.recipe import Options
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.spec.settings import DTYPE_NAMES, Settings
from lanework.engine.workloads.trainer import Trainer
from lanework.engine.workloads.turns import MOMENTUM

from ..jobs.networks import load_workload

Share = Callable[[bool], None]
Outcome = tuple[Work, list[float]]
_WARM_UP_STEPS, _HALF_PERIOD = 30, 1000
_BATCHES_TIMED = 8


def trainer_for(settings: Settings) -> Trainer:
    return Trainer(load_workload(settings), settings, choose_device(settings.device))


def plain(trainer: Trainer, settings: Settings, share: Share) -> Outcome:
    optimizer = _optimizer(trainer, settings)
    outcome = _train(trainer, settings, _step(trainer, optimizer), optimizer)
    share(False)
    share(True)
    return outcome


def accelerated(trainer: Trainer, settings: Settings, share: Share) -> Outcome:
    optimizer = _optimizer(trainer, settings)
    step = accelerate(_step(trainer, optimizer), optimizer=optimizer, schedule=settings.schedules[-1], fuse=True)
    step._on_activity = lambda doing: share(isinstance(doing, Untimed))
    outcome = _train(trainer, settings, step, optimizer)
    if not step.schedule or any(replay.remarks() for replay in step._ready):
        raise RunError(step.explain())
    return outcome


def as_run(trainer: Trainer, settings: Settings, share: Share) -> Outcome:
    """The step that `lanework run --fuse` times. It has no scheduler."""
    spec, options = ScheduleSpec.parse(settings.schedules[-1]), Options.of(settings, trainer.device)
    step = Compiler(trainer).compile(spec, options, lambda doing: share(isinstance(doing, Untimed)))
    share(True)
    if step.fusion_note:
        raise RunError(f"It is not fused: {step.fusion_note}.")
    return steady_work(step.step, step.start()), []


def compiled(trainer: Trainer, settings: Settings, share: Share) -> Outcome:
    """Forward and loss compiled, and the whole step in a graph, with a fused optimizer whose rate is a tensor."""
    more = {} if settings.optimizer == "sgd" else {"capturable": True}
    optimizer = _optimizer(trainer, settings, fused=True, **more)
    optimizer.param_groups[0]["lr"] = torch.tensor(settings.learning_rate, device=trainer.device)
    step = _step(trainer, optimizer, lambda loss: torch.compile(loss, dynamic=False))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def warm_up() -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            for _ in range(2):
                step(*trainer.inputs)
        torch.cuda.synchronize()

    def capture() -> Tensor:
        """On a new thread, since each remembers the algorithm that it first chose for a convolution."""
        torch.backends.cudnn.benchmark = True
        warm_up()
        optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=stream), torch.autograd.set_multithreading_enabled(False):
            return step(*trainer.inputs)

    def replay(*batch: Tensor) -> Tensor:
        trainer.load(batch)
        graph.replay()
        return loss.clone()

    with trainer.preserved(), ThreadPoolExecutor(1) as thread:
        warm_up()
        share(False)
        loss = thread.submit(capture).result()
        share(True)
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    note_stepped(optimizer)
    return _train(trainer, settings, replay, optimizer)


def _optimizer(trainer: Trainer, settings: Settings, **options: Any) -> Optimizer:
    """Without options, as most users make it."""
    parameters = trainer.parameters.values()
    if settings.optimizer == "sgd":
        return SGD(parameters, settings.learning_rate, MOMENTUM, **options)
    return AdamW(parameters, settings.learning_rate, **options)


def _step(
    trainer: Trainer, optimizer: Optimizer, change: Callable[[Any], Any] = lambda loss: loss
) -> Callable[..., Tensor]:
    loss_of, mixed = change(trainer.turns[0].loss), trainer.precision != "fp32"
    kind, dtype = trainer.device.type, getattr(torch, DTYPE_NAMES[trainer.precision]) if mixed else None

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(kind, dtype, mixed):
            loss: Tensor = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _train(trainer: Trainer, settings: Settings, step: Callable[..., Tensor], optimizer: Optimizer) -> Outcome:
    def share_of_rate(number: int) -> float:
        return min((number + 1) / _WARM_UP_STEPS, 1) * (1 + math.cos(math.pi * number / _HALF_PERIOD)) / 2

    def call(batch: Any) -> Tensor:
        loss = step(*batch)
        scheduler.step()
        return loss

    scheduler, timed = LambdaLR(optimizer, share_of_rate), cycle(list(islice(trainer.batches(), _BATCHES_TIMED)))
    torch.manual_seed(settings.seed)
    losses = torch.stack([call(batch) for batch in islice(trainer.batches(), settings.steps)])
    return lambda: call(next(timed)), losses.tolist()
