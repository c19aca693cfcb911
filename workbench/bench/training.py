"""The suites that are fixed sets of ordinary training runs, and their tables, which the docs quote."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanework.engine.analysis.speedup import factors, matched_share, traced_over_untraced
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..jobs.foreground import run_with_progress
from ..jobs.messages import RunRequest
from ..present import terminal, wording

# Networks with their batch sizes.
BRANCH_NETWORKS = {
    "torchvision:googlenet": 32,
    "torchvision:squeezenet1_1": 32,
    "torchvision:inception_v3": 32,
    "torchvision:resnet50": 32,
    "timm:hrnet_w18": 16,
}
FRAGMENT_COUNTS = (1, 2, 4, 8)
_ACCUMULATION_NETWORKS = {"torchvision:resnet50": 32, "torchvision:googlenet": 64, "hf:bert-base-classifier": 32}
ADAMW: dict[str, Any] = {"optimizer": "adamw"}
TEXT = ADAMW | {"precision": "bf16", "trimmed": True, "data": "synthetic"}
LANGUAGE_MODEL = TEXT | {"input_shape": (512,)}
_IN_FLIGHT_COUNTS = (1, 2, 4)
_FRAGMENT_BATCHES = {"cifar-quick": (64, 256, 1024), "torchvision:squeezenet1_1": (32, 64, 256)}


def bench_settings(network: str, batch: int, **changes: Any) -> Settings:
    """Return a benchmark's settings. By default, torchvision's and timm's networks are trimmed and train in bf16."""
    is_stock = network.startswith(("torchvision:", "timm:"))
    values = {"precision": "bf16" if is_stock else "fp32", "trimmed": is_stock, "steps": 20, "batch": batch}
    return Settings.parse(network=network, **values | changes)


def _branch_settings(network: str, batch: int, **changes: Any) -> Settings:
    values = {"schedules": ("eager", "serial", "branch-parallel"), "plain_graph": True}
    return bench_settings(network, batch, **values | changes)


def _branch_suite(networks: dict[str, int]) -> list[Settings]:
    return [_branch_settings(network, batch) for network, batch in networks.items()]


def _stock_suite(networks: dict[str, int]) -> list[Settings]:
    """Return the branch suite with untrimmed networks, and without eager or timelines."""
    changes = {"schedules": ("branch-parallel",), "trimmed": False, "profile": False, "steps": 3}
    return [_branch_settings(network, batch, **changes) for network, batch in networks.items()]


def _fragment_suite(networks: dict[str, int]) -> list[Settings]:
    grid = _FRAGMENT_BATCHES if networks == BRANCH_NETWORKS else {name: (batch,) for name, batch in networks.items()}
    return [
        bench_settings(network, batch, schedules=("pipelined",), fragments=fragments, profile=False, steps=3)
        for network, batches in grid.items()
        for batch in batches
        for fragments in FRAGMENT_COUNTS
    ]


def _accumulation_settings(network: str, batch: int, **changes: Any) -> Settings:
    text = {"precision": "bf16", "optimizer": "adamw", "lr": 1e-4} if network.startswith("hf:") else {}
    return bench_settings(network, batch, schedules=("pipelined",), accumulate=4, **text | changes)


def _accumulation_suite(networks: dict[str, int]) -> list[Settings]:
    if networks == BRANCH_NETWORKS:
        networks = _ACCUMULATION_NETWORKS
    return [
        _accumulation_settings(network, batch, in_flight=count, profile=False, steps=3)
        for network, batch in networks.items()
        for count in _IN_FLIGHT_COUNTS
    ]


def _recorded_suite(networks: dict[str, int]) -> list[Settings]:
    """Return the settings of the Runs that ship with Lanework."""
    basic_schedules = ("eager", "serial", "branch-parallel", "pipelined")
    return [
        *_branch_suite(networks),
        _branch_settings("torchvision:vgg16", 32),
        *(_branch_settings("torchvision:googlenet", batch) for batch in (8, 128)),
        *(
            bench_settings("torchvision:squeezenet1_1", 64, schedules=("pipelined",), fragments=count)
            for count in FRAGMENT_COUNTS
        ),
        _accumulation_settings("torchvision:resnet50", 32),
        bench_settings("torchvision:resnet18", 32, schedules=("branch-parallel", "branch-parallel+own-kernels")),
        bench_settings("hf:gpt2-small", 4, schedules=("branch-parallel", "branch-parallel+fused"), **LANGUAGE_MODEL),
        bench_settings("unet", 32, schedules=("eager", "branch-parallel"), steps=100),
        bench_settings("cifar-quick", 256, schedules=basic_schedules, steps=200),
        bench_settings("mini-inception", 32, schedules=basic_schedules, steps=400),
        _branch_settings("branchy:depth=1,branches=3", 512, steps=100),
    ]


def memory_ratio(result: ScheduleResult, serial: ScheduleResult | None) -> float | None:
    """Return a schedule's peak memory divided by serial's, or None if either is unknown."""
    if result.peak_memory_mib and serial and serial.peak_memory_mib:
        return result.peak_memory_mib / serial.peak_memory_mib
    return None


def print_hardware(run: Run) -> None:
    terminal.say(f"Measured on {wording.hardware(run)}, torch {run.versions['torch']}", style="bold")


