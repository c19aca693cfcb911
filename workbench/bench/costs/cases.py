"""The cases of `lanework bench --suite costs`: which network is measured in which way, and with which settings."""

import random
from collections.abc import Iterator
from typing import Literal

from lanework.engine.runs.folders import slug
from lanework.engine.runs.run import Record
from lanework.engine.spec.settings import Precision, Settings

from .networks import FITTED, HELD_OUT, BenchmarkNetwork
from .random_layers import LAYER_KINDS, RANDOM_LAYERS_PREFIX, UNALIGNED_CONVOLUTIONS

# kernels: each operation's kernels, from the profiler. steps: each schedule's step time and peak memory.
# run: like steps, but captured exactly as `run` does, which takes several times as long.
Purpose = Literal["kernels", "steps", "run"]

_TWO_SCHEDULES = ("serial", "branch-parallel")
_THREE_SCHEDULES = (*_TWO_SCHEDULES, "pipelined")
_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp32", "bf16", "fp32", "fp16")
_CASES_PER_SMALL_NETWORK = 2
# The kinds of random layer that get more than one case in a round, as their libraries choose among many kernels.
_CASES_PER_LAYER_KIND = {
    "convolution": 4,
    UNALIGNED_CONVOLUTIONS: 8,
    "linear": 5,
    "stem": 2,
    "depthwise": 2,
    "attention": 2,
    "recurrent": 2,
    "image-normalization": 2,
    "token-normalization": 2,
}


class CostCase(Record):
    purpose: Purpose
    settings: Settings

    @property
    def name(self) -> str:
        settings = self.settings
        return f"{self.purpose}-{slug(settings.network)}-{settings.precision}-b{settings.batch}-{settings.seed}"


def held_out_cases() -> list[CostCase]:
    """Return two cases for each held-out network. Between them they vary every setting that a prediction takes."""
    usual, varied = [], []
    for index, network in enumerate(HELD_OUT):
        settings = Settings(network=network.name, batch=network.batch, schedules=_TWO_SCHEDULES)
        first, second = ("fp32", "bf16") if network.is_small else ("bf16", "fp32")
        usual.append(settings.model_copy(update={"precision": first}))
        changes = {
            "precision": "fp16" if index % 5 == 4 else second,
            "batch": network.batch * 4 if network.is_small else network.batch // 2,
            "optimizer": "adamw",
            "schedules": _THREE_SCHEDULES if index % 2 else _TWO_SCHEDULES,
            "accumulate": 2 if index % 4 == 3 else 1,
        }
        varied.append(settings.model_copy(update=changes))
    return [CostCase(purpose="run", settings=settings) for settings in (*usual, *varied)]


def fitted_cases(round_number: int) -> list[CostCase]:
    """Return one round of cases, in random order. Each round has other precisions, batch sizes and random layers."""
    cases = list(_random_layer_cases(round_number))
    for index, network in enumerate(FITTED):
        repeats = _CASES_PER_SMALL_NETWORK if network.is_small else 1
        for seed in range(round_number * repeats, (round_number + 1) * repeats):
            cases.append(_kernels_case(network, _PRECISIONS[(index + seed) % len(_PRECISIONS)], seed))
            cases.append(_steps_case(network, _PRECISIONS[(index + seed + 1) % len(_PRECISIONS)], seed))
    random.Random(round_number).shuffle(cases)
    return cases


def _random_layer_cases(round_number: int) -> Iterator[CostCase]:
    for kind in LAYER_KINDS:
        repeats = _CASES_PER_LAYER_KIND.get(kind, 1)
        for seed in range(2 * round_number * repeats, 2 * (round_number + 1) * repeats):
            precision: Precision = "fp32" if seed % 2 else "fp16" if seed % 6 == 4 else "bf16"
            settings = Settings(network=RANDOM_LAYERS_PREFIX + kind, batch=2, precision=precision, seed=seed)
            yield CostCase(purpose="kernels", settings=settings)


def _kernels_case(network: BenchmarkNetwork, precision: Precision, seed: int) -> CostCase:
    draw = random.Random(f"kernels {network.name} {seed}")
    factor = draw.choice([4, 8, 16] if network.is_small else [1, 2] if precision == "fp32" else [2, 4])
    settings = _random_settings(network, draw, precision=precision, batch=network.batch * factor, seed=seed)
    return CostCase(purpose="kernels", settings=settings)


def _steps_case(network: BenchmarkNetwork, precision: Precision, seed: int) -> CostCase:
    draw = random.Random(f"steps {network.name} {seed}")
    factor = draw.choice([0.25, 1, 1, 2, 8] if network.is_small else [0.25, 0.5, 1, 1])
    batch = max(int(network.batch * factor), 4)
    changes: dict[str, object] = {"schedules": _TWO_SCHEDULES, "lanes": draw.choice([None, None, None, None, 2, 4])}
    if draw.random() < (0.7 if network.is_small else 0.3):
        pieces = min(draw.choice([2, 2, 4]) if network.is_small else 2, batch // 2)
        changes |= {"schedules": _THREE_SCHEDULES, draw.choice(["fragments", "fragments", "accumulate"]): pieces}
    settings = _random_settings(network, draw, precision=precision, batch=batch, seed=seed, **changes)
    is_like_run = network.is_small and (network.name.startswith("hf:") or seed % 2 == 0)
    return CostCase(purpose="run" if is_like_run else "steps", settings=settings)


def _random_settings(network: BenchmarkNetwork, draw: random.Random, **fixed: object) -> Settings:
    values = {"network": network.name, "optimizer": draw.choice(["sgd", "adamw"]), **fixed}
    if network.name.startswith("hf:") and "vit" not in network.name:
        # Synthetic text has no padding, and so attention needs no mask.
        values |= {"data": draw.choice([None, "synthetic"]), "input_shape": (draw.choice([64, 128, 128, 256]),)}
    return Settings.model_validate(values)
