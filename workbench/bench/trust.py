"""`lanework bench --suite trust`: what the guards cost, and which planted errors the numerical check finds."""

import random
import time
import timeit
from collections.abc import Callable, Sequence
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
    from lanework.engine.checks.local_check import LocalCheck
    from lanework.engine.checks.planted_errors import new_kernels, with_error
    from lanework.engine.compiler.compiler import Compiler
    from lanework.engine.device.hardware import choose_device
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
        with torch.autocast(device.type, torch.bfloat16, device.type == "cuda"):
            loss: torch.Tensor = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    def call_ms(*, waits: bool) -> float:
        """Unless it waits for each loss, the host runs ahead of the GPU."""
        synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            loss = fast(tokens, labels)
            between_ms.append(fast._choosing_s * 1e3)
            if waits:
                loss.item()
        synchronize(device)
        return (time.perf_counter() - started) * 1e3 / calls

    def tight_ms(check: Callable[[], object]) -> float:
        return median(timeit.repeat(check, number=1, repeat=_CALLS)) * 1e3

    fast, labels = accelerate(step, optimizer=optimizer, schedule="serial"), tokens[:, 0] % 2
    calls, between_ms = _CALLS if device.type == "cuda" else 4, list[float]()
    call_ms(waits=False)
    (replay,), rows = fast._ready, []
    for loop, waits in (("runs ahead", False), ("reads each loss", True)):
        between_ms.clear()
        guarded_ms, host_ms = call_ms(waits=waits), median(between_ms)
        with patch.object(replay, "holds", lambda: True):
            unguarded_ms = call_ms(waits=waits)
        rows.append([loop, *(f"{ms:.3f}" for ms in (host_ms, guarded_ms, unguarded_ms, guarded_ms - unguarded_ms))])
    terminal.say(f"\nGuards on BERT-base, in milliseconds a call, beside {describe_device(device).name}", style="bold")
    terminal.print_table(["a loop that", "choosing a replay", "step", "without guards", "difference"], rows)
    alone_ms, all_ms = tight_ms(replay.case.guards.hold), tight_ms(replay.holds)
    terminal.say(f"In a tight loop they take {alone_ms:.3f}, or {all_ms:.3f} with the check of the optimizer's state.")
