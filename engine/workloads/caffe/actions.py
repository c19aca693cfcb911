"""What Caffe's layers do, with every setting resolved. `rules` makes these, and `modules` runs them."""

from dataclasses import dataclass

Shape = tuple[int, ...]
Pair = tuple[int, int]
PHASES = ("TRAIN", "TEST")


@dataclass(frozen=True)
class Filler:
    kind: str = "constant"
    centre: float = 0.0
    spread: float = 0.0  # A Gaussian's deviation, or half a uniform's range.
    keep: float = 1.0  # The share of a sparse Gaussian's weights that are not zero.


@dataclass(frozen=True)
class Weight:
    shape: Shape
    filler: Filler | None  # None: the file gives none, and Caffe's zeros could not train.


@dataclass(frozen=True)
class Convolution:
    stride: Pair
    pad: Pair
    dilation: Pair
    groups: int
    transposed: bool


@dataclass(frozen=True)
class Pooling:
    average: bool
    kernel: Pair
    stride: Pair
    pad: Pair
    round_up: bool
    output: Pair


@dataclass(frozen=True)
class LocalResponse:
    within_channel: bool
    size: int
    alpha: float
    beta: float
    k: float


@dataclass(frozen=True)
class BatchNorm:
    channels: int
    training: bool | None  # Whether it uses the batch's statistics. None: while the network trains.
    fraction: float
    eps: float


@dataclass(frozen=True)
class Dropout:
    ratio: float
    training: bool | None  # Whether it drops anything. None: while the network trains.


@dataclass(frozen=True)
class Affine:
    """Scale and Bias. The factor, then the term, come from a second bottom or from weights."""

    scales: bool
    axis: int


@dataclass(frozen=True)
class InnerProduct:
    axis: int
    transposed: bool


@dataclass(frozen=True)
class Pointwise:
    function: str
    constants: tuple[float, ...] = ()


@dataclass(frozen=True)
class Combine:
    operation: str  # SUM, PROD, MAX or AXPY.
    coefficients: tuple[float, ...] = ()


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Slice:
    axis: int
    sizes: Shape


@dataclass(frozen=True)
class Reshape:
    sample_shape: Shape  # All but the batch, which a run chooses for itself.
    copies: int = 1


@dataclass(frozen=True)
class Shuffle:
    groups: int


@dataclass(frozen=True)
class Softmax:
    axis: int


@dataclass(frozen=True)
class Loss:
    function: str
    normalization: str = "BATCH_SIZE"
    ignore_label: int | None = None
    margin: float = 1.0


@dataclass(frozen=True)
class Observer:
    """Accuracy and Silence, which training does not depend on."""


Action = (
    Convolution | Pooling | LocalResponse | BatchNorm | Dropout | Affine | InnerProduct | Pointwise
    | Combine | Concat | Slice | Reshape | Shuffle | Softmax | Loss | Observer
)  # fmt: skip
