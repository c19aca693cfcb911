"""What a layer's rule is given, and what it returns."""

from dataclasses import dataclass

from .block import PrototxtBlock
from .specs import PHASES, LayerSpec, Shape, WeightSpec


@dataclass(frozen=True)
class ResolvedLayer:
    """What a layer computes, the shapes of its tops, and its weights."""

    spec: LayerSpec
    top_shapes: tuple[Shape, ...]
    weights: tuple[WeightSpec, ...] = ()


@dataclass(frozen=True)
class RawLayer:
    """A layer as the file gives it, with the shapes of its bottoms and the checks that the rules share."""

    block: PrototxtBlock
    bottom_shapes: tuple[Shape, ...]
    top_count: int

    def settings(self, name: str) -> PrototxtBlock:
        """Return one of the layer's `..._param` blocks."""
        return self.block.block(name)

    def require(
        self, condition: bool, problem: str, settings: PrototxtBlock | None = None, setting: str | None = None
    ) -> None:
        """Raise a LineError unless the condition holds. It points at `setting`, if one setting is the cause."""
        if not condition:
            raise (settings or self.block).error(self._describe(problem), setting)

    def require_bottoms(self, count: int, *, up_to: float | None = None) -> None:
        """Check that the layer has exactly `count` bottoms, or from `count` up to `up_to`."""
        problem = "needs 1 bottom" if count == 1 else f"needs {count} bottoms"
        if up_to:
            problem += " or more"
        if len(self.bottom_shapes) < count:
            raise self.block.missing_error(self._describe(problem))
        self.require(len(self.bottom_shapes) <= (up_to or count), problem)

    def only_bottom(self) -> Shape:
        """Check that the layer has one bottom, and return its shape."""
        self.require_bottoms(1)
        return self.bottom_shapes[0]

    def image_bottom(self) -> Shape:
        """Check that the layer's one bottom is a batch of images, and return its shape."""
        shape = self.only_bottom()
        self.require(len(shape) == 4, "needs a bottom of batch×channels×height×width")
        return shape

    def axis(self, settings: PrototxtBlock, name: str = "axis", default: int = 1) -> int:
        """Read an axis of the first bottom, and return it as a non-negative index."""
        axis = settings.integer(name, default)
        rank = len(self.bottom_shapes[0])
        self.require(-rank <= axis < rank, f"has no axis {axis}", settings, name)
        return axis % rank

    def forced_training_mode(self) -> bool | None:
        """Return whether the layer's own `phase` is TRAIN, or None if it has none and follows the network's mode."""
        if not self.block.has("phase"):
            return None
        return self.block.choice("phase", PHASES) == "TRAIN"

    def _describe(self, problem: str) -> str:
        shapes = [format_shape(shape) or "a scalar" for shape in self.bottom_shapes]
        return f"layer {self.block.text('name')!r} {problem} (its bottoms: {', '.join(shapes) or 'none'})."


def format_shape(shape: Shape) -> str:
    return "×".join(map(str, shape))
