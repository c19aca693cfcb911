"""Give each convolution its tensors in the memory format that cuDNN runs it in.

PyTorch copies any other argument inside the operator, where nothing can be fused with the copy, and does so again for
each of the two gradients. Tensor cores need channels-last, so cuDNN also transposes channels-first tensors.

    recorded     conv ─ GroupNorm ─ SiLU ─ conv ─ view ─ mm         GroupNorm's result is always channels-first
    ①            ●──────●───────────●──────●                        these buffers become channels-last
    ②                                        └ clone ─ view         a reader that needs the recorded layout gets a copy
    ③            clone ┘                                            so does a convolution, if ① did not reach its tensor

This only edits the layouts that the nodes' values describe. The kernel rules match on those, and `pin_layouts` then
holds Inductor to them.
"""

import operator
from collections import defaultdict
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from ...device.tf32 import convolution_uses_tf32
from ...device.torch_private import suggested_memory_format
from ...kernels.flow import Flow
from ...kernels.layouts import DTYPES_16_BIT
from ...tape.tape import Operation, Origin, View
from ...tape.work import CONVOLUTIONS
from .graph_as_tape import GraphAsTape, is_inplace_view, is_view
from .graph_rewrites import insert_before
from .selections import KEEP_UNFUSED

_aten = torch.ops.aten
# With the pointwise operators, the parts of the names of those that work on images in either layout.
_IMAGE_OPERATORS = ("batch_norm", "group_norm", "pool2d", "upsample", "pad", "hardswish", "hardsigmoid", "hardtanh")
_COPIES = {"_to_copy", "clone", "cat"}


def choose_convolution_layouts(graph: fx.Graph, origins: dict[str, Origin], device: torch.device) -> None:
    """Edit the graph as the module's docstring shows, and add the new nodes' origins to `origins`."""
    if not any(node.target in (_aten.convolution.default, _aten.convolution_backward.default) for node in graph.nodes):
        return
    described = GraphAsTape(graph, origins, device)
    if _move_to_channels_last(graph, origins, described):
        described = GraphAsTape(graph, origins, device)
    _copy_other_arguments(graph, origins, described)


def uses_tensor_cores(dtype: torch.dtype) -> bool:
    return dtype in DTYPES_16_BIT or (dtype == torch.float32 and convolution_uses_tf32())


def _memory_format(convolution: Operation) -> torch.memory_format:
    """Return the format to run a convolution in. Unless channels-last is faster, it is the one that PyTorch chooses."""
    images, weight = convolution.argument("input"), convolution.argument("weight")
    if len(weight.sizes) == 3:  # PyTorch makes a 1-D convolution's input contiguous.
        return torch.contiguous_format
    if len(images.sizes) == 4 and images.sizes[2:] == (1, 1):
        # cuDNN lays out the weight's gradient like these images, where Inductor expects the weight's layout.
        is_backward = convolution.kind == "convolution_backward"
        return torch.contiguous_format if is_backward else suggested_memory_format(_meta(weight))
    if uses_tensor_cores(images.dtype) and (_has_two_formats(images) or _has_two_formats(weight)):
        return torch.channels_last
    images_format = suggested_memory_format(_meta(images))
    return suggested_memory_format(_meta(weight)) if images_format == torch.contiguous_format else images_format


def _move_to_channels_last(graph: fx.Graph, origins: dict[str, Origin], described: GraphAsTape) -> bool:
    """Do ① and ②, and return whether any buffer moved."""
    flow = Flow(described.tape)
    aliases: dict[int, list[fx.Node]] = defaultdict(list)  # By buffer. The first node allocated it.
    for node, view in described.views.items():
        aliases[view.buffer].append(node)
    order = {node: index for index, node in enumerate(graph.nodes)}

    has_moved = False
    for whole in _connected_to_convolutions(described, flow, aliases):
        nodes = aliases[whole.buffer]
        bound_readers = _readers_bound_to_layout(nodes, described)
        last_write = order[described.nodes[flow.writers(whole)[-1][0]]]
        can_read_copies = all(
            last_write < order[reader] and _meta(described.views[source]).is_contiguous()
            for reader, source in bound_readers
        )
        if not can_read_copies or any(map(is_inplace_view, nodes)):
            continue
        describe_as_channels_last(nodes[0])
        for reader, source in bound_readers:
            _read_copy(graph, origins, reader, source, torch.contiguous_format)
        has_moved = True
    return has_moved


