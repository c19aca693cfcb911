"""`lanework bench --suite trust`: which planted errors the numerical check finds, and what the guards cost."""

import random
from collections.abc import Sequence

from ..present import terminal, wording
from .baselines import settings_for

NETWORKS = ("torchvision:resnet50", "hf:bert-base-classifier")
_ERRORS_PLANTED = 20
_RELATIVE_ERROR = 0.05


def run_trust(networks: Sequence[str], device_name: str, schedule: str = "branch-parallel+fused") -> int:
    """Run the suite, and return the exit status."""
    from lanework.engine.device.hardware import choose_device
    from lanework.engine.kernels.workarounds import correct_pytorch_bugs

    from .guard_cost import print_bert_guard_cost

    device = choose_device(device_name)
    with correct_pytorch_bugs(device):
        for network in networks or NETWORKS:
            print_planted_errors(network, device_name, schedule)
    print_bert_guard_cost(device)
    return 0


def print_planted_errors(network: str, device_name: str, schedule: str) -> None:
    """Plant an error in each of some randomly chosen kernels, and print whether the local check finds and names it."""
    from lanework.engine.checks.local_check import LocalCheck
    from lanework.engine.checks.planted_errors import largest_outputs, replaced_kernels, with_error
    from lanework.engine.device.hardware import choose_device
    from lanework.engine.spec.schedules import ScheduleSpec
    from lanework.engine.workloads.trainer import Trainer

    from ..jobs.networks import load_workload

    settings = settings_for(network, None, device=device_name)
    trainer = Trainer(load_workload(settings), settings, choose_device(device_name))
    compiled = trainer.compiler().compile(ScheduleSpec.parse(schedule), trainer.compile_options(settings))
    segment, tape = compiled.main.segment, compiled.main.tape
    if not tape.exact:
        terminal.say(f"{network} has no kernel to plant an error in: {compiled.main.fusion_note}.")
        return
    with compiled.start() as executor:
        check = compiled.check(executor)
    terminal.say(f"\n{network}, {schedule}, with no error planted: {wording.check_word(check)}. {check.message}")

    segment.load(next(segment.batches()))
    kernels = replaced_kernels(tape)
    with segment.snapshot():
        largest = largest_outputs(tape, kernels)
    local_check = LocalCheck(segment, tape.exact)
    rows = []
    named_count = 0
    for position in sorted(random.Random(0).sample(kernels, min(_ERRORS_PLANTED, len(kernels)))):
        check = local_check.check(with_error(tape, position, _RELATIVE_ERROR))
        origin = tape.operations[position].origin
        if check.passed:
            finding = "missed"
        elif str(origin) in check.message:  # What is measured here is whether the user is told the right layer.
            finding = "named"
            named_count += 1
        else:
            finding = "found, not named"
        rows.append([str(position), origin.layer, origin.phase, f"{largest[position]:.0e}", finding])
    terminal.print_table(["kernel", "layer", "phase", "largest result", f"an error of {_RELATIVE_ERROR:.0%}"], rows)
    terminal.say(f"Found and named: {named_count} of {len(rows)}.", style="bold")
