"""`lanework bench --suite trust`: what the guards cost, and which planted errors the numerical check finds."""

import random
import time
import timeit
from collections.abc import Sequence
from statistics import median
from unittest.mock import patch

from ..present import terminal, wording
from .peers import settings_for

NETWORKS = ("torchvision:resnet50", "hf:bert-base-classifier")
_PLANTED, _ERROR, _CALLS = 20, 0.05, 50


def run_trust(networks: Sequence[str], device: str, schedule: str = "branch-parallel+fused") -> int:
    """Gives the exit status."""
    for network in networks or NETWORKS:
        print_planted_errors(network, device, schedule)
    print_guard_cost(device)
    return 0


def print_planted_errors(network: str, device_name: str, schedule: str) -> None:
    from lanework.engine.compiler.compiler import Compiler
    from lanework.engine.device.hardware import choose_device
    from lanework.engine.measure.local_check import LocalCheck
    from lanework.engine.measure.planted_errors import new_kernels, with_error
    from lanework.engine.schedules.recipe import Options
    from lanework.engine.spec.schedules import ScheduleSpec
    from lanework.engine.workloads.trainer import Trainer

    from ..jobs.networks import load_workload

    settings, device = settings_for(network, None, device=device_name), choose_device(device_name)
    trainer = Trainer(load_workload(settings), settings, device)
    compiled = Compiler(trainer).compile(ScheduleSpec.parse(schedule), Options.of(settings, device))
    if not (tape := compiled.tape).exact:
        terminal.say(f"{network} has no kernel to plant an error in: {compiled.fusion_note}.")
        return
    with compiled.start() as executor:
        check = compiled.check(executor)
    terminal.say(f"\n{network}, {schedule}, with no error planted: {wording.check_word(check)}. {check.message}")
    local, kernels, rows = LocalCheck(trainer, tape.exact), new_kernels(tape), []
    for position in sorted(random.Random(0).sample(kernels, min(_PLANTED, len(kernels)))):
        check, origin = local.check(with_error(tape, position, _ERROR)), tape.operations[position].origin
        found = "missed" if check.passed else "named" if str(origin) in check.message else "found, not named"
        rows.append([str(position), origin.layer, origin.phase, found])
    terminal.print_table(["kernel", "layer", "phase", f"an error of {_ERROR:.0%}"], rows)
    terminal.say(f"Found and named: {sum(row[-1] == 'named' for row in rows)} of {len(rows)}.", style="bold")


def print_guard_cost(device_name: str) -> None:
    """All that `accelerate` does to choose a replay, timed by the host's clock around BERT-base's real steps."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    from lanework.engine import accelerate
    from lanework.engine.device.hardware import choose_device, describe_device, synchronize

    device = choose_device(device_name)
    model: torch.nn.Module = BertForSequenceClassification(BertConfig())
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5)
    tokens = torch.randint(1000, (16, 128) if device.type == "cuda" else (1, 8), device=device)

    def step(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    def call_ms() -> float:
        """Over calls in a row, so that the host runs ahead of the GPU as it does in training."""
        synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            fast(tokens, labels)
            between_ms.append(fast._choosing_s * 1e3)
        synchronize(device)
        return (time.perf_counter() - started) * 1e3 / calls

    fast, labels = accelerate(step, optimizer=optimizer, schedule="serial"), tokens[:, 0] % 2
    calls, between_ms = _CALLS if device.type == "cuda" else 4, list[float]()
    call_ms()
    between_ms.clear()
    guarded_ms, cold_ms, (replay,) = call_ms(), median(between_ms), fast._ready
    warm_ms = median(timeit.repeat(replay.holds, number=1, repeat=_CALLS)) * 1e3
    with patch.object(replay, "holds", lambda: True):
        unguarded_ms = call_ms()
    terminal.say(f"\nGuards on BERT-base, beside {describe_device(device).name}", style="bold")
    terminal.say(f"The host's time: {cold_ms:.3f} ms a call between steps, and {warm_ms:.3f} ms in a tight loop.")
    terminal.say(f"A step takes {guarded_ms:.3f} ms with them, and {unguarded_ms:.3f} ms without.")
