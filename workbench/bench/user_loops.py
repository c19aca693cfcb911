"""The training loops that the loops suite compares. A Trainer supplies the model, the loss and the batches.

Each `start_` function has exactly one exclusive phase, from `share(False)` to `share(True)`, so that the workers stay
in step with one another.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lanework.engine import accelerate
from lanework.engine.device.torch_private import note_stepped
from lanework.engine.errors import RunError
from lanework.engine.experiment.comparison import timed_step
from lanework.engine.measure.timing import Work
from lanework.engine.spec.schedules import FUSED, ScheduleSpec
from lanework.engine.spec.settings import Settings
from lanework.engine.workloads.trainer import Trainer

from .gpu_sharing import ShareGpu, sharing_unless_timing
from .user_steps import capture_whole_step, make_optimizer, make_step

_LR_WARM_UP_STEPS = 30
_LR_DECAY_STEPS = 1000
_BATCHES_TIMED = 8


@dataclass(frozen=True)
class StartedLoop:
    next_step: Work  # What is timed: it takes a new batch, trains on it and steps the scheduler.
    losses: list[float]  # Those of the steps that it has taken so far.


def start_plain(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Train with eager PyTorch."""
    optimizer = _make_optimizer(trainer, settings)
    loop = _train(trainer, settings, _make_step(trainer, optimizer, trainer.turns[0].loss), optimizer)
    share(False)
    share(True)
    return loop


def start_accelerated(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Train with the plain loop's step under `accelerate`."""
    optimizer = _make_optimizer(trainer, settings)
    plain_step = _make_step(trainer, optimizer, trainer.turns[0].loss)
    step = accelerate(plain_step, optimizer=optimizer, schedule=settings.schedules[-1], fuse=settings.fuse)
    with sharing_unless_timing(share):
        loop = _train(trainer, settings, step, optimizer)
    if not step.schedule or (settings.fuse and FUSED not in ScheduleSpec.parse(step.schedule)):
        raise RunError(step.explain())
    return loop


def start_like_run(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Start the step that `lanework run` times. It has no scheduler, and is not trained first."""
    spec = ScheduleSpec.parse(settings.schedules[-1])
    with sharing_unless_timing(share):
        compiled = trainer.compiler().compile(spec, trainer.compile_options(settings))
    share(True)
    if compiled.fallback_remark:
        raise RunError(compiled.fallback_remark)
    return StartedLoop(timed_step(compiled.program, compiled.start()), losses=[])


def start_compiled(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Train with the forward pass and loss under torch.compile, and the whole step in a CUDA graph.

    The optimizer is fused, and its learning rate is a tensor, so that the graph follows the scheduler.
    """
    optimizer = _make_optimizer(trainer, settings, fused=True)
    optimizer.param_groups[0]["lr"] = torch.tensor(settings.learning_rate, device=trainer.device)
    step = _make_step(trainer, optimizer, torch.compile(trainer.turns[0].loss, dynamic=False))
    with trainer.snapshot():
        graph, static_loss = capture_whole_step(partial(step, *trainer.inputs), optimizer, trainer.device, share)

    def replay(*batch: Tensor) -> Tensor:
        trainer.load(batch)
        graph.replay()
        return static_loss.clone()

    for state in optimizer.state.values():  # Undo the warm-up. Zeroed state acts as no state.
        for tensor in state.values():
            tensor.zero_()
    note_stepped(optimizer)
    return _train(trainer, settings, replay, optimizer)


def _make_optimizer(trainer: Trainer, settings: Settings, *, fused: bool = False) -> Optimizer:
    return make_optimizer(settings.optimizer, trainer.parameters.values(), settings.learning_rate, fused=fused)


def _make_step(trainer: Trainer, optimizer: Optimizer, compute_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return make_step(compute_loss, optimizer, trainer.device, trainer.precision)


def _train(trainer: Trainer, settings: Settings, step: Callable[..., Tensor], optimizer: Optimizer) -> StartedLoop:
    """Take `settings.steps` steps with a learning-rate scheduler."""
    scheduler = LambdaLR(optimizer, _warm_up_and_cosine_decay)

    def train_on(batch: Sequence[Tensor]) -> Tensor:
        loss = step(*batch)
        scheduler.step()
        return loss

    timed_batches = cycle(list(islice(trainer.batches(), _BATCHES_TIMED)))
    torch.manual_seed(settings.seed)
    losses = torch.stack([train_on(batch) for batch in islice(trainer.batches(), settings.steps)])
    return StartedLoop(lambda: train_on(next(timed_batches)), losses.tolist())


def _warm_up_and_cosine_decay(step: int) -> float:
    return min((step + 1) / _LR_WARM_UP_STEPS, 1) * (1 + math.cos(math.pi * step / _LR_DECAY_STEPS)) / 2
