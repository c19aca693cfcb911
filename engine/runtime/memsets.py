"""Replaces the memset nodes of a captured CUDA graph with kernel nodes.

cuDNN and cuBLAS clear a few bytes before many of their kernels. In a graph, such a memset has no priority, and
its stream waits several times as long for it as for a kernel.

    kernel ──▶ memset ──▶ kernel     becomes     kernel ──▶ memset_words ──▶ kernel
"""

import ctypes
import math
from functools import cache
from typing import Any

import torch

from ..device.cuda_driver import Driver
from ..errors import UnavailableError

_THREADS_PER_BLOCK = 256
_MAX_BLOCKS = 1024
_WORD_BYTES = 4
_MIN_BINDINGS_VERSION = 13_000  # Before CUDA 13, the functions for a graph's edges have other signatures.
# Written in PTX, because a graph node needs a bare function with known parameters.
# Timelines recognize the kernel by the "memset" in its name.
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
    """Replace the graph's memsets with kernels of this priority, and return how many were replaced.

    The graph must have been made with `keep_graph=True`, and its device must be the current one.
    """
    loaded = _load_kernel(torch.cuda.current_device())
    if loaded is None:
        return 0
    driver, function = loaded
    raw_graph = driver.api.CUgraph(graph.raw_cuda_graph())
    priority_value = driver.api.CUkernelNodeAttrValue()
    priority_value.priority = priority
    replaced = 0
    for node in _list_nodes(driver, "cuGraphGetNodes", raw_graph):
        if driver.call("cuGraphNodeGetType", node) != [driver.api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET]:
            continue
        (memset,) = driver.call("cuGraphMemsetNodeGetParams", node)
        launch = _kernel_launch_for(driver, function, memset)
        if launch is None:
            continue
        dependencies = _list_nodes(driver, "cuGraphNodeGetDependencies", node)
        (kernel,) = driver.call("cuGraphAddKernelNode", raw_graph, dependencies, len(dependencies), launch)
        attribute = driver.api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY
        driver.call("cuGraphKernelNodeSetAttribute", kernel, attribute, priority_value)
        for dependent in _list_nodes(driver, "cuGraphNodeGetDependentNodes", node):
            driver.call("cuGraphAddDependencies", raw_graph, [kernel], [dependent], None, 1)
        driver.call("cuGraphDestroyNode", node)
        replaced += 1
    return replaced


def as_word(value: int, element_bytes: int) -> int:
    """Return an element repeated to fill 32 bits: the one-byte 0xAB gives 0xABABABAB."""
    element = value.to_bytes(_WORD_BYTES, "little")[:element_bytes]
    return int.from_bytes(element * (_WORD_BYTES // element_bytes), "little")


def _kernel_launch_for(driver: Driver, function: Any, memset: Any) -> Any | None:
    """Return the kernel node parameters that do this memset, or None unless it fills aligned words in one row."""
    start = int(memset.dst)
    words, extra_bytes = divmod(memset.width * memset.elementSize, _WORD_BYTES)
    if memset.height != 1 or extra_bytes or start % _WORD_BYTES or not words:
        return None
    launch = driver.api.CUDA_KERNEL_NODE_PARAMS()
    launch.func = function
    launch.gridDimX = min(math.ceil(words / _THREADS_PER_BLOCK), _MAX_BLOCKS)
    launch.blockDimX = _THREADS_PER_BLOCK
    launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
    values = start, words, as_word(memset.value, memset.elementSize)
    launch.kernelParams = values, (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint32)
    return launch


def _list_nodes(driver: Driver, function: str, handle: Any) -> list[Any]:
    """Return the nodes that a driver function lists. It is called twice: for their number, and then for the nodes."""
    count = driver.call(function, handle)[-1]
    return list(driver.call(function, handle, count)[0]) if count else []


@cache
def _load_kernel(device_index: int) -> tuple[Driver, Any] | None:
    """Return the driver and the kernel, or None if either is unavailable. It stays loaded, as any graph may use it."""
    try:
        driver = Driver("replace a graph's memsets")
        if driver.api.CUDA_VERSION < _MIN_BINDINGS_VERSION:
            return None
        (module,) = driver.call("cuModuleLoadData", SOURCE)
        (function,) = driver.call("cuModuleGetFunction", module, b"memset_words")
        return driver, function
    except UnavailableError:
        return None
