"""Reads a network's inputs: their shapes, and how Caffe would scale the pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from .block import PrototxtBlock
from .selection import INPUT_TYPES, layer_type
from .specs import Shape

# A data layer often gives no shape, but the path of its database may name a data set.
_DATA_SET_SHAPES = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}


@dataclass(frozen=True)
class PixelTransform:
    """A data layer outputs (pixel - mean) × scale, for pixels from 0 to 255."""

    scale: float
    subtracts_mean: bool


@dataclass(frozen=True)
class InputBlob:
    """A blob that comes from outside the network: an image or a label."""

    name: str
    line: int
    batch: int
    sample_shape: Shape | None  # None if the file does not give it.
    channels_known: bool = True  # If not, `sample_shape` assumes three.
    guessed_shape: Shape | None = None  # From the path of its database.
    pixels: PixelTransform | None = None


def declared_inputs(net: PrototxtBlock) -> list[InputBlob]:
    """Return the inputs that the `input:` lines at the top of a deploy file declare."""
    dims = net.integers("input_dim", minimum=1)
    names = net.texts("input")
    shapes = [shape.integers("dim", minimum=1) for shape in net.blocks("input_shape")]
    if not shapes:  # The old syntax has four `input_dim` lines for each input.
        shapes = [dims[start : start + 4] for start in range(0, len(dims), 4)]
    return _inputs_with_shapes(names, shapes, net.line)


def layer_inputs(layer: PrototxtBlock) -> list[InputBlob]:
    """Return the inputs that an input layer or a data layer provides."""
    kind = layer_type(layer)
    tops = layer.texts("top")
    if not tops:
        raise layer.missing_error(f"layer {layer.text('name')!r} names 0 tops, but an input needs one.")
    settings = layer.block(INPUT_TYPES[kind])
    transform = layer.block("transform_param")
    if kind in ("Input", "DummyData"):
        shapes = _explicit_shapes(settings)
        if len(shapes) == 1:  # A single shape applies to every top.
            shapes *= len(tops)
        return _inputs_with_shapes(tops, shapes, layer.line)

    image = _data_layer_image(tops[0], layer.line, kind, settings, transform)
    labels = [InputBlob(top, layer.line, image.batch, sample_shape=()) for top in tops[1:]]
    return [image, *labels]


def _explicit_shapes(settings: PrototxtBlock) -> list[list[int]]:
    shapes = [shape.integers("dim", minimum=1) for shape in settings.blocks("shape")]
    old_style_dims = [settings.integers(name, minimum=1) for name in ("num", "channels", "height", "width")]
    return shapes or [list(shape) for shape in zip(*old_style_dims, strict=False)]


def _data_layer_image(name: str, line: int, kind: str, settings: PrototxtBlock, transform: PrototxtBlock) -> InputBlob:
    """Infer what is possible about the images of a data layer, without opening its database."""

    def block_with(setting: str) -> PrototxtBlock:
        """Old files keep the transform's settings among the data layer's own."""
        return transform if transform.has(setting) else settings

    crop_size = block_with("crop_size").integer("crop_size", 0, minimum=0)
    means = transform.numbers("mean_value")

    def side(setting: str) -> int:
        """Return the image's height or width, or 0 if it is not given."""
        return crop_size or settings.integer(setting, 0, minimum=0) or settings.integer(f"new_{setting}", 0, minimum=0)

    height = side("height")
    width = side("width")
    is_grey = transform.flag("force_gray", False) or not settings.flag("is_color", True)
    channels = settings.integer("channels", 0, minimum=0)
    if not channels and is_grey:
        channels = 1
    elif not channels and len(means) > 1:  # There is one mean for each channel.
        channels = len(means)

    database = settings.text("source").lower()
    batch = settings.integer("batch_size", 1, minimum=1)
    pixels = None
    if kind != "HDF5Data":  # That layer applies no transform.
        subtracts_mean = bool(means) or block_with("mean_file").has("mean_file")
        pixels = PixelTransform(block_with("scale").number("scale", 1), subtracts_mean)
    return InputBlob(
        name=name,
        line=line,
        batch=batch,
        sample_shape=(channels or 3, height, width) if height and width else None,
        channels_known=bool(channels) or kind != "Data",
        guessed_shape=next((shape for data_set, shape in _DATA_SET_SHAPES.items() if data_set in database), None),
        pixels=pixels,
    )


def _inputs_with_shapes(names: Sequence[str], shapes: Sequence[list[int]], line: int) -> list[InputBlob]:
    """Pair names with shapes, which include the batch dimension. There may be fewer shapes than names."""
    inputs = []
    for index, name in enumerate(names):
        if index < len(shapes) and shapes[index]:
            batch, *sample_shape = shapes[index]
            inputs.append(InputBlob(name, line, batch, tuple(sample_shape)))
        else:
            inputs.append(InputBlob(name, line, batch=1, sample_shape=None))
    return inputs
