"""Turns a prototxt's text into a validated Net: its layers in order, the shape of every blob, and its losses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...errors import InputError
from .block import PrototxtBlock
from .inputs import InputBlob, PixelTransform, declared_inputs, layer_inputs
from .net_warnings import ignored_setting_warnings, unused_layer_warnings
from .nodes import CaffeNode, CaffeParameter, logit_blobs, nodes_feeding_a_loss
from .raw_layer import RawLayer, format_shape
from .rules import MAX_RANK, RULES
from .selection import INPUT_TYPES, layer_type, training_layers
from .specs import BatchNormSpec, LayerSpec, LossSpec, Shape, SkippedLayerSpec, WeightSpec
from .spelling import closest_name, refuse_misspellings
from .text_format import LineError, parse

MAX_TENSOR_VALUES = 2**31 - 1  # Caffe's own limit.
MAX_PARAMETERS = 2 * 10**9
IMAGE_BLOB = 0


@dataclass(frozen=True)
class Net:
    """A Caffe network, ready to be drawn or built in PyTorch. Blob 0 is the image."""

    nodes: tuple[CaffeNode, ...]
    shapes: tuple[Shape, ...]  # By blob number, with the batch size that the file gives.
    blob_shapes: dict[str, Shape]  # By blob name.
    label_blob: int | None
    pixels: PixelTransform | None
    is_siamese: bool  # Its image is two stacked images, and its label says whether they are of the same class.
    notes: tuple[str, ...]  # What had to be assumed.
    warnings: tuple[str, ...]  # What the file asks for, but has no effect.

    @property
    def parameter_count(self) -> int:
        """The number of values in all weights. A shared weight counts once."""
        shapes = {parameter.key: parameter.weight.shape for node in self.nodes for parameter in node.parameters}
        return sum(math.prod(shape) for shape in shapes.values())

    def trainable_keys(self) -> set[str]:
        """Return the keys of the parameters that get a gradient and have a learning rate above 0."""
        nodes = nodes_feeding_a_loss(self.nodes, follow_detached=False)
        return {parameter.key for node in nodes for parameter in node.parameters if parameter.lr_mult}


def read_net(
    text: str,
    name: str,
    *,
    stages: Sequence[str] = (),
    input_shape: Shape | None = None,
    data_shape: Callable[[], Shape | None] = lambda: None,
) -> Net:
    """Parse and validate a prototxt. `name` is the file's name, for error messages.

    `input_shape` overrides the file's shape of one sample. `data_shape` returns that of the data set, and is called
    only if the file leaves the shape open.

    Raises a LineError for a problem at a known position, and a plain InputError for any other.
    """
    try:
        return _NetBuilder(PrototxtBlock(parse(text)), stages).build(input_shape, data_shape)
    except LineError as error:
        raise LineError(error.line, error.problem, error.word, file=name) from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


class _NetBuilder:
    """Goes through the layers in order, and keeps track of the blobs and the weights."""

    def __init__(self, file: PrototxtBlock, stages: Sequence[str]) -> None:
        self._file = file
        self._layers = training_layers(file, stages)
        self._kinds = [layer_type(layer) for layer in self._layers]
        refuse_misspellings(self._layers)
        self._is_siamese = "ContrastiveLoss" in self._kinds

        self._nodes: list[CaffeNode] = []
        self._shapes: list[Shape] = []
        self._blob_numbers: dict[str, int] = {}  # The latest write to each name.
        self._definition_lines: dict[str, int] = {}  # The line at which each name is first a top.
        self._weights: dict[str, WeightSpec] = {}
        self._lr_mults: dict[str, float] = {}  # Any of the layers that share a weight may set this.
        self._notes: list[str] = []

    def build(self, input_shape: Shape | None, data_shape: Callable[[], Shape | None]) -> Net:
        inputs = self._add_inputs(input_shape, data_shape)
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if kind not in INPUT_TYPES:
                self._add_layer(layer, kind)
        blob_shapes = {name: self._shapes[blob] for name, blob in self._blob_numbers.items()}

        has_loss = any(any(node.loss_weights) for node in self._nodes)
        added_label = None if has_loss else self._add_softmax_losses()
        if any(weight.filler is None for weight in self._weights.values()):
            self._notes.append("Weights that have no filler are initialised with msra, as Caffe's zeros cannot train.")

        net = Net(
            nodes=tuple(self._with_lr_mults(node) for node in self._nodes),
            shapes=tuple(self._shapes),
            blob_shapes=blob_shapes,
            label_blob=self._find_label(inputs, added_label),
            pixels=inputs[IMAGE_BLOB].pixels,
            is_siamese=self._is_siamese,
            notes=tuple(self._notes),
            warnings=(*unused_layer_warnings(self._nodes), *ignored_setting_warnings([self._file, *self._layers])),
        )
        if net.parameter_count > MAX_PARAMETERS:
            raise InputError(f"it has {net.parameter_count:,} parameters; the limit is {MAX_PARAMETERS:,}.")
        return net

    def _add_inputs(self, input_shape: Shape | None, data_shape: Callable[[], Shape | None]) -> list[InputBlob]:
        """Create a blob for each input, starting with the image, and return the inputs in that order."""
        inputs = declared_inputs(self._file)
        for layer, kind in zip(self._layers, self._kinds, strict=True):
            if kind in INPUT_TYPES:
                inputs += layer_inputs(layer)
        if not inputs:
            raise InputError("it has no input or data layer for training.")
        for blob in inputs:
            self._define_name(blob.name, blob.line)

        # An input with one value per sample is a label, so those go last.
        inputs.sort(key=lambda blob: blob.sample_shape is not None and math.prod(blob.sample_shape) == 1)
        image = inputs[IMAGE_BLOB]
        inputs[IMAGE_BLOB] = replace(image, sample_shape=input_shape or self._image_shape(image, data_shape))
        for blob in inputs:
            self._new_blob(blob.name, (image.batch, *(blob.sample_shape or ())), blob.line)
        return inputs

    def _image_shape(self, image: InputBlob, data_shape: Callable[[], Shape | None]) -> Shape:
        """Return the shape of one image. What the file leaves open comes from the data, or the database's name."""
        if image.sample_shape and image.channels_known:
            return image.sample_shape

        inferred = data_shape()
        if not inferred and image.guessed_shape:
            inferred = image.guessed_shape
            if not image.sample_shape:
                note = f"The file gives no input shape; its database's name suggests {format_shape(inferred)}."
                self._notes.append(note)
        if inferred and self._is_siamese:
            inferred = (2 * inferred[0], *inferred[1:])

        if image.sample_shape:  # Only the number of channels is open.
            return (inferred[0], *image.sample_shape[1:]) if inferred and len(inferred) == 3 else image.sample_shape
        if not inferred:
            advice = "Give an input shape, such as 3,32,32, or data that has one."
            raise LineError(image.line, f"the shape of {image.name!r} is not given. {advice}")
        return inferred

    def _find_label(self, inputs: Sequence[InputBlob], added_label: int | None) -> int | None:
        """Return the blob that receives the labels, and refuse any further input that training would need."""
        used_blobs = {blob for node in nodes_feeding_a_loss(self._nodes) for blob in node.bottoms}
        label = added_label
        for number, blob in enumerate(inputs):
            if number == IMAGE_BLOB or number not in used_blobs:
                continue
            if label is not None or math.prod(self._shapes[number][1:]) != 1:
                problem = f"input {blob.name!r} is not supported: a network can take only one image and its label."
                raise LineError(blob.line, problem)
            label = number
        return label

    def _define_name(self, top: str, line: int) -> None:
        """Record where a blob's name is defined. Only an in-place layer may write to it again."""
        if top in self._definition_lines:
            problem = (
                f"two layers write the blob {top!r} in training: this one, and the one at line "
                f"{self._definition_lines[top]}. Rename a top, or restrict one layer to the TEST phase."
            )
            raise LineError(line, problem, word=top)
        self._definition_lines[top] = line

    def _new_blob(self, name: str, shape: Shape, line: int) -> int:
        """Add a blob, which from now on is the one that `name` refers to, and return its number."""
        _check_size(shape[1:], f"blob {name!r}", line)
        self._blob_numbers[name] = len(self._shapes)
        self._shapes.append(shape)
        return self._blob_numbers[name]

    def _add_layer(self, layer: PrototxtBlock, kind: str) -> None:
        name = layer.text("name")
        top_names = layer.texts("top")
        bottoms = self._bottom_blobs(layer)
        bottom_shapes = tuple(self._shapes[blob] for blob in bottoms)
        resolved = RULES[kind](RawLayer(layer, bottom_shapes, top_count=len(top_names)))

        bottom_names = set(layer.texts("bottom"))
        for position, top in enumerate(top_names):
            if top not in bottom_names:
                self._define_name(top, layer.line_of("top", position))
        if not top_names and isinstance(resolved.spec, LossSpec):  # Caffe gives a loss its top automatically.
            top_names = [name or "loss"]
        if len(top_names) != len(resolved.top_shapes):
            problem = f"layer {name!r} names {len(top_names)} tops, but a {kind} has {len(resolved.top_shapes)}."
            raise layer.missing_error(problem)

        loss_weights = _loss_weights(layer, resolved.spec, len(top_names))
        detached_positions = _detached_positions(layer, len(bottoms))
        parameters = self._add_parameters(layer, kind, resolved.weights)
        tops = [
            self._new_blob(top, shape, layer.line) for top, shape in zip(top_names, resolved.top_shapes, strict=True)
        ]
        self._nodes.append(
            CaffeNode(
                name=name or kind,
                kind=kind,
                line=layer.line,
                spec=resolved.spec,
                bottoms=bottoms,
                tops=tuple(tops),
                parameters=parameters,
                loss_weights=loss_weights,
                detached_positions=detached_positions,
            )
        )

    def _bottom_blobs(self, layer: PrototxtBlock) -> tuple[int, ...]:
        blobs = []
        for position, bottom in enumerate(layer.texts("bottom")):
            if bottom not in self._blob_numbers:
                problem = f"layer {layer.text('name')!r} reads {bottom!r}, which no earlier layer writes in training."
                if intended := closest_name(bottom, self._definition_lines):
                    problem += f" Line {self._definition_lines[intended]} writes {intended!r}."
                raise layer.error(problem, "bottom", position)
            blobs.append(self._blob_numbers[bottom])
        return tuple(blobs)

    def _add_parameters(
        self, layer: PrototxtBlock, kind: str, weights: Sequence[WeightSpec]
    ) -> tuple[CaffeParameter, ...]:
        """Register a layer's weights. Weights with the same `param` name are shared, and must agree."""
        if self._file.has("layers"):
            names = layer.texts("param")
            lr_mults = dict(enumerate(layer.numbers("blobs_lr")))
        else:
            params = layer.blocks("param")
            names = [param.text("name") for param in params]
            lr_mults = {
                position: param.number("lr_mult", 1, minimum=0)
                for position, param in enumerate(params)
                if param.has("lr_mult")
            }
        if kind == "BatchNorm":
            # Its first three params are the running statistics. Its scale and bias always have the full learning rate.
            names = names[3:]
            lr_mults = {}

        parameters = []
        for position, weight in enumerate(weights):
            _check_size(weight.shape, f"a weight of layer {layer.text('name')!r}", layer.line)
            shared_name = names[position] if position < len(names) else ""
            key = f"shared {shared_name}" if shared_name else f"{len(self._nodes)} {position}"
            first_weight = self._weights.setdefault(key, weight)
            if first_weight.shape != weight.shape:
                problem = f"{shared_name!r} has the shape {first_weight.shape} elsewhere, but {weight.shape} here."
                raise layer.error(problem, "param", position)
            if position in lr_mults:
                first_lr_mult = self._lr_mults.setdefault(key, lr_mults[position])
                if first_lr_mult != lr_mults[position]:
                    problem = (
                        f"{shared_name!r} has lr_mult {first_lr_mult:g} elsewhere, but {lr_mults[position]:g} here."
                    )
                    raise layer.error(problem, "param", position)
            parameters.append(CaffeParameter(key, first_weight))
        return tuple(parameters)

    def _with_lr_mults(self, node: CaffeNode) -> CaffeNode:
        """Fill in a node's learning rate multipliers, which are known only once every layer has been read."""
        parameters = [
            replace(parameter, lr_mult=max(self._lr_mults.get(parameter.key, 1.0), 0)) for parameter in node.parameters
        ]
        return replace(node, parameters=tuple(parameters))

    def _add_softmax_losses(self) -> int:
        """Make a deploy file trainable by putting a loss on each of its outputs. Return the new label blob."""
        outputs = logit_blobs(self._nodes, self._shapes)
        for index, node in enumerate(self._nodes):
            if isinstance(node.spec, BatchNormSpec):  # A deploy file expects statistics from earlier training.
                self._nodes[index] = replace(node, spec=replace(node.spec, use_batch_statistics=None))

        batch = self._shapes[IMAGE_BLOB][0]
        label = self._new_blob("", (batch,), line=1)
        for logits in outputs:
            self._nodes.append(
                CaffeNode(
                    name="loss",
                    kind="SoftmaxWithLoss",
                    line=1,
                    spec=LossSpec("softmax", normalization="VALID"),
                    bottoms=(logits, label),
                    tops=(self._new_blob("", (), line=1),),
                    loss_weights=(1.0,),
                )
            )
        losses = f"a softmax loss on each of {len(outputs)} outputs" if len(outputs) > 1 else "a softmax loss"
        self._notes.append(
            f"The file has no loss, so it trains with {losses}, and any BatchNorm uses each batch's statistics."
        )
        return label


