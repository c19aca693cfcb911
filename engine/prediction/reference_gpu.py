"""The GPU that predictions are for, as Lanework measured it."""

from ..runs.run import Device, Peaks
from ..spec.settings import Precision

H200 = Device(
    type="cuda",
    name="NVIDIA H200",
    memory_mib=143_156,
    compute_capability=(9, 0),
    sm_count=132,
    threads_per_sm=2048,
    registers_per_sm=65_536,
    shared_bytes_per_sm=233_472,
)

# By PyTorch's defaults, fp32 convolutions use TF32 and fp32 matrix products do not.
_FP32_PEAKS = Peaks(convolution_flops_per_us=435e6, product_flops_per_us=51e6, bytes_per_us=4.17e6)
_16_BIT_PEAKS = Peaks(convolution_flops_per_us=815e6, product_flops_per_us=815e6, bytes_per_us=4.17e6)


def peaks_for(precision: Precision) -> Peaks:
    """Return the H200's peak rates."""
    return _FP32_PEAKS if precision == "fp32" else _16_BIT_PEAKS