def _connected_to_convolutions(described: GraphAsTape, flow: Flow, aliases: dict[int, list[fx.Node]]) -> list[View]:
    """Return the channels-first temporaries that reach a channels-last convolution through operators on images."""
    candidates: dict[int, View] = {}
    for buffer, nodes in aliases.items():
        whole = described.views[nodes[0]]
        # An operator that stays PyTorch's gives the recorded layout only if its inputs have theirs.
        is_fixed = flow.outlives_step(whole) or any(
            described.nodes[user[0]].meta.get(KEEP_UNFUSED) for user in flow.users(whole)
        )
        if _has_two_formats(whole) and _meta(whole).is_contiguous() and not is_fixed:
            candidates[buffer] = whole

    links: nx.Graph[int] = nx.Graph()
    seeds: set[int] = set()
    for operation in described.tape.operations:
        views = [view for view in (*operation.views(), *operation.results) if view and view.buffer in candidates]
        buffers = [view.buffer for view in views if _is_slice_of(view, candidates[view.buffer])]
        if operation.kind in CONVOLUTIONS and _memory_format(operation) == torch.channels_last:
            seeds.update(buffers)
        elif _works_in_either_layout(operation):
            nx.add_path(links, buffers)
    reached = seeds.union(*(group for group in nx.connected_components(links) if not seeds.isdisjoint(group)))
    return [candidates[buffer] for buffer in sorted(reached)]


def _works_in_either_layout(operation: Operation) -> bool:
    if torch.Tag.pointwise in operation.tags or operation.kind in _COPIES:
        return True
    return any(part in operation.kind for part in _IMAGE_OPERATORS)


def _readers_bound_to_layout(aliases: list[fx.Node], described: GraphAsTape) -> list[tuple[fx.Node, fx.Node]]:
    """Return the nodes that need a buffer's recorded layout, each with the alias of the buffer that it reads.

    They are the views that a channels-last tensor does not have, and the random operators, which draw in memory order.
    """
    moved = {aliases[0]: _meta(described.views[aliases[0]]).contiguous(memory_format=torch.channels_last)}
    bound = []
    for source in aliases:
        for reader in source.users if source in moved else ():
            if torch.Tag.nondeterministic_seeded in getattr(reader.target, "tags", ()):
                bound.append((reader, source))
            elif is_view(reader):
                try:
                    moved[reader] = reader.target(moved[source], *reader.args[1:], **reader.kwargs)  # type: ignore[operator]
                except RuntimeError:
                    bound.append((reader, source))
            elif described.views.get(reader) == described.views[source]:  # It works in place.
                moved[reader] = moved[source]
    return bound


def describe_as_channels_last(node: fx.Node) -> None:
    value = node.meta["val"] = _empty_like(node.meta["val"], torch.channels_last)
    if node.target == operator.getitem:
        producer, index = node.args
        assert isinstance(producer, fx.Node)
        producer.meta["val"] = [value if place == index else old for place, old in enumerate(producer.meta["val"])]
    elif "memory_format" in node.kwargs:
        node.update_kwarg("memory_format", torch.channels_last)


def _copy_other_arguments(graph: fx.Graph, origins: dict[str, Origin], described: GraphAsTape) -> None:  # ③
    flow = Flow(described.tape)
    copies: dict[object, fx.Node] = {}  # The forward and backward passes share them.
    for index, (node, operation) in enumerate(zip(described.nodes, described.tape.operations, strict=True)):
        if flow.kind((index,)) not in CONVOLUTIONS:
            continue
        memory_format = _memory_format(operation)
        for source in node.all_input_nodes:
            view = described.views[source]
            if len(view.sizes) < 3 or _meta(view).is_contiguous(memory_format=memory_format):
                continue
            key = view, flow.last_writer(view, (index,)), memory_format
            if key in copies:
                node.replace_input_with(source, copies[key])
            else:
                copies[key] = _read_copy(graph, origins, node, source, memory_format)


def _read_copy(
    graph: fx.Graph, origins: dict[str, Origin], reader: fx.Node, source: fx.Node, memory_format: torch.memory_format
) -> fx.Node:
    """Make a node read a copy of `source`, and return the copy."""
    copy = insert_before(graph, origins, reader, _aten.clone.default, source, memory_format=memory_format)
    copy.meta["val"] = _empty_like(source.meta["val"], memory_format)
    reader.replace_input_with(source, copy)
    return copy


def _has_two_formats(view: View) -> bool:
    """Return whether the view is 4-D, and would be stored differently channels-first and channels-last."""
    return len(view.sizes) == 4 and view.count > 0 and view.sizes[1] > 1 and view.sizes[2] * view.sizes[3] > 1


def _is_slice_of(view: View, whole: View) -> bool:
    if len(view.sizes) != len(whole.sizes):
        return False
    dimensions = zip(view.sizes, view.strides, whole.strides, strict=True)
    return all(size == 1 or stride == whole_stride for size, stride, whole_stride in dimensions)


def _meta(view: View) -> Tensor:
    return torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device="meta")


def _empty_like(value: Tensor, memory_format: torch.memory_format) -> Any:
    return torch.empty_like(value, memory_format=memory_format)
