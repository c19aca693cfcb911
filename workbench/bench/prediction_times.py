"""`lanework bench --suite predict-speed`: how long the server's warm worker takes to predict, and its memory."""

import time
from statistics import median
from typing import Any

import psutil

from lanework.engine.errors import RunError
from lanework.engine.spec.predictable import PREDICTED_SCHEDULES
from lanework.engine.spec.settings import Settings
from lanework.sample_nets import EXAMPLE_PROTOTXT, SAMPLES

from ..present import terminal
from ..server.predictions import PredictionJob, predictor

REPEATS = 3
_IDLE_CPU_PERCENT = 5
_IDLE_S = 3.0  # Longer than the worker's pause between its imports.
_LARGE: dict[str, dict[str, Any]] = {
    "mini-inception, 8 micro-batches": {"network": "mini-inception", "accumulate": 8},
    "branchy, 16 deep and 16 wide": {"network": "branchy:depth=16,branches=16"},
    "ResNet-50, batch 256": {"network": "torchvision:resnet50", "batch": 256},
    "ResNet-50, batch 256, bf16": {"network": "torchvision:resnet50", "batch": 256, "precision": "bf16"},
    "GPT-2 small, 8×1,024, bf16": {
        "network": "hf:gpt2-small",
        "batch": 8,
        "input_shape": (1024,),
        "precision": "bf16",
        "optimizer": "adamw",
    },
}


def print_prediction_times() -> None:
    """Time each sample network, the example Caffe file and some large steps, under the default schedules."""
    cases: dict[str, dict[str, Any]] = {name: {"network": name} for name in SAMPLES}
    cases[EXAMPLE_PROTOTXT.name] = {"network": str(EXAMPLE_PROTOTXT)}
    cold_s, _ = _predict(Settings.parse(network=next(iter(SAMPLES)), schedules=PREDICTED_SCHEDULES))
    (worker,) = psutil.Process().children()
    while worker.cpu_percent(interval=_IDLE_S) > _IDLE_CPU_PERCENT:
        pass
    rows = []
    for title, values in (cases | _LARGE).items():
        settings = Settings.parse(schedules=PREDICTED_SCHEDULES, **values)
        seconds, jobs = zip(*(_predict(settings) for _ in range(REPEATS)), strict=True)
        memory_mib = max(job.peak_memory_mib for job in jobs)
        rows.append([title, f"{median(seconds):.2f}", f"{max(seconds):.2f}", f"{memory_mib:,.0f}"])
    predictor().close()
    terminal.say(f"Measured on {psutil.cpu_count()} cores, for {', '.join(PREDICTED_SCHEDULES)}", style="bold")
    terminal.print_table(["Network", "Median (s)", "Slowest (s)", "Memory (MiB)"], rows)
    terminal.say(f"The first prediction, which starts the worker, took {cold_s:.1f} s.")


def _predict(settings: Settings) -> tuple[float, PredictionJob]:
    started = time.perf_counter()
    job = predictor().submit(settings, limited=True)
    if job.wait().state != "complete":
        raise RunError(f"{settings.network}: {job.status.message}")
    return time.perf_counter() - started, job
