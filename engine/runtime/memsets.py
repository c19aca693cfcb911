"""Kernels in place of a captured graph's memsets.

cuDNN and cuBLAS clear a few bytes before many of their kernels. In a graph such a memset has no priority, and
its lane waits several times as long for it as for a kernel.

    kernel ──▶ memset ──▶ kernel     becomes     kernel ──▶ memset_words ──▶ kernel
"""

import ctypes
from functools import cache
from typing import Any

import torch

from ..device.cuda_driver import Driver
from ..errors import UnavailableError

_THREADS, _MOST_BLOCKS, _WORD_BYTES = 256, 1024, 4
_OLDEST_BINDINGS = 13_000  # Older ones have other signatures for a graph's edges.
# In PTX, since a graph's node needs a bare function with known parameters. A timeline knows it by "memset".
SOURCE = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry memset_words(.param .u64 start, .param .u64 count, .param .u32 word) {
    .reg .b32 %value, %block, %blocks, %thread, %threads;
    .reg .b64 %start, %count, %index, %stride, %address;
    .reg .pred %done;
    ld.param.u64 %start, [start];
    ld.param.u64 %count, [count];
    ld.param.u32 %value, [word];
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    mad.lo.u32 %thread, %block, %threads, %thread;
    cvt.u64.u32 %index, %thread;
    mul.wide.u32 %stride, %blocks, %threads;
next:
    setp.ge.u64 %done, %index, %count;
    @%done ret;
    mad.lo.u64 %address, %index, 4, %start;
    st.u32 [%address], %value;
    add.u64 %index, %index, %stride;
    bra next;
}
\0"""


def replace_memsets(graph: torch.cuda.CUDAGraph, priority: int) -> int:
    """Gives how many it replaced. The graph must be kept, and its device the current one."""
    if not (loaded := _loaded(torch.cuda.current_device())):
        return 0
    driver, function = loaded
    raw, replaced = driver.api.CUgraph(graph.raw_cuda_graph()), 0
    urgency = driver.api.CUkernelNodeAttrValue()
    urgency.priority = priority
    for node in _listed(driver, "cuGraphGetNodes", raw):
        if driver.call("cuGraphNodeGetType", node) != [driver.api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET]:
            continue
        if not (launch := _launch_for(driver, function, *driver.call("cuGraphMemsetNodeGetParams", node))):
            continue
        before = _listed(driver, "cuGraphNodeGetDependencies", node)
        (kernel,) = driver.call("cuGraphAddKernelNode", raw, before, len(before), launch)
        attribute = driver.api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY
        driver.call("cuGraphKernelNodeSetAttribute", kernel, attribute, urgency)
        for after in _listed(driver, "cuGraphNodeGetDependentNodes", node):
            driver.call("cuGraphAddDependencies", raw, [kernel], [after], None, 1)
        driver.call("cuGraphDestroyNode", node)
        replaced += 1
    return replaced


def as_word(value: int, element_bytes: int) -> int:
    """The 32 bits that repeat such an element: 0xAB of one byte gives 0xABABABAB."""
    return int.from_bytes(
        value.to_bytes(_WORD_BYTES, "little")[:element_bytes] * (_WORD_BYTES // element_bytes), "little"
    )


def _launch_for(driver: Driver, function: Any, memset: Any) -> Any | None:
    """None unless it fills whole words in one row."""
    start, (words, rest) = int(memset.dst), divmod(memset.width * memset.elementSize, _WORD_BYTES)
    if memset.height != 1 or rest or start % _WORD_BYTES or not words:
        return None
    launch = driver.api.CUDA_KERNEL_NODE_PARAMS()
    launch.func = function
    launch.gridDimX, launch.blockDimX = min(-(-words // _THREADS), _MOST_BLOCKS), _THREADS
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
    values = start, words, as_word(memset.value, memset.elementSize)
    launch.kernelParams = values, (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint32)
    return launch


def _listed(driver: Driver, function: str, of: Any) -> list[Any]:
    """The driver says how many nodes there are, and only then which."""
    count = driver.call(function, of)[-1]
    return list(driver.call(function, of, count)[0]) if count else []


@cache
def _loaded(device_index: int) -> tuple[Driver, Any] | None:
    """None where the memsets must stay. The module lasts as long as the process, as any graph may use it."""
    try:
        driver = Driver("replace a graph's memsets")
        if driver.api.CUDA_VERSION < _OLDEST_BINDINGS:
            return None
        (module,) = driver.call("cuModuleLoadData", SOURCE)
        (function,) = driver.call("cuModuleGetFunction", module, b"memset_words")
        return driver, function
    except UnavailableError:
        return None
