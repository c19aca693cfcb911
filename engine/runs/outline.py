"""A network's structure, found by one step on the CPU."""

from .run import Layer, OperationNode, Record, Shape


class Outline(Record):
    """Enough about a network to draw its graph before it has been run."""

    input_shapes: tuple[Shape, ...]
    layers: tuple[Layer, ...]
    operations: tuple[OperationNode, ...]
