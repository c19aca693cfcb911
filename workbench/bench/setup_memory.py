"""`lanework bench --suite setup-memory`: the peak memory and the time of `accelerate`'s set-up, beside a plain loop's.

Each loop has a process of its own. Unfused loops are timed one at a time. The others run side by side, untimed.
"""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lanework.engine.errors import RunError, unknown_name
from lanework.engine.runs.output_files import write_atomically

from ..present import terminal
from .phases import Phases, max_parallel_jobs, run_in_phases

GPU_NETWORKS = ("llama-1b", "llama-small", "bert-base", "qwen-lora")
CPU_NETWORKS = ("mlp-25m",)
PLAIN = "plain loop"
UNFUSED = "accelerate"
FUSED = "accelerate, fused"
CAPPED = "accelerate, capped"  # The plain loop would use `_CAPPED_SHARE` of the memory that it is allowed.

_CAPPED_SHARE = 0.75
_SETUP_CALLS = 4  # The last is the first replay.
_LATER_CALLS = 3
_MIB_PER_JOB = 17_000  # On average.
_CORES_PER_JOB = 2
_GIB = 2**30


@dataclass(frozen=True)
class SetupResult:
    network: str
    method: str
    allocated_bytes: int  # On a CPU, how far the process's resident memory grew.
    reserved_bytes: int | None
    setup_s: float | None
    schedule: str | None


def run_setup_memory(networks: Sequence[str], device: str, out: Path | None) -> int:
    """Run the suite, and return the exit status."""
    from lanework.engine.device.hardware import choose_device

    for network in networks:
        if network not in (*GPU_NETWORKS, *CPU_NETWORKS):
            raise unknown_name("network", network, [*GPU_NETWORKS, *CPU_NETWORKS])
    on_gpu = choose_device(device).type == "cuda"
    networks = networks or (GPU_NETWORKS if on_gpu else CPU_NETWORKS)
    group_size = max_parallel_jobs(device, _MIB_PER_JOB, _CORES_PER_JOB)
    results: list[SetupResult] = []
    exit_status = 0
    for methods in ([PLAIN], [UNFUSED], [CAPPED, FUSED] if on_gpu else []):
        plain_bytes = {result.network: result.allocated_bytes for result in results if result.method == PLAIN}
        loops = [(name, method) for name in networks for method in methods if method == PLAIN or name in plain_bytes]
        for start in range(0, len(loops), group_size):
            with TemporaryDirectory() as folder:
                jobs = []
                for number, (network, method) in enumerate(loops[start : start + group_size]):
                    cap_bytes = plain_bytes[network] / _CAPPED_SHARE if method == CAPPED else None
                    job = partial(measure_setup, network, method, device, cap_bytes, Path(folder, f"{number}.json"))
                    jobs.append((f"{network}, {method}", job))
                outcome = run_in_phases(jobs)
                results += [
                    SetupResult(**json.loads(file.read_bytes())) for file in sorted(Path(folder).glob("*.json"))
                ]
            exit_status = max(exit_status, outcome.exit_status)
            if outcome.abort_message:
                terminal.say(outcome.abort_message, style="red", stderr=True)
                return exit_status
    results.sort(key=lambda result: networks.index(result.network))
    if out:
        write_atomically(out / "setup-memory.json", json.dumps(list(map(asdict, results))).encode())
    print_setup_memory(results)
    return exit_status


def print_setup_memory(results: Sequence[SetupResult]) -> None:
    def cell(size_bytes: int | None, plain_bytes: int | None) -> str:
        return f"{size_bytes / _GIB:.2f} ({size_bytes / plain_bytes:.2f}×)" if size_bytes and plain_bytes else ""

    plain = {result.network: result for result in results if result.method == PLAIN}
    rows = [
        [
            result.network,
            result.method,
            cell(result.allocated_bytes, plain[result.network].allocated_bytes),
            cell(result.reserved_bytes, plain[result.network].reserved_bytes),
            f"{result.setup_s:.1f}" if result.setup_s else "",
            result.schedule or "",
        ]
        for result in results
    ]
    terminal.say("\nPeak memory in GiB, and over the plain loop's", style="bold")
    terminal.print_table(["network", "method", "in use", "reserved", "set-up, s", "schedule"], rows)


def measure_setup(
    network: str, method: str, device_name: str, cap_bytes: float | None, file: Path, phases: Phases
) -> int:
    """Run one loop in a worker process, write its SetupResult to `file`, and return the exit status."""
    import torch

    from lanework.engine import accelerate
    from lanework.engine.device.hardware import choose_device, synchronize

    from .setup_loops import build_loop, watching_peaks

    os.environ["LANEWORK_HOME"] = str(file.with_suffix(""))  # A remembered schedule would skip auto's search.
    device = choose_device(device_name)
    if method in (CAPPED, FUSED):
        torch.set_num_threads(_CORES_PER_JOB)
    if cap_bytes:
        torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.get_device_properties(device).total_memory)
    with watching_peaks(device) as peaks:
        loop = build_loop(network, device)
        accelerated = None if method == PLAIN else accelerate(loop.step, optimizer=loop.optimizer, fuse=method == FUSED)
        step = accelerated or loop.step
        phases.share(method != UNFUSED)
        started = time.perf_counter()
        for _ in range(_SETUP_CALLS):
            step(*loop.batch)
        synchronize(device)
        setup_s = time.perf_counter() - started if method == UNFUSED else None
        if cap_bytes:  # An epoch's last batch is smaller, and runs eagerly between two replays.
            step(*(tensor[:-1] for tensor in loop.batch))
        for _ in range(_LATER_CALLS):
            step(*loop.batch)
    if accelerated and not accelerated.schedule:
        raise RunError(f"The step was not replayed. {accelerated.explain()}")
    schedule = accelerated.schedule if accelerated else None
    result = SetupResult(network, method, peaks.allocated_bytes, peaks.reserved_bytes, setup_s, schedule)
    write_atomically(file, json.dumps(asdict(result)).encode())
    reserved = f" of {peaks.reserved_bytes / _GIB:.2f} reserved" if peaks.reserved_bytes else ""
    took = f", set up in {setup_s:.1f} s" if setup_s else ""
    terminal.say(f"{network}, {method}: {peaks.allocated_bytes / _GIB:.2f} GiB{reserved}{took}", stderr=True)
    return 0
