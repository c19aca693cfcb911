"""What a network's training step is made of, found by recording it once on the CPU."""

from collections import Counter
from dataclasses import dataclass

import torch

from ..device.hardware import choose_device
from ..errors import InputError
from ..kernels.workarounds import correct_pytorch_bugs
from ..planning.graph import critical_path
from ..runs.outline import Outline
from ..runs.run import Layer
from ..schedules.recipe import Options, recipe_for
from ..spec.schedules import BASELINE, BRANCH_PARALLEL, EAGER, ScheduleSpec
from ..spec.settings import Settings
from ..tape.effects import operation_graph
from ..tape.printer import format_tape
from ..tape.tape import Tape
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload, detailed


@dataclass(frozen=True)
class Inspection:
    network: str
    input_shapes: tuple[tuple[int, ...], ...]
    batch: int
    parameters: int
    trainable_parameters: int
    operations: int
    operations_by_phase: dict[str, int]
    longest_chain: int
    parallelism: float  # The number of operations over the length of their longest chain. Nothing is timed.
    parallelism_rewritten: float  # The same, after the rewrites of branch-parallel.
    layers: tuple[Layer, ...]
    blob_shapes: dict[str, tuple[int, ...]] | None  # A Caffe file's, at its own batch size.
    notes: tuple[str, ...]


def inspect_workload(workload: Workload, settings: Settings) -> Inspection:
    """Count the step's operations, and how many of them could run side by side."""
    trainer = Trainer(workload, settings, torch.device("cpu"))
    tape = rewritten = trainer.capture().program.tape
    for rewrite in recipe_for(ScheduleSpec((BRANCH_PARALLEL,)), Options.of(settings, trainer.device)).rewrites:
        rewritten = rewrite(rewritten)
    chain = _longest_chain(tape)
    return Inspection(
        network=settings.network,
        input_shapes=trainer.input_shapes,
        batch=settings.batch,
        parameters=sum(layer.parameters for layer in tape.layers),
        trainable_parameters=sum(parameter.numel() for parameter in trainer.parameters.values()),
        operations=len(tape.operations),
        operations_by_phase=dict(Counter(operation.origin.phase for operation in tape.operations)),
        longest_chain=chain,
        parallelism=len(tape.operations) / chain,
        parallelism_rewritten=len(rewritten.operations) / _longest_chain(rewritten),
        layers=tape.layers,
        blob_shapes=detailed(workload).blob_shapes,
        notes=tuple(trainer.prepared.notes),
    )


def outline_workload(workload: Workload, settings: Settings) -> Outline:
    """Return the step's layers and operations, which is all that drawing its graph needs."""
    trainer = Trainer(workload, settings, torch.device("cpu"))
    compiled = trainer.compiler().compile(ScheduleSpec.parse(BASELINE), trainer.compile_options(settings)).main
    return Outline(input_shapes=trainer.input_shapes, layers=compiled.tape.layers, operations=compiled.nodes())


def print_tape(workload: Workload, settings: Settings, schedule: str) -> str:
    """Return a schedule's tape and plan as text. The plan comes from costs measured on the settings' device."""
    spec, device = ScheduleSpec.parse(schedule).checked(), choose_device(settings.device)
    if EAGER in spec:
        raise InputError(f"{EAGER} is plain PyTorch, and has no tape. Choose another schedule.")
    settings.model_copy(update={"schedules": (schedule,)}).require_samples(settings.batch)
    spec.require_device(device.type)
    with correct_pytorch_bugs(device):
        trainer = Trainer(workload, settings, device)
        compiled = trainer.compiler().compile(spec, trainer.compile_options(settings)).main
    return format_tape(compiled.tape, compiled.plan)


def _longest_chain(tape: Tape) -> int:
    return len(critical_path(operation_graph(tape), [1.0] * len(tape.operations)))
