"""`lanework bench --suite shapes`: BERT-base on batches of varying length, plain and under `accelerate`.

Each loop runs in a new process with empty caches, and its total time includes all of Lanework's set-up.
"""

import multiprocessing
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from lanework.engine.errors import unknown_name

from ..present import terminal

PADDED = "padded"  # To the batch's longest row, rounded up to a multiple of 8.
UNROUNDED = "unrounded"  # To the batch's longest row.
BUCKETS = "buckets"  # Batches of one length come together, and that length never returns.
PATTERNS = (PADDED, UNROUNDED, BUCKETS)
CALLS = 2000

_BATCH = 8
_MEDIAN_LENGTH = 48
_LENGTH_SIGMA = 0.5
_MAX_LENGTH = 256
_CALLS_PER_BUCKET = 4


@dataclass(frozen=True)
class ShapeLoopResult:
    total_s: float
    shapes: int
    replayed: int
    last_loss: float


def run_shapes(patterns: Sequence[str], batch: int | None, device: str) -> None:
    from lanework.engine.device.hardware import choose_device, describe_device

    if unknown := [pattern for pattern in patterns if pattern not in PATTERNS]:
        raise unknown_name("pattern", unknown[0], PATTERNS)
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for pattern in patterns or PATTERNS:
            plain, fast = (
                processes.submit(time_loop, pattern, batch or _BATCH, device, accelerated=accelerated).result()
                for accelerated in (False, True)
            )
            times = f"{plain.total_s:.1f}", f"{fast.total_s:.1f}", f"{fast.total_s / plain.total_s:.2f}"
            losses = f"{plain.last_loss:.4f}, {fast.last_loss:.4f}"
            rows.append([pattern, str(fast.shapes), f"{fast.replayed / CALLS:.1%}", *times, losses])
    terminal.say(f"Measured on {describe_device(choose_device(device)).name}, {CALLS:,} calls", style="bold")
    terminal.print_table(["lengths", "shapes", "replayed", "plain s", "accelerate s", "ratio", "last losses"], rows)


def row_lengths(pattern: str, batch: int, calls: int) -> list[tuple[int, list[int]]]:
    """Return, for each call, the padded length and the length of each row."""
    generator = random.Random(0)
    batches = []
    for call in range(calls):
        lengths = [round(_MEDIAN_LENGTH * generator.lognormvariate(0, _LENGTH_SIGMA)) for _ in range(batch)]
        lengths = [min(max(length, 4), _MAX_LENGTH) for length in lengths]
        width = max(lengths)
        if pattern == PADDED:
            width += -width % 8
        elif pattern == BUCKETS:
            width = 8 + call // _CALLS_PER_BUCKET
        batches.append((width, [min(length, width - 1) for length in lengths] if pattern == BUCKETS else lengths))
    return batches


def time_loop(pattern: str, batch: int, device_name: str, *, accelerated: bool, calls: int = CALLS) -> ShapeLoopResult:
    """Train with AdamW, under bf16 autocast on a GPU, and return the time of the whole loop."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    from lanework.engine import accelerate
    from lanework.engine.device.hardware import choose_device

    device = choose_device(device_name)
    torch.manual_seed(0)
    model: torch.nn.Module = BertForSequenceClassification(BertConfig())
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=2e-5)

    def step(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss: torch.Tensor = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    batches = []
    for width, lengths in row_lengths(pattern, batch, calls):
        mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
        tokens = torch.randint(1000, 1100, mask.shape) * mask
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2})
    fast = accelerate(step, optimizer=optimizer)
    with TemporaryDirectory() as home:
        os.environ["LANEWORK_HOME"] = home  # So that auto's search is not remembered.
        started = time.perf_counter()
        for inputs in batches:
            loss = (fast if accelerated else step)({name: tensor.to(device) for name, tensor in inputs.items()})
        last_loss = loss.item()
        total_s = time.perf_counter() - started
    return ShapeLoopResult(total_s, len({inputs["input_ids"].shape for inputs in batches}), fast.replays, last_loss)
