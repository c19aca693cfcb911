"""The layers of a network as the nodes of a graph, and questions about that graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from .rules import class_count
from .specs import LayerSpec, LossSpec, Shape, SkippedLayerSpec, WeightSpec


@dataclass(frozen=True)
class CaffeParameter:
    key: str  # Layers that share a weight have the same key for it.
    weight: WeightSpec
    lr_mult: float = 1.0


@dataclass(frozen=True)
class CaffeNode:
    """A layer and the blobs that it connects.

    Blobs are numbered, and every write creates a new number, so an in-place layer is not a special case.
    """

    name: str
    kind: str
    line: int
    spec: LayerSpec
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    parameters: tuple[CaffeParameter, ...] = ()
    loss_weights: tuple[float, ...] = ()  # One for each top, or none.
    detached_positions: tuple[int, ...] = ()  # Those of the bottoms to which `propagate_down` passes no gradient.


def nodes_feeding_a_loss(nodes: Sequence[CaffeNode], *, follow_detached: bool = True) -> list[CaffeNode]:
    """Return the nodes that a loss depends on, in order. Without `follow_detached`, only those that get a gradient."""
    needed_blobs: set[int] = set()
    needed_nodes = []
    for node in reversed(nodes):
        if any(node.loss_weights) or needed_blobs.intersection(node.tops):
            needed_nodes.append(node)
            for position, blob in enumerate(node.bottoms):
                if follow_detached or position not in node.detached_positions:
                    needed_blobs.add(blob)
    return needed_nodes[::-1]


def logit_blobs(nodes: Sequence[CaffeNode], shapes: Sequence[Shape]) -> list[int]:
    """Return the outputs of a network with no loss that can be logits. For a final softmax, that is its bottom."""
    computing = [node for node in nodes if not isinstance(node.spec, SkippedLayerSpec | LossSpec)]
    silencing = [node for node in nodes if node.kind == "Silence"]
    consumed = {blob for node in (*computing, *silencing) for blob in node.bottoms}
    softmax_inputs = []
    other_outputs = []
    for node in computing:
        for top in node.tops:
            if top in consumed:
                continue
            if node.kind == "Softmax":
                softmax_inputs.append(node.bottoms[0])
            else:
                other_outputs.append(top)

    softmax_classes = [class_count(shapes[blob]) for blob in softmax_inputs]
    other_classes = [class_count(shapes[blob]) for blob in other_outputs]
    if not any(softmax_classes + other_classes) or not all(softmax_classes):
        raise InputError(
            "it has no loss, and does not end in one logit for each class. A per-pixel loss is not supported, "
            "so end the network with global pooling or an InnerProduct layer."
        )
    # The labels must fit every head. So a smaller output, such as a bounding box's four numbers, does not count.
    min_classes = min(softmax_classes) if softmax_classes else min(2, max(other_classes))
    return [blob for blob in other_outputs if class_count(shapes[blob]) >= min_classes] + softmax_inputs
