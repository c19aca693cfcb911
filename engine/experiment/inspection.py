"""What a network's training step is made of, found by recording it once on the CPU."""

from collections import Counter
from dataclasses import dataclass

import torch

from ..compiler.compiler import Compiler
from ..compiler.variants import commonest_variant
from ..device.hardware import choose_device
from ..errors import InputError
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
    parallelism: float  # Operations over the longest chain of them. It counts; it does not time.
    parallelism_rewritten: float
    layers: tuple[Layer, ...]
    blob_shapes: dict[str, tuple[int, ...]] | None  # A Caffe file's, at its own batch size.
    notes: tuple[str, ...]


def inspect_workload(workload: Workload, settings: Settings) -> Inspection:
    trainer = Trainer(workload, settings, torch.device("cpu"))
    tape = rewritten = commonest_variant(trainer, 1).record()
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
        notes=tuple(trainer.notes),
    )


def outline_workload(workload: Workload, settings: Settings) -> Outline:
    trainer = Trainer(workload, settings, torch.device("cpu"))
    compiled = Compiler(trainer).compile(ScheduleSpec.parse(BASELINE), Options.of(settings, trainer.device))
    return Outline(input_shapes=trainer.input_shapes, layers=compiled.tape.layers, operations=compiled.nodes())


def print_tape(workload: Workload, settings: Settings, schedule: str) -> str:
    """The schedule's tape and plan, from costs measured on the settings' device."""
    spec, device = ScheduleSpec.parse(schedule).checked(), choose_device(settings.device)
    if EAGER in spec:
        raise InputError(f"{EAGER} is plain PyTorch, and has no tape. Choose another schedule.")
    settings.model_copy(update={"schedules": (schedule,)}).require_samples(settings.batch)
    spec.require_device(device.type)
    compiled = Compiler(Trainer(workload, settings, device)).compile(spec, Options.of(settings, device))
    return format_tape(compiled.tape, compiled.plan)


def _longest_chain(tape: Tape) -> int:
    return len(critical_path(operation_graph(tape), [1.0] * len(tape.operations)))
