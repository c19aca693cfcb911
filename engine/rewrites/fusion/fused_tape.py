"""The step with its passes compiled by Inductor, and its recording. Inductor never sees the optimizer."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...capture.origins import OriginTracker, attributed_by
from ...capture.recorder import record_once, run_extern_kernel
from ...capture.step import Pass, Step
from ...device.hardware import is_out_of_memory
from ...device.torch_private import Operator, TritonKernel, compile_graph, intercepting_inductor, running_source_nodes
from ...errors import UnavailableError, first_line
from ...kernels import registry
from ...kernels.availability import covers, require_triton
from ...kernels.flow import Flow
from ...kernels.precompile import precompile
from ...kernels.rule import apply_rules
from ...tape.tape import ExternKernel, Origin, Tape
from . import graph_rewrites
from .allocations import allocate_late
from .fx_graph import PassGraph, graph_of
from .graph_kernels import use_own_kernels
from .random_order import pin_draws
from .withheld import with_withheld_operations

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


def record_fused(step: Step, unfused: Tape, fragments: int) -> Tape:
    """The step really runs. Raises UnavailableError if this device or this torch cannot fuse it."""
    if step.device.type != "cuda":
        raise UnavailableError("on a CPU, Inductor's C++ kernels cannot be recorded")
    routines = (op for op in unfused.operations if isinstance(op.operator, ExternKernel))
    if hidden := next((op for op in routines if op.origin.phase not in step.beside_passes), None):
        raise UnavailableError(f"Inductor would not see {hidden.label}")
    try:
        return replace(
            _record(step, fragments), layers=unfused.layers, unfused=unfused, exact=unfused, rewrites=("fuse",)
        )
    except UnavailableError:
        raise
    except Exception as error:  # Inductor and Triton fail in many ways, and none of them need end the run.
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        raise UnavailableError(f"Inductor failed with {type(error).__name__}: {first_line(error)}") from error


def _record(step: Step, fragments: int) -> Tape:
    require_triton(step.device)
    tracker = OriginTracker(step.model)
    with tracker.following():
        graphs = [graph_of(one, tracker, step.device) for one in step.passes(fragments)]
    run = partial(step.run, fragments, [_compiled(graph) for graph in graphs])
    run()  # Each kernel tunes itself on its first launch.
    with intercepting_inductor(_launch):
        recording = record_once(run, step.model, step.inputs, step.device, generators=step.generators)
        flow = Flow(with_withheld_operations(recording.tape))
    if recording.graph_breaks:
        raise UnavailableError(f"Inductor's code cannot be replayed: {recording.graph_breaks[0].cause}")
    apply_rules(registry.AFTER_INDUCTOR if covers(step.device) else (), flow, correct_faults=True)
    precompile(tape := flow.as_tape())
    return allocate_late(tape)


def _compiled(graph: PassGraph) -> Pass:
    if covers(device := graph.inputs[0].device):
        use_own_kernels(graph.module.graph, graph.origins, device)
    graph_rewrites.read_back_from_concatenations(graph.module.graph)
    graph_rewrites.sum_into_small_tables(graph.module.graph, graph.origins)
    graph_rewrites.scatter_into_sums(graph.module.graph, graph.origins)
    graph_rewrites.cast_once(graph.module.graph)
    pin_draws(graph.module.graph)
    graph.module.recompile()
    unfusable = {node.name for node in graph.module.graph.nodes if _is_view_or_own(node.target)}
    with torch.no_grad():
        function = compile_graph(graph.module, graph.inputs, _OPTIONS)

    def run(instead: Mapping[int, Tensor] | None = None) -> Sequence[Tensor | None]:
        inputs = [instead.get(one.data_ptr(), one) for one in graph.inputs] if instead else graph.inputs
        with torch.no_grad(), attributed_by(partial(_origin, graph.origins, unfusable)):
            return list(function(*inputs))

    return run


def _is_view_or_own(target: object) -> bool:
    return isinstance(target, Operator) and (target.is_view or target.namespace == "lanework")


def _origin(origins: dict[str, Origin], unfusable: Container[str], fused: bool) -> Origin | None:
    """Inductor notes above each launch which nodes it came from, forward ones that it only reads included.

    If a result is stored for a later call of Lanework's own, it notes that call too, and the views that the call takes.
    """

    def rank(name: str) -> tuple[bool, int, int]:
        return not (fused and name in unfusable), _PHASES.index(origins[name].phase), _telling(name) if fused else 0

    names = [name for name in running_source_nodes() if name in origins]
    return origins[max(reversed(names), key=rank)] if names else None


def _telling(name: str) -> int:
    return next((-rank for rank, pattern in enumerate(_TELLING) if pattern.search(name)), -len(_TELLING))


def _launch(kernel: TritonKernel, args: tuple[object, ...]) -> None:
    run_extern_kernel(ExternKernel("fused", kernel.launch, kernel.parameters, kernel.writes), args)
