"""A convolution of images with few channels, as a matrix product. See stem.py for the layout.

M counts output pixels, K the elements of a padded window, and N the filters. WINDOW_ROW is the number of elements in
one row of a padded window.
"""

import triton
import triton.language as tl

from ..channelwise.activations_triton import activated


@triton.jit
def copy_padded(
    X_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    n_pixels: tl.tensor,
    X_SIZES: tl.constexpr,
    X_STRIDES: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute Y[n, row, col, c] = X[n, c, row - PADDING[0], col - PADDING[1]], or 0 outside X. Y has four channels."""
    pixel = (tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE))[:, None]
    channel = tl.arange(0, 4)[None, :]
    row = pixel // PADDED_SIZE[1] % PADDED_SIZE[0] - PADDING[0]
    col = pixel % PADDED_SIZE[1] - PADDING[1]
    in_image = (pixel < n_pixels) & (row >= 0) & (row < X_SIZES[2]) & (col >= 0) & (col < X_SIZES[3])
    mask = in_image & (channel < X_SIZES[1])
    image = pixel // (PADDED_SIZE[0] * PADDED_SIZE[1])
    offsets = image * X_STRIDES[0] + channel * X_STRIDES[1] + row * X_STRIDES[2] + col * X_STRIDES[3]
    tl.store(Y_ptr + pixel * 4 + channel, tl.load(X_ptr + offsets, mask, 0.0), pixel < n_pixels)


@triton.jit
def _patches(
    X_ptr: tl.tensor,
    pixel: tl.tensor,
    n_pixels: tl.tensor,
    PADDED_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Load an M × K tile, whose rows are the windows of these output pixels."""
    image = pixel // (OUTPUT_SIZE[0] * OUTPUT_SIZE[1])
    row = pixel // OUTPUT_SIZE[1] % OUTPUT_SIZE[0]
    col = pixel % OUTPUT_SIZE[1]
    corner = (image * PADDED_SIZE[0] + row * STRIDE[0]) * (4 * PADDED_SIZE[1]) + col * (4 * STRIDE[1])
    k = tl.arange(0, BLOCK_K)
    offsets = corner[:, None] + (k // WINDOW_ROW * (4 * PADDED_SIZE[1]) + k % WINDOW_ROW)[None, :]
    ptrs = X_ptr + offsets
    return tl.load(ptrs, (pixel < n_pixels)[:, None] & (k < WINDOW_HEIGHT * WINDOW_ROW)[None, :], 0.0)


@triton.jit
def stem_convolution(
    X_ptr: tl.tensor,
    W_ptr: tl.tensor,
    B_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    n_pixels: tl.tensor,
    ACTIVATION: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
    N_FILTERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Compute Y = activation(patches(X) @ Wᵀ + B). Without B there is no activation."""
    n = tl.arange(0, BLOCK_N)[None, :]
    weight = tl.load(W_ptr + n * BLOCK_K + tl.arange(0, BLOCK_K)[:, None], n < N_FILTERS, 0.0)
    if B_ptr is not None:
        bias = tl.load(B_ptr + n, n < N_FILTERS).to(tl.float32)
    for index in tl.range(tl.program_id(0), tl.cdiv(n_pixels, BLOCK_M), tl.num_programs(0), num_stages=NUM_STAGES):
        pixel = index * BLOCK_M + tl.arange(0, BLOCK_M)
        patches = _patches(X_ptr, pixel, n_pixels, PADDED_SIZE, OUTPUT_SIZE, STRIDE, WINDOW_HEIGHT, WINDOW_ROW, BLOCK_K)
        y = tl.dot(patches, weight)
        if B_ptr is not None:
            y = activated(y + bias, ACTIVATION)
        mask = (pixel < n_pixels)[:, None] & (n < N_FILTERS)
        tl.store(Y_ptr + pixel[:, None] * N_FILTERS + n, y.to(Y_ptr.dtype.element_ty), mask)


@triton.jit
def stem_wgrad(
    X_ptr: tl.tensor,
    dY_ptr: tl.tensor,
    Partial_ptr: tl.tensor,
    n_pixels: tl.tensor,
    PADDED_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
    N_FILTERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Compute each program's part of dWᵀ = patches(X)ᵀ @ dY. Partial is [BLOCK_K, programs, BLOCK_N]."""
    n = tl.arange(0, BLOCK_N)[None, :]
    dw = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for index in tl.range(tl.program_id(0), tl.cdiv(n_pixels, BLOCK_M), tl.num_programs(0), num_stages=NUM_STAGES):
        pixel = index * BLOCK_M + tl.arange(0, BLOCK_M)
        patches = _patches(X_ptr, pixel, n_pixels, PADDED_SIZE, OUTPUT_SIZE, STRIDE, WINDOW_HEIGHT, WINDOW_ROW, BLOCK_K)
        mask = (pixel < n_pixels)[:, None] & (n < N_FILTERS)
        dw = tl.dot(tl.trans(patches), tl.load(dY_ptr + pixel[:, None] * N_FILTERS + n, mask, 0.0), dw)
    k = tl.arange(0, BLOCK_K)[:, None]
    partial_ptrs = Partial_ptr + (k * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N + n
    tl.store(partial_ptrs, dw, k < WINDOW_HEIGHT * WINDOW_ROW)


@triton.jit
def reduce_stem_wgrad(
    Partial_ptr: tl.tensor,
    dW_ptr: tl.tensor,
    n_parts: tl.tensor,
    W_STRIDES: tl.constexpr,
    WINDOW_ROW: tl.constexpr,
    N_FILTERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute dW = Partial summed over its parts. A program takes one tap of one input channel, for all filters."""
    channel = tl.program_id(0)
    row = tl.program_id(1)
    col = tl.program_id(2)
    n = tl.arange(0, BLOCK_N)
    sums = tl.zeros((128, BLOCK_N), tl.float32)
    for start in range(0, n_parts, 128):
        part = (start + tl.arange(0, 128))[:, None]
        k = row * WINDOW_ROW + col * 4 + channel
        sums += tl.load(Partial_ptr + (k * n_parts + part) * BLOCK_N + n[None, :], part < n_parts, 0.0)
    offsets = n * W_STRIDES[0] + channel * W_STRIDES[1] + row * W_STRIDES[2] + col * W_STRIDES[3]
    tl.store(dW_ptr + offsets, tl.sum(sums, 0).to(dW_ptr.dtype.element_ty), n < N_FILTERS)
