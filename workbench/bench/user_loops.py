"""The training loops that the loops suite compares. A Trainer supplies the model, the loss and the batches.

Each `start_` function has exactly one exclusive phase, from `share(False)` to `share(True)`, so that the workers stay
in step with one another.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lanework.engine import accelerate
from lanework.engine.activity import observing
from lanework.engine.device.streams import capturing, work_stream
from lanework.engine.device.torch_private import note_stepped
from lanework.engine.errors import RunError
from lanework.engine.experiment.baselines import cudnn_flags
from lanework.engine.experiment.comparison import timed_step
from lanework.engine.measure.timing import Work
from lanework.engine.spec.schedules import FUSED, ScheduleSpec
from lanework.engine.spec.settings import DTYPE_NAMES, Settings
from lanework.engine.workloads.trainer import Trainer
from lanework.engine.workloads.turns import MOMENTUM

from .gpu_sharing import EXCLUSIVE_ACTIVITIES, ShareGpu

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
    with _sharing_unless_timing(share):
        loop = _train(trainer, settings, step, optimizer)
    if not step.schedule or (settings.fuse and FUSED not in ScheduleSpec.parse(step.schedule)):
        raise RunError(step.explain())
    return loop


def start_like_run(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Start the step that `lanework run` times. It has no scheduler, and is not trained first."""
    spec = ScheduleSpec.parse(settings.schedules[-1])
    with _sharing_unless_timing(share):
        compiled = trainer.compiler().compile(spec, trainer.compile_options(settings))
    share(True)
    if compiled.fusion_remark:
        raise RunError(compiled.fusion_remark)
    return StartedLoop(timed_step(compiled.program, compiled.start()), losses=[])


def start_compiled(trainer: Trainer, settings: Settings, share: ShareGpu) -> StartedLoop:
    """Train with the forward pass and loss under torch.compile, and the whole step in a CUDA graph.

    The optimizer is fused, and its learning rate is a tensor, so that the graph follows the scheduler.
    """
    device = trainer.device
    options = {} if settings.optimizer == "sgd" else {"capturable": True}
    optimizer = _make_optimizer(trainer, settings, fused=True, **options)
    optimizer.param_groups[0]["lr"] = torch.tensor(settings.learning_rate, device=device)
    step = _make_step(trainer, optimizer, torch.compile(trainer.turns[0].loss, dynamic=False))
    graph = torch.cuda.CUDAGraph()

    def warm_up() -> None:
        torch.cuda.synchronize(device)
        with torch.cuda.stream(work_stream(device)), torch.autograd.set_multithreading_enabled(False):
            for _ in range(2):
                step(*trainer.inputs)
        torch.cuda.synchronize(device)

    def choose_algorithms_and_capture() -> Tensor:
        with torch.cuda.device(device), cudnn_flags(benchmark=True):
            warm_up()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            with capturing(graph, device), torch.autograd.set_multithreading_enabled(False):
                return step(*trainer.inputs)

    def replay(*batch: Tensor) -> Tensor:
        trainer.load(batch)
        graph.replay()
        return static_loss.clone()

    # Each thread remembers the algorithm that it first chose for a convolution, so choosing again needs a new thread.
    with trainer.snapshot(), ThreadPoolExecutor(1) as new_thread:
        warm_up()
        share(False)
        static_loss = new_thread.submit(choose_algorithms_and_capture).result()
        share(True)
    for state in optimizer.state.values():  # Undo the warm-up. Zeroed state acts as no state.
        for tensor in state.values():
            tensor.zero_()
    note_stepped(optimizer)
    return _train(trainer, settings, replay, optimizer)


def _sharing_unless_timing(share: ShareGpu) -> AbstractContextManager[None]:
    return observing(lambda activity, _: share(activity not in EXCLUSIVE_ACTIVITIES))


def _make_optimizer(trainer: Trainer, settings: Settings, **options: Any) -> Optimizer:
    """Return an optimizer with PyTorch's defaults, as most users make it, but for `options`."""
    parameters = trainer.parameters.values()
    if settings.optimizer == "sgd":
        return SGD(parameters, lr=settings.learning_rate, momentum=MOMENTUM, **options)
    return AdamW(parameters, lr=settings.learning_rate, **options)


def _make_step(trainer: Trainer, optimizer: Optimizer, compute_loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    device_type = trainer.device.type
    is_mixed = trainer.precision != "fp32"
    dtype = getattr(torch, DTYPE_NAMES[trainer.precision]) if is_mixed else None

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device_type, dtype, enabled=is_mixed):
            loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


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