def _loss_weights(layer: PrototxtBlock, spec: LayerSpec, top_count: int) -> tuple[float, ...]:
    """Return the weight of each top in the total loss. Any layer may have these, and a loss layer's default is 1."""
    weights = tuple(layer.numbers("loss_weight"))
    if not weights and isinstance(spec, LossSpec):
        weights = (1.0,)
    if len(weights) not in (0, top_count) or (any(weights) and isinstance(spec, SkippedLayerSpec)):
        problem = f"layer {layer.text('name')!r} needs one loss_weight for each top that has a gradient."
        raise layer.error(problem, "loss_weight")
    return weights


def _detached_positions(layer: PrototxtBlock, bottom_count: int) -> tuple[int, ...]:
    flags = layer.flags("propagate_down")
    if len(flags) not in (0, bottom_count):
        problem = f"layer {layer.text('name')!r} needs one propagate_down for each bottom, or none."
        raise layer.error(problem, "propagate_down")
    return tuple(position for position, propagates in enumerate(flags) if not propagates)


def _check_size(shape: Shape, subject: str, line: int) -> None:
    if len(shape) > MAX_RANK or math.prod(shape) > MAX_TENSOR_VALUES:
        raise LineError(line, f"{subject} exceeds the limit of {MAX_TENSOR_VALUES:,} values.")
