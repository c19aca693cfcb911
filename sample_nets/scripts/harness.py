"""What the scripts share: their flags, the count of their steps, and the clock that the benchmark reads.

With `--paced`, a script stops at the end of each stage until it gets a line on standard input:

    build ─▶ stop ─▶ warm-up steps ─▶ stop ─▶ timed blocks of steps ─▶ report

A paced script takes at least `--steps` steps.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_STAGE_MARK = "@stage"
_MAX_PACED_STEPS = 100_000
_MIN_BLOCKS = 3
_MIN_TIMED_S = 0.6


class Harness:
    def __init__(self, *, warm_up_steps: int = 100, block_steps: int = 10) -> None:
        """Read the flags and seed the generators. `block_steps` must be a multiple of any cycle in the script."""
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps", type=int, default=40)
        parser.add_argument("--big", action="store_true", help="use a size that suits a GPU")
        parser.add_argument("--compile", choices=["default", "reduce-overhead"], help="use torch.compile in this mode")
        parser.add_argument("--paced", action="store_true", help="time the steps for the benchmark")
        flags = parser.parse_args()
        self.big: bool = flags.big
        self.compile_mode: str | None = flags.compile
        self.max_steps: int = _MAX_PACED_STEPS if flags.paced else flags.steps
        self.on_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.on_gpu else "cpu"
        self._is_paced: bool = flags.paced
        self._min_paced_steps: int = flags.steps
        self._warm_up_steps = warm_up_steps
        self._block_steps = block_steps
        self._steps_begun = 0
        self._started_s = 0.0
        self._blocks_s: list[float] = []
        torch.manual_seed(0)
        np.random.seed(0)

    def compiled(self, module: M) -> M:
        """Return the module, under torch.compile if `--compile` asks for that."""
        return cast(M, torch.compile(module, mode=self.compile_mode)) if self.compile_mode else module

    def autocast(self, dtype: torch.dtype = torch.bfloat16) -> torch.autocast:
        return torch.autocast(self.device, dtype, enabled=self.on_gpu)

    def steps(self) -> Iterator[int]:
        """Yield the number of each step to take."""
        for step in count():
            if not self.begin_step():
                return
            yield step

    def begin_step(self) -> bool:
        """Return whether to take another step. A trainer calls this in place of `steps`."""
        taken = self._steps_begun
        self._steps_begun += 1
        if self.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        if not self._is_paced:
            return taken < self.max_steps
        if taken == 0:
            self._end_stage()
        elif taken == self._warm_up_steps:
            self._end_stage(steps=taken, total_s=self._lap_s())
        elif taken > self._warm_up_steps and (taken - self._warm_up_steps) % self._block_steps == 0:
            self._blocks_s.append(self._lap_s())
            is_long_enough = taken >= self._min_paced_steps
            if len(self._blocks_s) >= _MIN_BLOCKS and sum(self._blocks_s) >= _MIN_TIMED_S and is_long_enough:
                self._end_stage(
                    step_ms=1e3 * float(np.median(self._blocks_s)) / self._block_steps,
                    allocated_bytes=torch.cuda.max_memory_allocated(),
                    reserved_bytes=torch.cuda.max_memory_reserved(),
                )
                return False
        return True

    def _lap_s(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        previous_s, self._started_s = self._started_s, time.perf_counter()
        return self._started_s - previous_s

    def _end_stage(self, **figures: float) -> None:
        print(f"\n{_STAGE_MARK}", json.dumps(figures), flush=True)
        sys.stdin.readline()
        self._lap_s()


def print_digest(weights: Iterable[Tensor]) -> None:
    """Print a number that differs between two runs unless they end with the same weights."""
    print("digest", repr(sum(weight.detach().double().square().sum().item() for weight in weights)))
