"""From a Trainer and a schedule's name to a Prepared step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..device import ranks
from ..device.hardware import give_back_memory
from ..errors import UnavailableError
from ..kernels import pooling_fault
from ..measure.agreement import fragment_error
from ..recording.replayable import record
from ..rewrites.fusion.fused_tape import record_fused
from ..schedules.recipe import Options, recipe_for
from ..spec.schedules import AUTO, BASELINE
from ..spec.settings import Settings
from ..tape.effects import draws_random, normalises_over_batch
from ..tape.tape import Tape
from ..workloads.trainer import Trainer
from ..workloads.user_code import blaming_user
from .compiled_step import Prepared, Preparer
from .search import Searcher

# Beyond this share of the whole gradient, cutting the batch did more than change the rounding.
_FRAGMENT_ROUNDING = {"fp32": 0.02, "bf16": 0.1}
_RIGHT_POOLING = "its average pooling has the right gradient, so it is checked against a corrected eager"


def prepare(
    trainer: Trainer, schedule: str, settings: Settings, on_activity: Callable[[str], None] = lambda doing: None
) -> Prepared:
    """Leaves the weights, buffers, optimizer state and random state as they were at the start."""
    parts = schedule.split("+")
    fuse = "fused" in parts or (settings.fuse and schedule != BASELINE)
    options, plain = Options(settings, trainer.device), "+".join(part for part in parts if part != "fused")

    def record_tape(fragments: int, fused: bool) -> Tape:
        if not fused:
            return record_step(trainer, fragments)
        unfused = preparer.tape(fragments, fused=False)  # Recording it also proves that the step can be replayed.
        if fragments not in trainer.fused_tapes:
            on_activity("compiling with Inductor; the first time, that takes minutes")
            try:
                trainer.fused_tapes[fragments] = record_fused(trainer, unfused, fragments)
            except UnavailableError as error:
                trainer.fused_tapes[fragments] = str(error)
            on_activity("planning")
        if isinstance(found := trainer.fused_tapes[fragments], str):
            raise UnavailableError(found)
        return found

    def keeps_maths(prepared: Prepared) -> bool:
        return why_maths_differs(trainer, prepared, settings) is None

    preparer = Preparer(record_tape, settings.precision)
    recipe = None if plain == AUTO else recipe_for(plain, options)
    try:
        fusion_note = None
        try:
            if fuse:
                preparer.tape(recipe.fragments if recipe else 1, fused=True)
        except UnavailableError as error:
            fuse, fusion_note = False, str(error)
        if recipe:
            prepared = preparer.follow(replace(recipe, fused=fuse))
        else:
            on_activity("searching")
            prepared = Searcher(
                preparer, options, fuse, keeps_maths, partial(give_back_memory, trainer.device)
            ).choose()
        return replace(prepared, fusion_note=fusion_note)
    finally:
        trainer.restore(trainer.start)


def record_step(trainer: Trainer, fragments: int = 1) -> Tape:
    batches = trainer.feed.batches()
    doing = f"The network fails on a batch cut into {fragments} fragments" if fragments > 1 else "The step fails"
    try:
        with blaming_user(doing):
            if fragments > 1:
                trainer.step(fragments)  # A layer may build something for a new shape on first sight.
            step = partial(_step_with_outputs, trainer, fragments)
            return record(step, trainer.model, trainer.inputs, lambda: trainer.load(next(batches)))
    finally:
        trainer.zero_grad()


def _step_with_outputs(trainer: Trainer, fragments: int) -> list[Tensor | None]:
    return [trainer.step(fragments), *trainer.gradients()]


def why_maths_differs(trainer: Trainer, prepared: Prepared, settings: Settings) -> str | None:
    """From one process's on the whole batch."""
    corrects = prepared.tape.unfused and pooling_fault.strikes(prepared.tape.unfused)
    reasons = [_RIGHT_POOLING] if corrects else []
    if prepared.fragments == ranks.count() == 1:
        return next(iter(reasons), None)
    operations, piece = (
        (prepared.tape.unfused or prepared.tape).operations,
        "fragment" if prepared.fragments > 1 else "rank's share",
    )
    if any(map(normalises_over_batch, operations)):
        reasons.append(f"BatchNorm normalises each {piece} by its own statistics")
    if any(map(draws_random, operations)):
        reasons.append(f"each {piece} draws other random numbers, such as dropout masks, than a whole batch")
    if not reasons and prepared.fragments > 1:
        trainer.restore(trainer.start)
        error = fragment_error(trainer, next(trainer.feed.batches()), prepared.fragments)
        if error > _FRAGMENT_ROUNDING[settings.precision]:
            reasons.append(f"cutting the batch moves the gradient by {error:.0%}, so the step mixes its samples")
    return "; ".join(reasons) or None
