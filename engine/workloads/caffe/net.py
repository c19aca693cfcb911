"""From a prototxt's text to a checked Net: its layers in order, every shape, and its losses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from . import actions
from .actions import Action, Shape
from .inputs import Pixels, Source, declared_inputs, layer_inputs
from .rules import RULES, Call
from .section import Section
from .selection import INPUT_TYPES, training_layers, type_of
from .text_format import at_line, parse

MAX_TENSOR_VALUES = 2**31 - 1  # Caffe's own limit.
MAX_PARAMETERS = 2 * 10**9
_WARNINGS_SHOWN = 10


@dataclass(frozen=True)
class Parameter:
    key: str  # Equal for weights that are shared.
    weight: actions.Weight
    lr_mult: float


@dataclass(frozen=True)
class Node:
    """A layer. Blobs are numbered anew at each write, so that in-place layers need no special case."""

    name: str
    kind: str
    line: int
    action: Action
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    parameters: tuple[Parameter, ...] = ()
    loss_weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Net:
    """Blob 0 is the image."""

    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]
    blob_shapes: dict[str, Shape]
    label: int | None
    pixels: Pixels | None
    paired: bool  # Its image is two images, and its label says whether they are of one class.
    notes: tuple[str, ...]

    @property
    def parameter_count(self) -> int:
        shapes = {p.key: p.weight.shape for node in self.nodes for p in node.parameters}
        return sum(map(math.prod, shapes.values()))

    def trained_nodes(self) -> list[Node]:
        """Those that some loss depends on."""
        needed: set[int] = set()
        nodes = []
        for node in reversed(self.nodes):
            if any(node.loss_weights) or needed.intersection(node.tops):
                needed.update(node.bottoms)
                nodes.append(node)
        return nodes[::-1]


def read_net(
    text: str,
    name: str,
    *,
    stages: Sequence[str] = (),
    input_shape: Shape | None = None,
    data_shape: Callable[[], Shape | None] = lambda: None,
) -> Net:
    """`input_shape` overrides the file's; `data_shape` is asked only where the file does not say."""
    try:
        return _Builder(Section(parse(text)), stages).build(input_shape, data_shape)
    except InputError as error:
        raise InputError(f"{name}{',' if str(error).startswith('line') else ':'} {error}") from error