def _print_branch_table(runs: Sequence[Run]) -> None:
    rows = []
    for run in runs:
        serial = run.baseline
        parallel = run.result("branch-parallel")
        if serial is None or parallel is None:
            continue
        plain_graph = run.peers[0] if run.peers else None
        timings = (run.result("eager"), plain_graph, serial, parallel)
        rows.append(
            [
                run.network.removeprefix("torchvision:"),
                str(run.settings.batch),
                *(wording.number(timing.step_ms if timing else None) for timing in timings),
                wording.times(parallel.speedup),
                wording.interval(parallel),
                wording.times(factors(run, parallel).overlap),
                wording.times(memory_ratio(parallel, serial)),
                wording.percent(matched_share(parallel), 1),
                wording.percent(traced_over_untraced(parallel)),
                wording.number(parallel.setup_s),
                wording.check_word(parallel.check),
            ]
        )
    headers = ["network", "batch", "eager ms", "plain graph ms", "serial ms", "branch-parallel ms", "speedup"]
    headers += ["95% interval", "from overlap", "memory", "matched", "traced length", "set-up s", "check"]
    terminal.print_table(headers, rows)


def _speedup_cell(result: ScheduleResult) -> str:
    return f"{wording.times(result.speedup)} ({wording.interval(result)})"


def _print_fragment_table(runs: Sequence[Run]) -> None:
    cells: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)  # By network and batch, then by fragment count.
    for run in runs:
        pipelined = run.result("pipelined")
        if pipelined and run.settings.accumulate == 1:
            cells[run.network, run.settings.batch][pipelined.fragments] = _speedup_cell(pipelined)
    rows = [
        [network, str(batch), *(by_count.get(count, wording.DASH) for count in FRAGMENT_COUNTS)]
        for (network, batch), by_count in cells.items()
    ]
    terminal.print_table(["pipelined over serial", "batch", *(f"{count} fragments" for count in FRAGMENT_COUNTS)], rows)


def _print_accumulation_table(runs: Sequence[Run]) -> None:
    rows = []
    for run in runs:
        serial = run.baseline
        pipelined = run.result("pipelined")
        micro_batches = run.settings.accumulate
        if serial is None or pipelined is None or micro_batches == 1:
            continue
        rows.append(
            [
                run.network,
                f"{micro_batches} × {run.settings.batch // micro_batches}",
                str(run.settings.in_flight),
                wording.number(serial.step_ms),
                wording.number(pipelined.step_ms),
                _speedup_cell(pipelined),
                wording.number(serial.peak_memory_mib),
                wording.number(pipelined.peak_memory_mib),
                wording.times(memory_ratio(pipelined, serial)),
                wording.check_word(pipelined.check),
            ]
        )
    headers = ["network", "micro-batches", "in flight", "serial ms", "pipelined ms", "speedup"]
    terminal.print_table([*headers, "serial MiB", "pipelined MiB", "memory", "check"], rows)


@dataclass(frozen=True)
class Suite:
    """What a suite runs, given networks with their batch sizes, and the tables that it prints."""

    settings: Callable[[dict[str, int]], list[Settings]]
    tables: tuple[Callable[[Sequence[Run]], None], ...]


SUITES = {
    "branch": Suite(_branch_suite, (_print_branch_table,)),
    "stock": Suite(_stock_suite, (_print_branch_table,)),
    "fragments": Suite(_fragment_suite, (_print_fragment_table,)),
    "accumulation": Suite(_accumulation_suite, (_print_accumulation_table,)),
    "recorded": Suite(_recorded_suite, (_print_branch_table, _print_fragment_table, _print_accumulation_table)),
}


def run_suite(suite: str, networks: Sequence[str], batch: int | None, device: str, out: Path | None) -> int:
    """Run one of SUITES, print its tables, and return the exit status."""
    batches = {name: batch or BRANCH_NETWORKS.get(name, 32) for name in networks or BRANCH_NETWORKS}
    requests = []
    for settings in SUITES[suite].settings(batches):
        on_device = settings.model_copy(update={"device": device}).checked()
        requests.append(RunRequest(settings=on_device, path=folders.new_run_path(settings.network)))
    # Tracing slows all later launches in its process, so a traced run gets a worker to itself.
    is_traced = any(request.settings.profile for request in requests)
    jobs = [[request] for request in requests] if is_traced else [requests]
    runs = []
    exit_status = 0
    for index, job in enumerate(jobs, 1):
        status = run_with_progress(job, f"{index}/{len(jobs)} {job[0].settings.network if len(job) == 1 else suite}")
        for run in (load_run(request.path) for request in job if request.path.exists()):
            runs.append(run)
            if out:
                save_run(run, out / file_name(run.settings))
        if status.state != "complete":
            terminal.say(status.message, style="red", stderr=True)
            exit_status = status.exit_status
        if status.state == "cancelled":
            break
    if runs:
        print_hardware(runs[0])
        for table in SUITES[suite].tables:
            table(runs)
    return exit_status


def file_name(settings: Settings) -> str:
    """Return the name of a Run's file in `--out`, such as `googlenet-b32.json.gz`."""
    variant = ""
    if settings.accumulate > 1:
        variant = f"-a{settings.accumulate}-in-flight-{settings.in_flight}"
    elif "pipelined" in settings.schedules:
        variant = f"-f{settings.fragments}"
    network = folders.slug(re.sub(r"^(torchvision|timm):", "", settings.network))
    return f"{network}-b{settings.batch}{variant}{folders.SUFFIX}"
