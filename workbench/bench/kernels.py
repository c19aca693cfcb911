"""`lanework bench --suite kernels` and `--suite tiles`: Lanework's kernels alone, at the shapes of real networks.

The first sets each kernel against its memory floor. The second times the candidates in engine/kernels/tiling.py.
"""

import csv
import io
import math
import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, fields, replace
from pathlib import Path

import torch

from lanework.engine.device.hardware import choose_device, describe_device
from lanework.engine.errors import InputError
from lanework.engine.kernels.registry import KERNELS
from lanework.engine.kernels.tiling import Tiling, candidates
from lanework.engine.measure.kernel_calls import KernelCall
from lanework.engine.measure.peaks import measure_peaks
from lanework.engine.rewrites.own_kernels import use_own_kernels, use_own_updates
from lanework.engine.runs.run_file import write_atomically
from lanework.engine.workloads.trainer import Trainer

from ..jobs.networks import load_workload
from ..present import terminal
from ..present.wording import number, times
from .peers import CNNS, settings_for

_LARGE_BYTES = 2**25  # A smaller call is mostly latency, and its data is in L2.


def run_kernel_suite(suite: str, networks: Sequence[str], batch: int | None, device_name: str, out: Path | None) -> int:
    """Gives the exit status."""
    if (device := choose_device(device_name, "bf16")).type != "cuda":
        raise InputError("Lanework's kernels need a GPU, and this would run on the CPU.")
    calls = {network: calls_of(network, batch, device) for network in networks or CNNS}
    if suite == "kernels":
        print_floors(calls, device)
    else:
        some = representatives([call for own in calls.values() for call in own])
        compile_side_by_side(some, device)
        print_tilings(some, device, out)
    return 0


def print_floors(calls: Mapping[str, Counter[KernelCall]], device: torch.device) -> None:
    bytes_per_us = measure_peaks(device, "bf16").bytes_per_us
    rows = []
    for network, own in calls.items():
        by_kind: dict[str, list[tuple[KernelCall, float]]] = defaultdict(list)
        for call, repeats in own.items():
            by_kind[call.kind] += [(call, call.time_us(call.tensors(device), None, device))] * repeats
        for kind, timed in sorted(by_kind.items()):
            large = [(call, time_us) for call, time_us in timed if call.bytes_moved >= _LARGE_BYTES]
            (taken_us, floor_us), (large_us, large_floor_us) = (
                (sum(time_us for _, time_us in some), sum(call.bytes_moved for call, _ in some) / bytes_per_us)
                for some in (timed, large)
            )
            ratios = times(taken_us / floor_us), times(large_us / large_floor_us if large else None)
            rows.append([f"{network}: {kind}", str(len(timed)), number(taken_us), number(floor_us), *ratios])
    terminal.say(
        f"Measured on {describe_device(device).name}, which copies {bytes_per_us / 1e6:.2f} TB/s", style="bold"
    )
    terminal.print_table(["", "calls", "µs", "floor µs", "over the floor", "the same, from 32 MiB"], rows)


def calls_of(network: str, batch: int | None, device: torch.device) -> Counter[KernelCall]:
    settings = settings_for(network, batch, device=str(device))
    tape = use_own_updates(use_own_kernels(Trainer(load_workload(settings), settings, device).record()))
    return Counter(KernelCall.of(operation) for operation in tape.operations if operation.kind in KERNELS)


def representatives(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """One for each variant, each power of four of its size, and each of bytes."""

    def key(call: KernelCall) -> tuple[object, ...]:
        shape = () if call.work in ("update", "cast") else (call.variant, round(math.log(call.size, 4)))
        return call.kind, round(math.log(call.bytes_moved, 4)), *shape

    return sorted({key(call): call for call in calls}.values(), key=lambda call: (call.kind, call.variant, call.size))


def compile_side_by_side(calls: Sequence[KernelCall], device: torch.device) -> None:
    """Into Triton's cache, with a process a core."""

    def compiled_as(call: KernelCall, tiling: Tiling) -> tuple[object, ...]:
        """Only the first convolution's kernels are compiled for their sizes, and for the number of programs."""
        if call.work in ("stem", "stem backward"):
            return call, tiling
        if tiling.pixels:  # The strip's length follows from the image's width.
            return call.kind, call.variant, call.sizes[-1], replace(tiling, summing=0)
        return call.kind, call.variant, replace(tiling, summing=0, applying=0)

    pairs = ((call, tiling) for call in calls for tiling in candidates(call.work, call.size))
    wanted = {compiled_as(call, tiling): (call, tiling, device) for call, tiling in pairs}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, *zip(*wanted.values(), strict=True)))


def _compile(call: KernelCall, tiling: Tiling, device: torch.device) -> None:
    with torch.cuda.device(device):
        call.run(call.tensors(device)[0], tiling)


def print_tilings(calls: Sequence[KernelCall], device: torch.device, out: Path | None) -> None:
    """With `out`, every time goes into tiles.csv there."""
    rows, text = [], io.StringIO()
    every = csv.writer(text)
    every.writerow(["kernel", "variant", "sizes", "size", "bytes", *(field.name for field in fields(Tiling)), "us"])
    for call in calls:
        torch.cuda.empty_cache()  # Each graph leaves a pool of its own.
        tensors = call.tensors(device)
        times_us = {tiling: call.time_us(tensors, tiling, device) for tiling in candidates(call.work, call.size)}
        sizes, best = "×".join(map(str, call.sizes)), min(times_us, key=times_us.__getitem__)
        in_use_us = call.time_us(tensors, None, device)
        rows.append([f"{call.kind} {sizes}", call.variant, number(in_use_us), number(times_us[best]), str(best)])
        facts = call.kind, call.variant, sizes, call.size, call.bytes_moved
        every.writerows([*facts, *astuple(tiling), round(time_us, 2)] for tiling, time_us in times_us.items())
        if out:
            write_atomically(out / "tiles.csv", text.getvalue().encode())
    terminal.say(f"Measured on {describe_device(device).name}", style="bold")
    terminal.print_table(["", "with", "µs in use", "best µs", "best tiling"], rows)