class _Builder:
    def __init__(self, net: Section, stages: Sequence[str]) -> None:
        net.ignore("name", "force_backward", "debug_info")
        self._net, self._layers = net, training_layers(net, stages)
        self._kinds = [type_of(layer) for layer in self._layers]
        self._paired = "ContrastiveLoss" in self._kinds
        self._shapes: list[Shape] = []
        self._blobs: dict[str, int] = {}
        self._nodes: list[Node] = []
        self._shared: dict[str, Parameter] = {}
        self._notes: list[str] = []

    def build(self, input_shape: Shape | None, data_shape: Callable[[], Shape | None]) -> Net:
        sources = declared_inputs(self._net)
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            layer.ignore("name", "phase")
            sources += layer_inputs(layer) if kind in INPUT_TYPES else []
        if not sources:
            raise InputError("it has no input or data layer for training.")
        sources.sort(key=lambda source: source.sample_shape is not None and math.prod(source.sample_shape) == 1)
        image = replace(sources[0], sample_shape=input_shape or self._image_shape(sources[0], data_shape))
        for source in (image, *sources[1:]):
            self._write(source.name, (image.batch, *(source.sample_shape or ())), source.line)
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if kind not in INPUT_TYPES:
                self._add(layer, kind)
        blob_shapes = {name: self._shapes[blob] for name, blob in self._blobs.items()}
        added_label = None if any(any(node.loss_weights) for node in self._nodes) else self._make_trainable()
        self._note_the_rest()
        net = Net(
            tuple(self._nodes),
            tuple(self._shapes),
            blob_shapes,
            added_label,
            image.pixels,
            self._paired,
            tuple(self._notes),
        )
        if net.parameter_count > MAX_PARAMETERS:
            raise InputError(f"it has {net.parameter_count:,} parameters; the limit is {MAX_PARAMETERS:,}.")
        for blob in sorted({blob for node in net.trained_nodes() for blob in node.bottoms if 0 < blob < len(sources)}):
            if net.label is not None or math.prod(self._shapes[blob][1:]) != 1:
                raise at_line(
                    sources[blob].line,
                    f"input {sources[blob].name!r} is neither the one image nor its label.",
                )
            net = replace(net, label=blob)
        return net

    def _image_shape(self, source: Source, data_shape: Callable[[], Shape | None]) -> Shape:
        if source.sample_shape and source.channels_known:
            return source.sample_shape
        found = data_shape()
        if not found and (found := source.guessed_shape) and not source.sample_shape:
            self._notes.append(
                f"The file gives no input shape; its database's name suggests {'×'.join(map(str, found))}."
            )
        if found and self._paired:
            found = (2 * found[0], *found[1:])
        if source.sample_shape:
            return (found[0], *source.sample_shape[1:]) if found and len(found) == 3 else source.sample_shape
        if not found:
            raise at_line(
                source.line,
                f"the shape of {source.name!r} is not given. "
                "Give an input shape, such as 3,32,32, or data that has one.",
            )
        return found

    def _write(self, name: str, shape: Shape, line: int) -> int:
        _limit(shape[1:], f"blob {name!r}", line)
        self._shapes.append(shape)
        self._blobs[name] = len(self._shapes) - 1
        return self._blobs[name]

    def _add(self, layer: Section, kind: str) -> None:
        name, top_names = layer.text("name"), layer.texts("top")
        for bottom in layer.texts("bottom"):
            if bottom not in self._blobs:
                raise layer.error(f"layer {name!r} reads {bottom!r}, which no earlier layer writes in training.")
        bottoms = tuple(self._blobs[bottom] for bottom in layer.texts("bottom"))
        resolved = RULES[kind](Call(layer, tuple(self._shapes[blob] for blob in bottoms), len(top_names)))
        is_loss = isinstance(resolved.action, actions.Loss)
        top_names = top_names or ([name or "loss"] if is_loss else [])
        if len(top_names) != len(resolved.tops):
            raise layer.error(f"layer {name!r} names {len(top_names)} tops, and a {kind} makes {len(resolved.tops)}.")
        loss_weights = tuple(layer.numbers("loss_weight") or ([1.0] if is_loss else []))
        if len(loss_weights) not in (0, len(top_names)) or (
            any(loss_weights) and resolved.action == actions.Observer()
        ):
            raise layer.error(f"layer {name!r} needs one loss_weight for each top that has a gradient.")
        parameters = self._parameters(layer, resolved.weights)
        tops = tuple(self._write(top, shape, layer.line) for top, shape in zip(top_names, resolved.tops, strict=True))
        self._nodes.append(
            Node(name or kind, kind, layer.line, resolved.action, bottoms, tops, parameters, loss_weights)
        )

    def _parameters(self, layer: Section, weights: Sequence[actions.Weight]) -> tuple[Parameter, ...]:
        layer.ignore("weight_decay", "blob_share_mode")
        if self._net.has("layers"):
            names, multipliers = layer.texts("param"), layer.numbers("blobs_lr")
        else:
            specs = layer.sections("param")
            names, multipliers = (
                [spec.text("name") for spec in specs],
                [spec.number("lr_mult", 1, 0) for spec in specs],
            )
            for spec in specs:
                spec.ignore("decay_mult", "share_mode")
        parameters = []
        for at, weight in enumerate(weights):
            _limit(weight.shape, f"a weight of layer {layer.text('name')!r}", layer.line)
            key = f"shared {names[at]}" if at < len(names) and names[at] else f"{len(self._nodes)} {at}"
            owner = self._shared.setdefault(
                key, Parameter(key, weight, max(multipliers[at], 0) if at < len(multipliers) else 1.0)
            )
            if owner.weight.shape != weight.shape:
                raise layer.error(
                    f"{names[at]!r} has the shape {owner.weight.shape} elsewhere, and {weight.shape} here."
                )
            parameters.append(owner)
        return tuple(parameters)

    def _make_trainable(self) -> int:
        """A deploy file has no loss. Put one on each output, in its softmax's place. Gives the label."""
        real = [node for node in self._nodes if not isinstance(node.action, actions.Observer | actions.Loss)]
        read = {blob for node in real for blob in node.bottoms}
        ends = [node for node in real if node.tops and read.isdisjoint(node.tops)]
        softmaxes = [node.bottoms[0] for node in ends if node.kind == "Softmax"]
        outputs = softmaxes or [node.tops[0] for node in ends[-1:]]
        if not outputs or any(len(self._shapes[blob]) < 2 or math.prod(self._shapes[blob][2:]) > 1 for blob in outputs):
            raise InputError("it has no loss, and does not end in one score for each class. Add a loss layer.")
        self._nodes = [
            replace(node, action=replace(node.action, frozen=False))
            if isinstance(node.action, actions.BatchNorm)
            else node
            for node in self._nodes
        ]
        label = self._write("", self._shapes[0][:1], 1)
        for blob in outputs:
            loss = actions.Loss("softmax", "VALID")
            self._nodes.append(
                Node("loss", "SoftmaxWithLoss", 1, loss, (blob, label), (self._write("", (), 1),), (), (1.0,))
            )
        self._notes.append(
            "The file has no loss, so it trains with a softmax loss, and any BatchNorm uses each batch's statistics."
        )
        return label

    def _note_the_rest(self) -> None:
        if any(parameter.weight.filler is None for parameter in self._shared.values()):
            self._notes.append("Weights that have no filler start as msra, since Caffe's zeros could not train.")
        lines: dict[str, list[int]] = {}
        for field in self._net.unread():
            lines.setdefault(field.name, []).append(field.line)
        for name, found in list(lines.items())[:_WARNINGS_SHOWN]:
            more = f" (and {len(found) - 1} more like it)" if len(found) > 1 else ""
            self._notes.append(f"Warning: line {min(found)}: the unknown setting {name!r} is ignored{more}.")
        if len(lines) > _WARNINGS_SHOWN:
            self._notes.append(f"Warning: {len(lines) - _WARNINGS_SHOWN} more unknown settings are ignored.")


def _limit(shape: Shape, subject: str, line: int) -> None:
    if len(shape) > 32 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise at_line(line, f"{subject} is beyond the limit of {MAX_TENSOR_VALUES:,} values.")
