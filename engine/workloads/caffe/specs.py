"""What each Caffe layer computes, with all of its settings resolved. `rules` creates these, and `modules` runs them."""

from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
HeightWidth = tuple[int, int]
LossKind = Literal["softmax", "hinge", "sigmoid", "euclidean", "contrastive"]
PHASES = ("TRAIN", "TEST")


@dataclass(frozen=True)
class FillerSpec:
    """How a weight is initialised."""

    kind: str  # constant, gaussian, uniform, positive_unitball or bilinear.
    mean: float = 0.0
    spread: float = 0.0  # A Gaussian's standard deviation, or half of a uniform distribution's range.
    density: float = 1.0  # The share of a sparse Gaussian's values that are not zero.


@dataclass(frozen=True)
class WeightSpec:
    shape: Shape
    filler: FillerSpec | None  # None if the file gives none. Caffe would use zeros, which cannot train.


@dataclass(frozen=True)
class ConvolutionSpec:
    stride: HeightWidth
    padding: HeightWidth
    dilation: HeightWidth
    groups: int
    transposed: bool


@dataclass(frozen=True)
class PoolingSpec:
    average: bool  # If not, it takes the maximum.
    kernel: HeightWidth
    stride: HeightWidth
    padding: HeightWidth
    ceil_mode: bool
    output_size: HeightWidth


@dataclass(frozen=True)
class LocalResponseNormSpec:
    within_channel: bool  # If not, it normalises across channels.
    size: int
    alpha: float
    beta: float
    k: float


@dataclass(frozen=True)
class BatchNormSpec:
    channels: int
    use_batch_statistics: bool | None  # None means only in training mode.
    moving_average_fraction: float
    eps: float


@dataclass(frozen=True)
class DropoutSpec:
    ratio: float
    enabled: bool | None  # None means only in training mode.


@dataclass(frozen=True)
class AffineSpec:
    """A Scale or a Bias layer. Its operands are its second bottom, if it has one, and then its weights."""

    multiplies: bool  # Whether the first operand is a factor. Any other operand is added.
    axis: int


@dataclass(frozen=True)
class InnerProductSpec:
    axis: int
    transposed: bool


@dataclass(frozen=True)
class ActivationSpec:
    function: str
    constants: tuple[float, ...] = ()


@dataclass(frozen=True)
class EltwiseSpec:
    operation: str  # SUM, PROD or MAX.
    coefficients: tuple[float, ...] = ()


@dataclass(frozen=True)
class AxpySpec:
    """The layer of Squeeze-and-Excitation networks that computes a × x + y, with one `a` per sample and channel."""


@dataclass(frozen=True)
class ConcatSpec:
    axis: int


@dataclass(frozen=True)
class SliceSpec:
    axis: int
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class ReshapeSpec:
    """A Reshape, a Flatten or a Split layer."""

    sample_shape: Shape  # Without the batch dimension, because a run chooses its own batch size.
    copies: int = 1


@dataclass(frozen=True)
class ChannelShuffleSpec:
    groups: int


@dataclass(frozen=True)
class SoftmaxSpec:
    axis: int


@dataclass(frozen=True)
class LossSpec:
    kind: LossKind
    normalization: str  # What the sum is divided by: FULL, VALID, BATCH_SIZE or NONE.
    ignore_label: int | None = None
    squared: bool = False  # For a hinge loss: whether it uses the L2 norm.
    margin: float = 1.0  # For a contrastive loss.
    legacy: bool = False  # For a contrastive loss: whether the margin applies to the squared distance.

    @property
    def takes_class_labels(self) -> bool:
        return self.kind in ("softmax", "hinge")


@dataclass(frozen=True)
class SkippedLayerSpec:
    """An Accuracy or a Silence layer. Training does not depend on it, so it never runs."""


LayerSpec = (
    ConvolutionSpec
    | PoolingSpec
    | LocalResponseNormSpec
    | BatchNormSpec
    | DropoutSpec
    | AffineSpec
    | InnerProductSpec
    | ActivationSpec
    | EltwiseSpec
    | AxpySpec
    | ConcatSpec
    | SliceSpec
    | ReshapeSpec
    | ChannelShuffleSpec
    | SoftmaxSpec
    | LossSpec
    | SkippedLayerSpec
)
