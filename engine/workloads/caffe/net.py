"""From a prototxt's text to a checked Net: its layers in order, every shape, and its losses."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from . import actions
from .actions import Action, Shape
from .inputs import Pixels, Source, declared_inputs, layer_inputs
from .rules import RULES, Call
from .section import Section
from .selection import INPUT_TYPES, refuse_misspellings, training_layers, type_of
from .text_format import LineError, parse
from .vocabulary import meant_by

MAX_TENSOR_VALUES = 2**31 - 1  # Caffe's own limit.
MAX_PARAMETERS = 2 * 10**9
_WARNINGS_SHOWN = 10


@dataclass(frozen=True)
class Parameter:
    key: str  # Equal for weights that are shared.
    weight: actions.Weight
    lr_mult: float = 1.0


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
    stopped: tuple[int, ...] = ()  # The positions of the bottoms that `propagate_down` gives no gradient.


@dataclass(frozen=True)
class Net:
    """Blob 0 is the image."""

    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]
    blob_shapes: dict[str, Shape]
    label: int | None
    pixels: Pixels | None
    paired: bool  # Its image is two images, and its label says whether they are of one class.
    notes: tuple[str, ...]  # What was assumed.
    warnings: tuple[str, ...]  # What the file asks for, and does not get.

    @property
    def parameter_count(self) -> int:
        shapes = {p.key: p.weight.shape for node in self.nodes for p in node.parameters}
        return sum(map(math.prod, shapes.values()))

    def trained_nodes(self) -> list[Node]:
        """Those that some loss depends on."""
        return _under_loss(self.nodes, by_gradient=False)

    def learning_keys(self) -> set[str]:
        """Those of the parameters that a gradient reaches and that may move."""
        return {p.key for node in _under_loss(self.nodes, by_gradient=True) for p in node.parameters if p.lr_mult}


def _under_loss(nodes: Sequence[Node], *, by_gradient: bool) -> list[Node]:
    needed: set[int] = set()
    found = []
    for node in reversed(nodes):
        if any(node.loss_weights) or needed.intersection(node.tops):
            needed.update(blob for at, blob in enumerate(node.bottoms) if not (by_gradient and at in node.stopped))
            found.append(node)
    return found[::-1]


def read_net(
    text: str,
    name: str,
    *,
    stages: Sequence[str] = (),
    input_shape: Shape | None = None,
    data_shape: Callable[[], Shape | None] = lambda: None,
) -> Net:
    """`input_shape` overrides the file's; `data_shape` is asked only where the file does not say.

    Raises LineError, which holds the line and the word, for a fault that has a place, and InputError for others.
    """
    try:
        return _Builder(Section(parse(text)), stages).build(input_shape, data_shape)
    except LineError as error:
        raise LineError(error.line, error.problem, error.word, name) from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


class _Builder:
    def __init__(self, net: Section, stages: Sequence[str]) -> None:
        self._net, self._layers = net, training_layers(net, stages)
        self._kinds = [type_of(layer) for layer in self._layers]
        refuse_misspellings(self._layers)
        self._paired = "ContrastiveLoss" in self._kinds
        self._shapes: list[Shape] = []
        self._blobs: dict[str, int] = {}
        self._written_at: dict[str, int] = {}  # The line at which each blob was first named as a top.
        self._nodes: list[Node] = []
        self._weights: dict[str, actions.Weight] = {}
        self._multipliers: dict[str, float] = {}  # Any one of a weight's sharers may give it.
        self._notes: list[str] = []
        self._warnings: list[str] = []

    def build(self, input_shape: Shape | None, data_shape: Callable[[], Shape | None]) -> Net:
        sources = declared_inputs(self._net)
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            sources += layer_inputs(layer) if kind in INPUT_TYPES else []
        if not sources:
            raise InputError("it has no input or data layer for training.")
        for source in sources:
            self._claim(source.name, source.line)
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
            tuple(map(self._with_multipliers, self._nodes)),
            tuple(self._shapes),
            blob_shapes,
            added_label,
            image.pixels,
            self._paired,
            tuple(self._notes),
            tuple(self._warnings),
        )
        if net.parameter_count > MAX_PARAMETERS:
            raise InputError(f"it has {net.parameter_count:,} parameters; the limit is {MAX_PARAMETERS:,}.")
        for blob in sorted({blob for node in net.trained_nodes() for blob in node.bottoms if 0 < blob < len(sources)}):
            if net.label is not None or math.prod(self._shapes[blob][1:]) != 1:
                raise LineError(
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
            raise LineError(
                source.line,
                f"the shape of {source.name!r} is not given. "
                "Give an input shape, such as 3,32,32, or data that has one.",
            )
        return found

    def _claim(self, top: str, line: int) -> None:
        if top in self._written_at:
            problem = f"two layers give the blob {top!r} in training: this one, and the one at line"
            raise LineError(line, f"{problem} {self._written_at[top]}. Rename a top, or keep one layer to TEST.", top)
        self._written_at[top] = line

    def _write(self, name: str, shape: Shape, line: int) -> int:
        _limit(shape[1:], f"blob {name!r}", line)
        self._shapes.append(shape)
        self._blobs[name] = len(self._shapes) - 1
        return self._blobs[name]

    def _add(self, layer: Section, kind: str) -> None:
        name, top_names, bottoms = layer.text("name"), layer.texts("top"), self._bottoms(layer)
        resolved = RULES[kind](Call(layer, tuple(self._shapes[blob] for blob in bottoms), len(top_names)))
        in_place = set(layer.texts("bottom"))
        for at, top in enumerate(top_names):
            if top not in in_place:
                self._claim(top, layer.line_of("top", at))
        is_loss = isinstance(resolved.action, actions.Loss)
        top_names = top_names or ([name or "loss"] if is_loss else [])
        if len(top_names) != len(resolved.tops):
            raise layer.lacking(f"layer {name!r} names {len(top_names)} tops, and a {kind} makes {len(resolved.tops)}.")
        loss_weights = tuple(layer.numbers("loss_weight") or ([1.0] if is_loss else []))
        if len(loss_weights) not in (0, len(top_names)) or (
            any(loss_weights) and resolved.action == actions.Observer()
        ):
            raise layer.error(f"layer {name!r} needs one loss_weight for each top that has a gradient.", "loss_weight")
        if len(passing := layer.flags("propagate_down")) not in (0, len(bottoms)):
            raise layer.error(f"layer {name!r} needs one propagate_down for each bottom, or none.", "propagate_down")
        stopped = tuple(at for at, passes in enumerate(passing) if not passes)
        parameters = self._parameters(layer, kind, resolved.weights)
        tops = tuple(self._write(top, shape, layer.line) for top, shape in zip(top_names, resolved.tops, strict=True))
        self._nodes.append(
            Node(name or kind, kind, layer.line, resolved.action, bottoms, tops, parameters, loss_weights, stopped)
        )

    def _bottoms(self, layer: Section) -> tuple[int, ...]:
        for at, bottom in enumerate(layer.texts("bottom")):
            if bottom not in self._blobs:
                meant = meant_by(bottom, self._written_at)
                hint = f" Line {self._written_at[meant]} writes {meant!r}." if meant else ""
                problem = f"layer {layer.text('name')!r} reads {bottom!r}, which no earlier layer writes in training."
                raise layer.error(problem + hint, "bottom", at)
        return tuple(self._blobs[bottom] for bottom in layer.texts("bottom"))

    def _parameters(self, layer: Section, kind: str, weights: Sequence[actions.Weight]) -> tuple[Parameter, ...]:
        if self._net.has("layers"):
            names, multipliers = layer.texts("param"), dict(enumerate(layer.numbers("blobs_lr")))
        else:
            specs = layer.sections("param")
            names = [spec.text("name") for spec in specs]
            multipliers = {at: spec.number("lr_mult", 1, 0) for at, spec in enumerate(specs) if spec.has("lr_mult")}
        if kind == "BatchNorm":  # Its first three are statistics, and its scale and bias always have the full rate.
            names, multipliers = names[3:], {}
        parameters = []
        for at, weight in enumerate(weights):
            _limit(weight.shape, f"a weight of layer {layer.text('name')!r}", layer.line)
            key = f"shared {names[at]}" if at < len(names) and names[at] else f"{len(self._nodes)} {at}"
            if (owned := self._weights.setdefault(key, weight)).shape != weight.shape:
                problem = f"{names[at]!r} has the shape {owned.shape} elsewhere, and {weight.shape} here."
                raise layer.error(problem, "param", at)
            if at in multipliers and self._multipliers.setdefault(key, multipliers[at]) != multipliers[at]:
                problem = (
                    f"{names[at]!r} has lr_mult {self._multipliers[key]:g} elsewhere, and {multipliers[at]:g} here."
                )
                raise layer.error(problem, "param", at)
            parameters.append(Parameter(key, owned))
        return tuple(parameters)

    def _with_multipliers(self, node: Node) -> Node:
        settled = (replace(p, lr_mult=max(self._multipliers.get(p.key, 1.0), 0)) for p in node.parameters)
        return replace(node, parameters=tuple(settled)) if node.parameters else node

    def _outputs(self) -> list[int]:
        """The blobs that nothing reads and that can be class scores. A softmax stands for its bottom."""
        real = [node for node in self._nodes if not isinstance(node.action, actions.Observer | actions.Loss)]
        silenced = [node for node in self._nodes if node.kind == "Silence"]
        read = {blob for node in (*real, *silenced) for blob in node.bottoms}
        ends = [(node, top) for node in real for top in node.tops if top not in read]
        softmaxes = [node.bottoms[0] for node, _ in ends if node.kind == "Softmax"]
        others = [top for node, top in ends if node.kind != "Softmax"]

        def classes(blob: int) -> int:
            shape = self._shapes[blob]
            return shape[1] if len(shape) >= 2 and math.prod(shape[2:]) == 1 else 0

        if not any(map(classes, (*softmaxes, *others))) or not all(map(classes, softmaxes)):
            raise InputError(
                "it has no loss, and does not end in one score for each class. A loss for each pixel is not "
                "supported, so end it with global pooling or an InnerProduct layer."
            )
        # Labels must fit every head, so a narrow one beside a softmax, such as a box's four numbers, is not scores.
        fewest = min(map(classes, softmaxes), default=min(2, max(map(classes, others), default=2)))
        return [*(blob for blob in others if classes(blob) >= fewest), *softmaxes]

    def _make_trainable(self) -> int:
        """A deploy file has no loss. Put one on each output, in its softmax's place. Gives the label."""
        outputs = self._outputs()
        self._nodes = [
            replace(node, action=replace(node.action, training=None))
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
        losses = "a softmax loss" + (f" on each of {len(outputs)} outputs" if len(outputs) > 1 else "")
        self._notes.append(
            f"The file has no loss, so it trains with {losses}, and any BatchNorm uses each batch's statistics."
        )
        return label

    def _note_the_rest(self) -> None:
        if any(weight.filler is None for weight in self._weights.values()):
            self._notes.append("Weights that have no filler start as msra, since Caffe's zeros could not train.")
        trained = {id(node) for node in _under_loss(self._nodes, by_gradient=False)}
        if idle := [node for node in self._nodes if node.parameters and id(node) not in trained]:
            self._warn([node.line for node in idle], f"no loss depends on layer {idle[0].name!r}, so it does not run")
        lines: dict[str, list[int]] = defaultdict(list)
        for section in (self._net, *self._layers):
            for field in (field for inner in section.with_inner() for field in inner.unknown()):
                lines[f"the unknown setting {field.name!r} is ignored"].append(field.line)
            for field in section.unused():
                lines[f"{field.name} is ignored in a layer of this type"].append(field.line)
        for problem, found in list(lines.items())[:_WARNINGS_SHOWN]:
            self._warn(found, problem)
        if len(lines) > _WARNINGS_SHOWN:
            self._warnings.append(f"Warning: {len(lines) - _WARNINGS_SHOWN} more unknown settings are ignored.")

    def _warn(self, lines: Sequence[int], problem: str) -> None:
        more = f" (and {len(lines) - 1} more like it)" if len(lines) > 1 else ""
        self._warnings.append(f"Warning: line {min(lines)}: {problem}{more}.")


def _limit(shape: Shape, subject: str, line: int) -> None:
    if len(shape) > 32 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise LineError(line, f"{subject} is beyond the limit of {MAX_TENSOR_VALUES:,} values.")
