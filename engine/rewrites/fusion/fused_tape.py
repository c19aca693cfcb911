"""The step with its passes compiled by Inductor, and its recording. The optimizer stays PyTorch's fused one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...device.torch_private import TritonKernel, compile_graph, intercepting_inductor, running_source_nodes
from ...errors import UnavailableError, first_line
from ...kernels import pooling
from ...recording.origins import OriginTracker, attributed_by
from ...recording.recorder import record_once, run_routine
from ...tape.tape import Origin, Routine, Tape
from ...workloads.trainer import Trainer
from ...workloads.turns import Turn
from ...workloads.user_code import is_out_of_memory
from . import graph_rewrites
from .allocations import allocate_late
from .fx_graph import trace

_OPTIONS = {
    # A buffer that Inductor used twice would tie together operations that have nothing to do with each other.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # Only the Python wrapper launches its kernels where they can be recorded.
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "fallback_random": True,  # Dropout's masks stay eager's.
}
# A fused kernel is named after the first of these kinds that it holds.
_TELLING = [re.compile(p) for p in ("norm|softmax", "pool|loss", "relu|threshold|gelu|tanh|sigmoid", "cat|add|sum")]
_PHASES = ("forward", "loss", "backward")


@dataclass(frozen=True)
class _CompiledTurn:
    run: Callable[[], Sequence[Tensor | None]]
    origins: dict[str, Origin]


def record_fused(trainer: Trainer, unfused: Tape, fragments: int) -> Tape:
    """Raises UnavailableError if this device or this torch cannot. The caller restores the weights afterwards."""
    if trainer.device.type != "cuda":
        raise UnavailableError("on a CPU, Inductor's C++ kernels cannot be recorded")
    try:
        return replace(_record(trainer, fragments), layers=unfused.layers, unfused=unfused)
    except UnavailableError:
        raise
    except Exception as error:  # Inductor and Triton fail in many ways, and none of them need end the run.
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        raise UnavailableError(f"Inductor failed with {type(error).__name__}: {first_line(error)}") from error
    finally:
        trainer.zero_grad()


def _record(trainer: Trainer, fragments: int) -> Tape:
    pooling.require_triton(trainer.device)
    tracker = OriginTracker(trainer.model)
    with tracker.following():
        graphs = {
            turn: trace(partial(_passes, trainer, turn, fragments), tracker, trainer.device) for turn in trainer.turns
        }
    compiled = {}
    for turn, traced in graphs.items():
        graph_rewrites.read_back_from_concatenations(traced.module.graph)
        graph_rewrites.use_own_pooling(traced.module.graph)
        graph_rewrites.pin_dropout(traced.module.graph)
        traced.module.recompile()
        with torch.no_grad():
            function = compile_graph(traced.module, traced.inputs, _OPTIONS)
        compiled[turn] = _CompiledTurn(partial(function, *traced.inputs), traced.origins)

    def backward(turn: Turn, fragments: int) -> Tensor:
        with torch.no_grad(), attributed_by(partial(_origin, compiled[turn].origins)):
            loss, *gradients = compiled[turn].run()
        for parameter, gradient in zip(turn.parameters, gradients, strict=True):
            parameter.grad = gradient
        assert loss is not None
        return loss

    def step() -> list[Tensor | None]:
        return [trainer.step(fragments, backward), *trainer.gradients()]

    step()  # Each kernel tunes itself on its first launch.
    with intercepting_inductor(_launch):
        return allocate_late(record_once(step, trainer.model, trainer.inputs).tape)


def _passes(trainer: Trainer, turn: Turn, fragments: int) -> list[Tensor | None]:
    trainer.zero_grad()
    return [trainer.backward(turn, fragments), *(parameter.grad for parameter in turn.parameters)]


def _origin(origins: dict[str, Origin], fused: bool) -> Origin | None:
    """Inductor notes above each launch which nodes it came from, forward ones that it only reads included."""

    def rank(name: str) -> tuple[int, int]:
        return _PHASES.index(origins[name].phase), _telling(name) if fused else 0

    names = [name for name in running_source_nodes() if name in origins]
    return origins[max(reversed(names), key=rank)] if names else None


def _telling(name: str) -> int:
    return next((-rank for rank, pattern in enumerate(_TELLING) if pattern.search(name)), -len(_TELLING))


def _launch(kernel: TritonKernel, args: tuple[object, ...]) -> None:
    run_routine(Routine("fused", kernel.launch, kernel.parameters, kernel.writes), args)
