"""Times the guards that `accelerate` checks before each replay. It is part of `lanework bench --suite trust`."""

import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from lanework.engine.capture.arguments import Arguments
from lanework.engine.capture.step_function import StepFunction
from lanework.engine.compiler.cache import ReplayCache
from lanework.engine.compiler.cache_entry import CacheEntry
from lanework.engine.device.hardware import describe_device, synchronize
from lanework.engine.errors import RunError
from lanework.engine.schedules.recipe import Options
from lanework.engine.spec.schedules import BASELINE, ScheduleSpec
from lanework.engine.spec.settings import Settings

from ..present import terminal

_GPU_CALLS = 50
_CPU_CALLS = 4  # Enough to capture the step.
_TIGHT_LOOP_CALLS = 50


class _TimedCache(ReplayCache):
    """The cache that `accelerate` uses, without audits. It notes how long each lookup takes."""

    def __init__(self, step: StepFunction) -> None:
        options_for = partial(Options.of, Settings(network="guards"))
        super().__init__(step, ScheduleSpec.parse(BASELINE), options_for, audit=False)
        self.lookups_ms: list[float] = []

    def find_entry(self, arguments: Arguments) -> CacheEntry | None:
        started = time.perf_counter()
        entry = super().find_entry(arguments)
        self.lookups_ms.append((time.perf_counter() - started) * 1e3)
        return entry


class _UnguardedEntry(CacheEntry):
    def guards_hold(self) -> bool:
        return True


def print_bert_guard_cost(device: torch.device) -> None:
    """Print what the guards cost on BERT-base with AdamW."""
    from transformers import BertConfig, BertForSequenceClassification

    on_gpu = device.type == "cuda"
    model: torch.nn.Module = BertForSequenceClassification(BertConfig())
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-5)
    tokens = torch.randint(1000, (16, 128) if on_gpu else (1, 8), device=device)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss: Tensor = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    terminal.say(f"\nGuards on BERT-base, in ms per call, beside {describe_device(device).name}", style="bold")
    print_guard_cost(StepFunction(step, [optimizer]), (tokens, tokens[:, 0] % 2))


def print_guard_cost(step: StepFunction, batch: Sequence[Tensor]) -> None:
    """Print the time of a replayed step with and without its guards, by the host's clock."""
    guarded = _TimedCache(step)
    unguarded = _TimedCache(step)
    with guarded, unguarded:
        _time_calls_ms(guarded, batch, reads_loss=False)
        if not guarded.entries:
            raise RunError(f"The step was not replayed, because {' and '.join(guarded.miss_reasons)}.")
        entry = guarded.entries[-1]
        unguarded.borrow(_UnguardedEntry(entry.captured, entry.compiled, entry.executor, keep_gradients=True))
        rows = []
        for loop, reads_loss in (("runs ahead", False), ("reads each loss", True)):
            guarded.lookups_ms.clear()
            guarded_ms = _time_calls_ms(guarded, batch, reads_loss=reads_loss)
            unguarded_ms = _time_calls_ms(unguarded, batch, reads_loss=reads_loss)
            times_ms = (median(guarded.lookups_ms), guarded_ms, unguarded_ms, guarded_ms - unguarded_ms)
            rows.append([loop, *(f"{ms:.3f}" for ms in times_ms)])
        if unguarded.miss_reasons:
            raise RunError(f"Some timed calls ran eagerly, because {' and '.join(unguarded.miss_reasons)}.")
        terminal.print_table(["a loop that", "choosing a replay", "step", "without guards", "difference"], rows)
        terminal.say(
            f"In a tight loop they take {_tight_loop_ms(entry.specialization.guards.hold):.3f}, "
            f"or {_tight_loop_ms(entry.guards_hold):.3f} with the check of the optimizer's state."
        )


def _time_calls_ms(cache: ReplayCache, batch: Sequence[Tensor], *, reads_loss: bool) -> float:
    """Return the mean time of a call. Unless the loop reads each loss, the host runs ahead of the GPU."""
    device = batch[0].device
    calls = _GPU_CALLS if device.type == "cuda" else _CPU_CALLS
    synchronize(device)
    started = time.perf_counter()
    for _ in range(calls):
        loss = cache(*batch)
        if reads_loss:
            loss.item()
    synchronize(device)
    return (time.perf_counter() - started) * 1e3 / calls


def _tight_loop_ms(check: Callable[[], object]) -> float:
    return median(timeit.repeat(check, number=1, repeat=_TIGHT_LOOP_CALLS)) * 1e3
