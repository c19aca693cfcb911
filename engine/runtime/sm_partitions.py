"""Splits a GPU's SMs into two CUDA green contexts: one for lane 0, and one for all other lanes.

The contexts and their streams are never destroyed, because a captured graph may refer to them at any time.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..device.cuda_driver import Driver
from ..errors import UnavailableError

_PURPOSE = "partition this GPU's SMs"


@dataclass(frozen=True)
class _SmPartition:
    sm_count: int
    green_context: Any


def partition_sizes(device: torch.device, share: float) -> tuple[int, int]:
    """Return the number of SMs for lane 0, and for the other lanes. The driver rounds to groups of 2 to 8."""
    first, rest = _partitions(device.index, share)
    return first.sm_count, rest.sm_count


@cache
def partitioned_stream(device: torch.device, share: float, lane: int) -> torch.cuda.Stream:
    """Return the lane's stream, whose kernels run only on its partition. Lane 0's has `share` of the SMs."""
    driver = Driver(_PURPOSE)
    first, rest = _partitions(device.index, share)
    partition = first if lane == 0 else rest
    flags = driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING
    priority = 0
    (stream,) = driver.call("cuGreenCtxStreamCreate", partition.green_context, flags, priority)
    return torch.cuda.ExternalStream(int(stream), device.index)


@cache
def _partitions(device_index: int, share: float) -> tuple[_SmPartition, _SmPartition]:
    driver = Driver(_PURPOSE)
    (device,) = driver.call("cuDeviceGet", device_index)
    (all_sms,) = driver.call("cuDeviceGetDevResource", device, driver.api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    sm_count = all_sms.sm.smCount
    # Split off one group, with no flags, of at least this share.
    groups, _, rest = driver.call("cuDevSmResourceSplitByCount", 1, all_sms, 0, round(share * sm_count))
    if not rest.sm.smCount:
        raise UnavailableError(f"a share of {share:g} leaves none of the {sm_count} SMs for the other streams")

    def partition_of(resource: Any) -> _SmPartition:
        (description,) = driver.call("cuDevResourceGenerateDesc", [resource], 1)
        flags = driver.api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        (context,) = driver.call("cuGreenCtxCreate", description, device, flags)
        return _SmPartition(resource.sm.smCount, context)

    return partition_of(groups[0]), partition_of(rest)
