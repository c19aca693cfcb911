"""Fuses a tape: compiles its forward and backward passes with Inductor, and records the result as a new tape."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ...activity import logger
from ...capture.origins import OriginTracker, attributed_by
from ...capture.recorder import record_once, run_extern_kernel
from ...device.hardware import is_device_failure
from ...device.torch_private import Operator, TritonKernel, compile_graph, intercepting_inductor, running_source_nodes
from ...errors import UnavailableError, type_and_message
from ...kernels import availability, registry
from ...kernels.flow import Flow
from ...kernels.rule import apply_rules
from ...tape.tape import ExternKernel, Origin, Tape
from ..own_kernels import with_faster_library_calls
from ..pass_order import MixedPassesError, require_same_passes, with_forward_first
from . import graph_rewrites
from .allocations import allocate_late
from .block_templates import fuse_by_blocks
from .convolution_layouts import choose_convolution_layouts
from .convolutions_1d import keep_channels_last, rewrite_1d_convolutions
from .fx_graph import trace_graph
from .graph_kernels import hide_marked_nodes, use_own_kernels
from .group_norm import decompose_group_norm_backward
from .inductor_options import options_for
from .normalised_biases import drop_normalised_biases
from .opaque_ops import unwrap_opaque_ops
from .process_state import compiling
from .random_order import pin_draws
from .recorded_layouts import pin_layouts
from .selections import protect_selections
from .stages import CompiledStage, Stages

# A fused kernel is attributed to its node that matches the earliest of these patterns.
_NAMING_PRIORITY = [
    re.compile("norm|softmax"),
    re.compile("pool|loss"),
    re.compile("relu|threshold|gelu|tanh|sigmoid"),
    re.compile("cat|add|sum"),
]
_PHASES = ("forward", "loss", "backward")


def fuse(tape: Tape, model: nn.Module) -> Tape:
    """Return the fused tape. The step really runs. Raises UnavailableError if this device or this torch cannot fuse."""
    _require_fusable_device(tape.device)
    try:
        fused = _fuse_repeated_blocks(tape, model) or _fuse_whole(tape, model)
    except UnavailableError:
        raise
    except Exception as error:  # Inductor and Triton fail in many ways, and none of them need end the run.
        if is_device_failure(error):
            raise
        raise UnavailableError(_describe_failure(error)) from error
    return replace(fused, layers=tape.layers, unfused=tape, exact=tape, rewrites=("fuse",))


def _require_fusable_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise UnavailableError("on a CPU, Inductor's C++ kernels cannot be recorded")
    availability.require_triton(device)


def _fuse_repeated_blocks(tape: Tape, model: nn.Module) -> Tape | None:
    try:
        if fused := fuse_by_blocks(tape, partial(_fuse_whole, model=model)):
            require_same_passes(fused, tape)
    except Exception as error:  # Whatever went wrong, the whole tape may still compile.
        if is_device_failure(error):
            raise
        logger.debug("Compiling every block, because %s.", error)
        return None
    return fused


def _fuse_whole(tape: Tape, model: nn.Module) -> Tape:
    try:
        return _compile_and_record(tape, model)
    except MixedPassesError as error:
        logger.debug("Compiling each pass by itself, because %s.", error)
        return _compile_and_record(tape, model, passes_apart=True)


def _compile_and_record(tape: Tape, model: nn.Module, *, passes_apart: bool = False) -> Tape:
    stages = Stages(with_faster_library_calls(tape), passes_apart=passes_apart)
    with compiling():
        stages.compile_and_run(partial(_compile_stage, model, tape.device))
    with intercepting_inductor(_record_launch):
        recording = record_once(stages.run, model, (), tape.device, generators=tape.generators)
        flow = Flow(unwrap_opaque_ops(recording.tape))
    if recording.graph_breaks:
        raise UnavailableError(f"Inductor's code cannot be replayed: {recording.graph_breaks[0].cause}")
    if availability.supports_device(tape.device):
        apply_rules(registry.AFTER_INDUCTOR, flow, correct_bugs=True)
    failures = tuple(
        f"{len(stage.operations)} operations from {stage.operations[0].origin} on, where {_describe_failure(error)}"
        for stage, error in stages.failures
    )
    return replace(allocate_late(with_forward_first(flow.as_tape(), tape)), unfused_parts=failures)


def _describe_failure(error: Exception) -> str:
    return f"Inductor failed with {type_and_message(error)}"


def _compile_stage(model: nn.Module, device: torch.device, function: Callable[[], list[Tensor]]) -> CompiledStage:
    tracker = OriginTracker(model)
    with tracker.following():
        traced = trace_graph(function, tracker, device)
    graph = traced.module.graph
    made_2d = rewrite_1d_convolutions(graph, traced.origins)
    graph_rewrites.attend_without_copies(graph, traced.origins, device)
    protect_selections(graph, traced.origins, device)
    choose_convolution_layouts(graph, traced.origins, device)
    keep_channels_last(graph, traced.origins, made_2d)
    if availability.supports_device(device):
        drop_normalised_biases(graph, traced.origins)
        use_own_kernels(graph, traced.origins, device)
    else:
        hide_marked_nodes(graph, traced.origins, device)
    decompose_group_norm_backward(graph)
    graph_rewrites.read_back_from_concatenations(graph)
    graph_rewrites.sum_into_small_tables(graph, traced.origins)
    graph_rewrites.scatter_into_sums(graph, traced.origins)
    graph_rewrites.scatter_in_fp32(graph, traced.origins)
    graph_rewrites.cast_once(graph)
    pin_draws(graph)
    pin_layouts(graph, traced.origins)
    traced.module.recompile()
    unfusable = {node.name for node in graph.nodes if _is_view_or_own_kernel(node.target)}
    with torch.no_grad():
        compiled = compile_graph(traced.module, traced.inputs, options_for(graph))

    find_origin = partial(_running_origin, traced.origins, unfusable)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), attributed_by(find_origin):
            return list(compiled(*inputs))

    return CompiledStage(run, traced.inputs)


def _is_view_or_own_kernel(target: object) -> bool:
    return isinstance(target, Operator) and (target.is_view or target.namespace == "lanework")


def _running_origin(origins: dict[str, Origin], unfusable: Container[str], fused: bool) -> Origin | None:
    """Return the origin of the launch that Inductor's code is making.

    Inductor's comment above a launch lists its source nodes. That includes forward nodes whose results it only reads
    and, if it stores a result for one of Lanework's kernels, that later call and the views that the call takes.
    """

    def rank(name: str) -> tuple[bool, int, int]:
        could_be_in_launch = not (fused and name in unfusable)
        return could_be_in_launch, _PHASES.index(origins[name].phase), _naming_priority(name) if fused else 0

    names = [name for name in running_source_nodes() if name in origins]
    return origins[max(reversed(names), key=rank)] if names else None


def _naming_priority(name: str) -> int:
    matches = (index for index, pattern in enumerate(_NAMING_PRIORITY) if pattern.search(name))
    return -next(matches, len(_NAMING_PRIORITY))


def _record_launch(kernel: TritonKernel, args: tuple[object, ...]) -> None:
    run_extern_kernel(ExternKernel("fused", kernel.launch, kernel.parameters, kernel.writes), args)
