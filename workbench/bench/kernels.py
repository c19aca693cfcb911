"""`lanework bench --suite kernels` and `--suite tiles`: time Lanework's kernels alone, at the shapes of real networks.

The first compares each kernel with its memory floor, the time that copying its bytes would take. The second times the
candidate tilings in engine/kernels/tiling.py.
"""

import csv
import io
import math
import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import torch

from lanework.engine.device.hardware import choose_device, describe_device
from lanework.engine.errors import InputError
from lanework.engine.kernels.loading import is_out_of_resources
from lanework.engine.kernels.registry import TUNABLE_KERNELS
from lanework.engine.kernels.tiling import Tiling, candidates
from lanework.engine.kernels.workarounds import correct_pytorch_bugs
from lanework.engine.measure.kernel_calls import BufferSet, KernelCall
from lanework.engine.measure.peaks import measure_peaks
from lanework.engine.rewrites.own_kernels import use_own_kernels, use_own_updates
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.workloads.trainer import Trainer

from ..jobs.networks import load_workload
from ..present import terminal
from ..present.wording import number, times
from .baselines import CNNS, settings_for

_LARGE_CALL_BYTES = 2**25  # A smaller call is mostly launch latency, and its data is in L2.


@dataclass(frozen=True)
class _TimedCall:
    time_us: float
    floor_us: float
    is_large: bool


def run_kernel_suite(suite: str, networks: Sequence[str], batch: int | None, device_name: str, out: Path | None) -> int:
    """Run either suite, and return the exit status."""
    device = choose_device(device_name, "bf16")
    if device.type != "cuda":
        raise InputError("Lanework's kernels need a GPU, and this would run on the CPU.")
    calls_by_network = {network: calls_of(network, batch, device) for network in networks or CNNS}
    if suite == "kernels":
        print_floors(calls_by_network, device)
    else:
        calls = representatives([call for calls in calls_by_network.values() for call in calls])
        compile_in_parallel(calls, device)
        print_tilings(calls, device, out)
    return 0


def calls_of(network: str, batch: int | None, device: torch.device) -> Counter[KernelCall]:
    """Return the calls of Lanework's kernels in one training step of the network."""
    settings = settings_for(network, batch, device=str(device))
    with correct_pytorch_bugs(device):
        program = Trainer(load_workload(settings), settings, device).capture().program
        tape = use_own_updates(use_own_kernels(program.segments[program.main_index].tape))
    return Counter(KernelCall.of(operation) for operation in tape.operations if operation.kind in TUNABLE_KERNELS)


def print_floors(calls_by_network: Mapping[str, Counter[KernelCall]], device: torch.device) -> None:
    """Print each kernel's total time in each network, beside its memory floor."""
    bytes_per_us = measure_peaks(device, "bf16").bytes_per_us
    rows = []
    for network, calls in calls_by_network.items():
        by_kind: dict[str, list[_TimedCall]] = defaultdict(list)
        for call, repeats in calls.items():
            timed_call = _TimedCall(
                time_us=call.time_us(call.random_buffers(device), None, device),
                floor_us=call.bytes_moved / bytes_per_us,
                is_large=call.bytes_moved >= _LARGE_CALL_BYTES,
            )
            by_kind[call.kind] += [timed_call] * repeats
        rows += [_floor_row(f"{network}: {kind}", by_kind[kind]) for kind in sorted(by_kind)]
    title = f"Measured on {describe_device(device).name}, which copies {bytes_per_us / 1e6:.2f} TB/s"
    terminal.say(title, style="bold")
    terminal.print_table(["", "calls", "µs", "floor µs", "time / floor", "the same, for 32 MiB and more"], rows)


def _floor_row(label: str, calls: Sequence[_TimedCall]) -> list[str]:
    time_us = sum(call.time_us for call in calls)
    floor_us = sum(call.floor_us for call in calls)
    large = [call for call in calls if call.is_large]
    large_ratio = sum(call.time_us for call in large) / sum(call.floor_us for call in large) if large else None
    return [label, str(len(calls)), number(time_us), number(floor_us), times(time_us / floor_us), times(large_ratio)]


def representatives(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """Return one call for each kernel, variant, power of four of its size, and power of four of its bytes."""

    def group(call: KernelCall) -> tuple[object, ...]:
        bytes_class = round(math.log(call.bytes_moved, 4))
        if call.tiling_key in ("update", "cast"):
            return call.kind, bytes_class
        return call.kind, bytes_class, call.variant, round(math.log(call.size, 4))

    by_group = {group(call): call for call in calls}
    return sorted(by_group.values(), key=lambda call: (call.kind, call.variant, call.size))


def compile_in_parallel(calls: Sequence[KernelCall], device: torch.device) -> None:
    """Compile every candidate tiling of these calls into Triton's cache, with a process for each core."""

    def specialisation(call: KernelCall, tiling: Tiling) -> tuple[object, ...]:
        """Return what the compiled code depends on. Only the stem's and a chain's depend on all sizes."""
        if call.tiling_key.startswith(("stem", "chain")):
            return call, tiling
        if tiling.pixels:  # The strip's length follows from the image's width.
            return call.kind, call.variant, call.sizes[-1], replace(tiling, reduce_per_sm=0)
        return call.kind, call.variant, replace(tiling, reduce_per_sm=0, apply_per_sm=0)

    jobs = {}
    for call in calls:
        for tiling in candidates(call.tiling_key, call.size):
            jobs[specialisation(call, tiling)] = call, tiling
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_compile, call, tiling, device) for call, tiling in jobs.values()]:
            future.result()


def _compile(call: KernelCall, tiling: Tiling, device: torch.device) -> None:
    with torch.cuda.device(device):
        _fits(call, call.random_buffers(device)[0], tiling)


def _fits(call: KernelCall, buffers: BufferSet, tiling: Tiling) -> bool:
    """Run the call once, and return whether the GPU has the resources for this tiling."""
    try:
        call.run(buffers, tiling)
    except Exception as error:
        if is_out_of_resources(error):
            return False
        raise
    return True


def print_tilings(calls: Sequence[KernelCall], device: torch.device, out: Path | None) -> None:
    """Print each call's best tiling beside the one in use. With `out`, write all the times to tiles.csv there."""
    rows = []
    csv_text = io.StringIO()
    writer = csv.writer(csv_text)
    writer.writerow(["kernel", "variant", "sizes", "size", "bytes", *(field.name for field in fields(Tiling)), "us"])
    for call in calls:
        torch.cuda.empty_cache()  # Each CUDA graph leaves a memory pool behind.
        buffer_sets = call.random_buffers(device)
        tilings = [tiling for tiling in candidates(call.tiling_key, call.size) if _fits(call, buffer_sets[0], tiling)]
        times_us = {tiling: call.time_us(buffer_sets, tiling, device) for tiling in tilings}
        best = min(times_us, key=times_us.__getitem__)
        in_use_us = call.time_us(buffer_sets, None, device)
        sizes = "×".join(map(str, call.sizes))
        rows.append([f"{call.kind} {sizes}", call.variant, number(in_use_us), number(times_us[best]), str(best)])
        description = (call.kind, call.variant, sizes, call.size, call.bytes_moved)
        writer.writerows([*description, *astuple(tiling), round(time_us, 2)] for tiling, time_us in times_us.items())
        if out:
            write_atomically(out / "tiles.csv", csv_text.getvalue().encode())
    terminal.say(f"Measured on {describe_device(device).name}", style="bold")
    terminal.print_table(["", "with", "µs in use", "best µs", "best tiling"], rows)
