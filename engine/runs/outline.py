"""What is known of a network after one step on the CPU: enough to draw its graph before it is run."""

from .run import Layer, OperationNode, Record, Shape


class Outline(Record):
    input_shapes: tuple[Shape, ...]
    layers: tuple[Layer, ...]
    operations: tuple[OperationNode, ...]
