"""A network's inputs: their shapes, and how Caffe would have scaled the pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from .actions import Shape
from .section import Section
from .selection import type_of

_SETTINGS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
    "HDF5Data": "hdf5_data_param",
    "MemoryData": "memory_data_param",
    "DummyData": "dummy_data_param",
    "Input": "input_param",
}
_WELL_KNOWN = {"mnist": (1, 28, 28), "cifar": (3, 32, 32)}


@dataclass(frozen=True)
class Pixels:
    """A data layer gives (pixel - mean) × scale, for pixels from 0 to 255."""

    scale: float
    centred: bool


@dataclass(frozen=True)
class Source:
    name: str
    line: int
    batch: int
    sample_shape: Shape | None  # None: the file does not say.
    channels_known: bool = True
    guessed_shape: Shape | None = None  # From the name of its database.
    pixels: Pixels | None = None


def declared_inputs(net: Section) -> list[Source]:
    """The `input:` lines at the top of a deploy file."""
    dims, names = net.integers("input_dim", 1), net.texts("input")
    shapes = [shape.integers("dim", 1) for shape in net.sections("input_shape")]
    return _with_shapes(names, shapes or [dims[at : at + 4] for at in range(0, len(dims), 4)], net.line)


def layer_inputs(layer: Section) -> list[Source]:
    kind, tops = type_of(layer), layer.texts("top")
    if not tops:
        raise layer.lacking(f"layer {layer.text('name')!r} names 0 tops, and an input needs one.")
    settings, transform = layer.section(_SETTINGS[kind]), layer.section("transform_param")
    if kind in ("Input", "DummyData"):
        shapes = [shape.integers("dim", 1) for shape in settings.sections("shape")]
        old = zip(*(settings.integers(name, 1) for name in ("num", "channels", "height", "width")), strict=False)
        shapes = shapes or [list(shape) for shape in old]
        return _with_shapes(tops, shapes * len(tops) if len(shapes) == 1 else shapes, layer.line)

    def either(name: str) -> Section:  # Old files keep the transform among the data's settings.
        return transform if transform.has(name) else settings

    crop, means = either("crop_size").integer("crop_size", 0, 0), transform.numbers("mean_value")
    size = [
        crop or settings.integer(name, 0, 0) or settings.integer(f"new_{name}", 0, 0) for name in ("height", "width")
    ]
    grey = transform.flag("force_gray", False) or not settings.flag("is_color", True)
    channels = settings.integer("channels", 0, 0) or (1 if grey else len(means) if len(means) > 1 else 0)
    database = settings.text("source").lower()
    batch = settings.integer("batch_size", 1, 1)
    centred = bool(means) or either("mean_file").has("mean_file")
    image = Source(
        name=tops[0],
        line=layer.line,
        batch=batch,
        sample_shape=(channels or 3, *size) if all(size) else None,
        channels_known=bool(channels) or kind != "Data",
        guessed_shape=next((shape for word, shape in _WELL_KNOWN.items() if word in database), None),
        pixels=None if kind == "HDF5Data" else Pixels(either("scale").number("scale", 1), centred),
    )
    return [image, *(Source(top, layer.line, batch, ()) for top in tops[1:])]


def _with_shapes(names: Sequence[str], shapes: Sequence[list[int]], line: int) -> list[Source]:
    padded = [*shapes, *[[]] * len(names)]
    return [
        Source(name, line, shape[0] if shape else 1, tuple(shape[1:]) if shape else None)
        for name, shape in zip(names, padded, strict=False)
    ]
