"""Two sets of SMs, as CUDA green contexts, and streams that keep to them."""

from functools import cache
from typing import Any

import torch

from ..device.cuda_driver import Driver
from ..errors import UnavailableError

_PURPOSE = "partition this GPU's SMs"


def partition_sizes(device: torch.device, share: float) -> tuple[int, int]:
    """The SMs for lane 0, and for all other lanes. The driver rounds to groups of 2 to 8."""
    (first, _), (rest, _) = _partitions(device.index, share)
    return first, rest


def partitioned_stream(device: torch.device, share: float, lane: int) -> torch.cuda.Stream:
    return _stream(device.index, share, lane)


# Contexts and streams last as long as the process: a captured graph may refer to them at any time.
@cache
def _stream(index: int, share: float, lane: int) -> torch.cuda.Stream:
    driver = Driver(_PURPOSE)
    _, context = _partitions(index, share)[min(lane, 1)]
    (stream,) = driver.call("cuGreenCtxStreamCreate", context, driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    return torch.cuda.ExternalStream(int(stream), index)


@cache
def _partitions(index: int, share: float) -> list[tuple[int, Any]]:
    driver = Driver(_PURPOSE)
    (device,) = driver.call("cuDeviceGet", index)
    (whole,) = driver.call("cuDeviceGetDevResource", device, driver.api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    groups, _, rest = driver.call("cuDevSmResourceSplitByCount", 1, whole, 0, round(share * whole.sm.smCount))
    if not rest.sm.smCount:
        raise UnavailableError(f"a share of {share:g} leaves none of the {whole.sm.smCount} SMs for the other lanes")
    partitions = []
    for resource in (groups[0], rest):
        (description,) = driver.call("cuDevResourceGenerateDesc", [resource], 1)
        flags = driver.api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        partitions.append((resource.sm.smCount, *driver.call("cuGreenCtxCreate", description, device, flags)))
    return partitions
