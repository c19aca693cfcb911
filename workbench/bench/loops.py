"""`lanework bench --suite loops`: a user's own loop, plain, under torch.compile in a graph, and under `accelerate`.

Each method of training each network has its own process. All of them go through these phases together:

    side by side   set up and compile
    one at a time  choose algorithms, measure costs, capture
    side by side   check, and train from the same start on real data
    one at a time  time by the host's clock
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from lanework.engine.errors import InputError, UnavailableError
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.spec.settings import Settings

from ..present import terminal
from .baselines import settings_for
from .phases import Phases, max_parallel_jobs, run_in_phases

NETWORKS = ("torchvision:googlenet", "torchvision:resnet50", "hf:bert-base-classifier", "hf:gpt2-small")
PLAIN = "plain loop"
COMPILED = "torch.compile"
RUN = "lanework run"
ACCELERATED = "accelerate"
METHODS = (PLAIN, COMPILED, RUN, ACCELERATED)
STEPS = 300

_LOSS_WINDOW = 25  # Losses are averaged over so many steps, since torch.compile draws different dropout masks.
_TEXT_LEARNING_RATE = 1e-4
_MIB_PER_NETWORK = 35_000  # For all its methods together, as are the cores.
_CORES_PER_NETWORK = 4


@dataclass(frozen=True)
class LoopResult:
    network: str
    method: str
    call_ms: float
    losses: list[float]


def run_loops(networks: Sequence[str], batch: int | None, device: str, data: Sequence[str], out: Path | None) -> int:
    """Run the suite, and return the exit status. `data` holds images=PATH, text=PATH or both."""
    from lanework.engine.device.hardware import choose_device

    data_paths = _parse_data(data)
    if choose_device(device).type != "cuda":
        raise UnavailableError("The loops suite compares fused steps in CUDA graphs, so it needs a GPU.")
    all_settings = [_loop_settings(network, batch, device, data_paths) for network in networks or NETWORKS]
    group_size = len(METHODS) * max_parallel_jobs(device, _MIB_PER_NETWORK, _CORES_PER_NETWORK)
    exit_status = 0
    with TemporaryDirectory() as folder:
        files: list[Path] = []
        jobs = []
        for settings in all_settings:
            for method in METHODS:
                files.append(Path(folder, f"{len(files)}.json"))
                jobs.append((f"{settings.network}, {method}", partial(measure_loop, settings, method, files[-1])))
        for start in range(0, len(jobs), group_size):
            outcome = run_in_phases(jobs[start : start + group_size])
            exit_status = max(exit_status, outcome.exit_status)
            if outcome.abort_message:
                break
        results = [LoopResult(**json.loads(file.read_bytes())) for file in files if file.exists()]
    if out:
        write_atomically(out / "loops.json", json.dumps(list(map(asdict, results))).encode())
    if results:
        print_loops(results)
    if outcome.abort_message:
        terminal.say(outcome.abort_message, style="red", stderr=True)
    return exit_status


def _parse_data(data: Sequence[str]) -> dict[str, str]:
    paths = {}
    for item in data:
        kind, separator, path = item.partition("=")
        if kind not in ("images", "text") or not separator:
            raise InputError(f"Bad data {item!r}: expected images=PATH or text=PATH.")
        paths[kind] = path
    return paths


def _loop_settings(network: str, batch: int | None, device: str, data_paths: Mapping[str, str]) -> Settings:
    make = partial(settings_for, network, batch, device=device, schedules=("branch-parallel",), fuse=True, steps=STEPS)
    if network.startswith("hf:"):
        return make(data=data_paths.get("text"), lr=_TEXT_LEARNING_RATE)
    return make(data=data_paths.get("images"))


def print_loops(results: Sequence[LoopResult]) -> None:
    """Print a table of times and one of losses. A method that failed leaves its cells empty."""
    time_rows = []
    loss_rows = []
    for network in dict.fromkeys(result.network for result in results):
        by_method = {result.method: result for result in results if result.network == network}
        time_rows.append([network, *_time_cells(by_method)])
        loss_rows += [[network, *cells] for cells in _loss_cells(by_method)]
    terminal.say("\nMilliseconds per call, by the host's clock", style="bold")
    terminal.print_table(["network", *METHODS, f"over {RUN}", f"speedup over {COMPILED}"], time_rows)
    terminal.say(f"\nThe mean loss over {_LOSS_WINDOW} steps", style="bold")
    terminal.print_table(["network", "method", "first", "last", f"widest gap to the {PLAIN}"], loss_rows)


def _time_cells(by_method: Mapping[str, LoopResult]) -> list[str]:
    def cell(value: float, format_spec: str, unit: str = "") -> str:
        return "" if math.isnan(value) else f"{value:{format_spec}}{unit}"

    call_ms = {method: by_method[method].call_ms if method in by_method else math.nan for method in METHODS}
    return [
        *(cell(ms, "#.3g") for ms in call_ms.values()),
        cell(call_ms[ACCELERATED] / call_ms[RUN] - 1, "+.1%"),
        cell(call_ms[COMPILED] / call_ms[ACCELERATED], ".2f", "×"),
    ]


def _loss_cells(by_method: Mapping[str, LoopResult]) -> list[list[str]]:
    curves = {method: _window_means(result.losses) for method, result in by_method.items() if result.losses}
    rows = []
    for method, curve in curves.items():
        widest_gap = ""
        if method != PLAIN and PLAIN in curves:
            gaps = [abs(loss - plain_loss) for loss, plain_loss in zip(curve, curves[PLAIN], strict=True)]
            widest_gap = "nan" if any(map(math.isnan, gaps)) else f"{max(gaps):.4f}"
        rows.append([method, f"{curve[0]:.4f}", f"{curve[-1]:.4f}", widest_gap])
    return rows


def _window_means(losses: Sequence[float]) -> list[float]:
    return [fmean(losses[start : start + _LOSS_WINDOW]) for start in range(0, len(losses), _LOSS_WINDOW)]


def measure_loop(settings: Settings, method: str, file: Path, phases: Phases) -> int:
    """Train and time one method in a worker process, write its LoopResult to `file`, and return the exit status."""
    import torch

    from lanework.engine.device.hardware import choose_device
    from lanework.engine.kernels.workarounds import correct_pytorch_bugs
    from lanework.engine.workloads.trainer import Trainer

    from ..jobs.networks import load_workload
    from . import user_loops
    from .user_steps import time_on_host_ms

    label = f"{settings.network}, {method}"
    started = time.perf_counter()
    is_set_up = False

    def share(sharing: bool) -> None:
        nonlocal is_set_up
        if not (sharing or is_set_up):
            is_set_up = True
            terminal.say(f"{label}: set up after {time.perf_counter() - started:.0f} s", stderr=True)
        torch.cuda.empty_cache()  # The other workers need the memory.
        phases.share(sharing)

    start_loop = {
        PLAIN: user_loops.start_plain,
        COMPILED: user_loops.start_compiled,
        RUN: user_loops.start_like_run,
        ACCELERATED: user_loops.start_accelerated,
    }[method]
    device = choose_device(settings.device)
    with correct_pytorch_bugs(device):
        loop = start_loop(Trainer(load_workload(settings), settings, device), settings, share)
        share(False)
        call_ms = time_on_host_ms(loop.next_step, device)
    write_atomically(file, json.dumps(asdict(LoopResult(settings.network, method, call_ms, loop.losses))).encode())
    last_loss = f", and a last loss of {_window_means(loop.losses)[-1]:.4f}" if loop.losses else ""
    terminal.say(f"{label}: {call_ms:.3g} ms per call{last_loss}", stderr=True)
    return 0
