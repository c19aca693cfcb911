"""Turns an operation's signature into the numbers that the cost model reads.

The *terms* are physical quantities that an operation's time grows with. A weighted sum of them is a first estimate,
which stays sensible at any size. The *features* are for the trees that correct this estimate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..tape.work import CONVOLUTIONS, FUSED_OPTIMIZERS
from .library_calls import runs_channels_last
from .reference_gpu import H200, peaks_for
from .signatures import OperationSignature, TensorLayout

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "_grouped_mm"}
_RECURRENT = {"_cudnn_rnn", "_cudnn_rnn_backward"}
# Elementwise operators that some versions of PyTorch do not tag as pointwise.
_ACTIVATIONS = {"elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "softplus", "softshrink"}
_FILLS = {"arange", "fill", "full", "full_like", "new_full", "new_ones", "new_zeros", "ones", "ones_like"}
_ZEROS = {"scalar_tensor", "zero", "zeros", "zeros_like"}
_RANDOM_FILLS = {"bernoulli", "exponential", "normal", "rand", "rand_like", "randint", "randn", "randn_like", "uniform"}
_OTHER_ELEMENTWISE = {"_to_copy", "clone", "copy", "floor_divide", "masked_fill"}
_UNTAGGED_ELEMENTWISE = _ACTIVATIONS | _FILLS | _ZEROS | _RANDOM_FILLS | _OTHER_ELEMENTWISE
# From PyTorch's MultiTensorApply.cuh.
_CHUNK_ELEMENTS = 65_536
_MAX_CHUNKS_PER_LAUNCH = 320
_MAX_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)  # By the number of lists.
_L2_BYTES = 60 * 2**20
_TILE = 128
_VECTOR_BYTES = 16  # The widest load, which the fast kernels of cuBLAS and cuDNN need.
_MAX_IMAGE_CHANNELS = 4  # Every fitted CNN has such a convolution, and cuDNN has kernels for them.
_MAX_UNSORTED_INDICES = 3072
_MAX_PERSISTENT_HIDDEN_SIZE = 128  # Up to about this size, cuDNN runs all of a layer's time steps in one kernel.
_MAX_UNSPLIT_DEPTH = 2048  # The libraries split a longer sum among several blocks.
_SM_COUNT = H200.sm_count or 1
_SCALAR = TensorLayout((), (), "float32", 4, is_aligned=True)


class CostTerms(NamedTuple):
    """Each is scaled so that it is very roughly in microseconds."""

    memory: float  # The time that its bytes take at the peak rate.
    compute: float  # Likewise for its arithmetic.
    blocks: float = 0.0  # A fixed cost for each row or tile, however small.
    sequential: float = 0.0  # Work that more SMs cannot speed up, such as one block's loop or an RNN's time steps.
    reduction: float = 0.0  # A long sum that is split among blocks, and so grows with the root of its length.
    launch: float = 1.0


@dataclass(frozen=True)
class CostInputs:
    # Three classes that the operation belongs to, from broad to narrow. Its terms have the weights of the narrowest
    # that was fitted. If the second was not fitted, the operation is unlike any that the model has seen.
    classes: tuple[str, str, str]
    terms: CostTerms
    features: tuple[float, ...]
    floor_us: float = 0.0  # It cannot be faster than this, whatever the fit says of a size that it has not seen.
    is_erratic: bool = False  # The library is several times slower for scattered shapes among its like.

    @property
    def group(self) -> str:
        """The operations of a group have the same features, and share their trees."""
        return self.classes[0]


def cost_inputs(signature: OperationSignature) -> CostInputs:
    """Return the model's inputs for one of the `library_calls`."""
    if signature.kind in CONVOLUTIONS:
        return _convolution_inputs(signature)
    if signature.kind in _PRODUCTS:
        return _product_inputs(signature)
    if signature.kind.startswith("_scaled_dot_product"):
        return _attention_inputs(signature)
    if signature.kind in FUSED_OPTIMIZERS or signature.kind.startswith(("_foreach_", "_amp_foreach_")):
        return _multi_tensor_inputs(signature)
    if signature.kind in _RECURRENT:
        return _recurrent_inputs(signature)
    return _general_inputs(signature)


def _convolution_inputs(signature: OperationSignature) -> CostInputs:
    """A convolution is treated as the matrix product that cuDNN makes of it."""
    images, weight = signature.required("input"), signature.required("weight")
    output = signature.tensor("grad_output") or signature.results[0]
    mask = signature.scalar("output_mask")
    direction = "forward" if mask is None else "input gradient" if mask[0] else "weight gradient"
    is_transposed = signature.scalar("transposed")
    if is_transposed:  # Its forward pass is a convolution's input gradient, and the other way round.
        images, output = output, images
        direction = {"forward": "input gradient", "input gradient": "forward"}.get(direction, direction)
    groups = signature.scalar("groups")
    outputs_per_group, inputs_per_group = max(weight.sizes[0] // groups, 1), weight.sizes[1]
    window = math.prod(weight.sizes[2:])
    batch = images.sizes[0]
    input_positions, output_positions = (batch * math.prod(tensor.sizes[2:]) for tensor in (images, output))
    rows, columns, depth = {
        "forward": (output_positions, outputs_per_group, inputs_per_group * window),
        "input gradient": (input_positions, inputs_per_group, outputs_per_group * window),
        "weight gradient": (outputs_per_group, inputs_per_group * window, output_positions),
    }[direction]

    style = "dense" if groups == 1 else "depthwise" if inputs_per_group == 1 else "grouped"
    channel_pairs = inputs_per_group * outputs_per_group
    if style != "depthwise":  # Tensor cores work on whole blocks of channels.
        channel_pairs = _round_up(inputs_per_group, 8) * _round_up(outputs_per_group, 32)
    peaks = peaks_for("bf16" if weight.itemsize == 2 else "fp32")
    compute_us = 2 * output_positions * window * channel_pairs * groups / peaks.convolution_flops_per_us
    memory_us = _memory_us(images.nbytes + weight.nbytes + output.nbytes)
    is_channels_last = runs_channels_last(signature)
    features = (
        ("forward", "input gradient", "weight gradient").index(direction),
        weight.itemsize,
        weight.dtype == "float16",
        len(images.sizes),
        is_transposed,
        is_channels_last,
        signature.tensor("bias") is not None,
        batch,
        groups,
        inputs_per_group,
        outputs_per_group,
        inputs_per_group / outputs_per_group,
        _alignment(images.sizes[1]),
        _alignment(output.sizes[1]),
        _alignment(inputs_per_group, outputs_per_group),
        window,
        weight.sizes[-1],
        math.prod(signature.scalar("stride")),
        max(signature.scalar("dilation")),
        images.sizes[-1],
        _alignment(input_positions // max(batch, 1)),
        output_positions / max(batch, 1),
        output_positions,
        weight.numel,
        images.nbytes / max(output.nbytes, 1),
        *_tiling_features(groups, rows, columns, depth),
        *_channel_features(inputs_per_group, outputs_per_group, weight.itemsize),
        output_positions * weight.numel,  # Direct kernels pad nothing, so their time follows the true arithmetic.
        output_positions / max(weight.numel, 1),
    )
    name = f"{style} {direction}, {8 * weight.itemsize}-bit"
    variant = "channels-last" if is_channels_last else "channels-first"
    channels = images.sizes[1], output.sizes[1]
    is_unaligned = _alignment(*channels) * weight.itemsize < _VECTOR_BYTES
    if is_unaligned:
        variant += ", unaligned"
    classes = "convolution", name, f"{name}, {variant}"
    terms = _tiled_terms(memory_us, compute_us, groups, rows, columns, depth)
    is_erratic = is_unaligned and weight.itemsize == 2 and style != "depthwise" and min(channels) > _MAX_IMAGE_CHANNELS
    return CostInputs(classes, terms, features, is_erratic=is_erratic)


def _channel_features(inputs: int, outputs: int, itemsize: int) -> tuple[float, ...]:
    """Describe how channel counts fit vector loads and tiles, by which cuDNN chooses its kernel and its padding."""
    load_bytes = [min(_alignment(count) * itemsize, _VECTOR_BYTES) for count in (inputs, outputs)]
    used_shares = [count / _round_up(max(count, 1), block) for count in (inputs, outputs) for block in (8, 32, 64)]
    return *load_bytes, min(load_bytes), max(load_bytes), *used_shares, min(inputs, outputs), max(inputs, outputs)


def _product_inputs(signature: OperationSignature) -> CostInputs:
    operands = [layout for name, layout in signature.tensors if name not in ("offs", "bias", "out")]
    left, right = operands[-2:]
    batch, rows, depth, columns = math.prod(left.sizes[:-2]), left.sizes[-2], left.sizes[-1], right.sizes[-1]
    # cuBLAS has its fast kernels only for rows that begin at multiples of 16 bytes.
    alignments = [_alignment(max(operand.strides[-2:])) if operand.is_aligned else 1 for operand in (left, right)]
    alignment = min(*alignments, _alignment(columns))
    peaks = peaks_for("bf16" if left.itemsize == 2 else "fp32")
    padded_flops = 2 * batch * _round_up(rows, 32) * _round_up(columns, 32) * _round_up(depth, 8)
    compute_us = padded_flops / peaks.product_flops_per_us
    features = (
        left.itemsize,
        batch,
        len(operands),
        left.strides[-1] == 1,
        right.strides[-1] == 1,
        left.is_dense and right.is_dense,
        *alignments,
        alignment,
        min(rows, columns),
        max(rows, columns),
        batch * rows * columns,
        *_tiling_features(batch, rows, columns, depth),
    )
    name = f"product, {8 * left.itemsize}-bit"
    classes = "product", name, f"{name}, {'unaligned' if alignment * left.itemsize < _VECTOR_BYTES else 'aligned'}"
    terms = _tiled_terms(_memory_us(signature.bytes_moved), compute_us, batch, rows, columns, depth)
    return CostInputs(
        classes, terms, features, floor_us=2 * batch * rows * columns * depth / peaks.product_flops_per_us
    )


def _tile_count(batch: int, rows: int, columns: int) -> int:
    return max(batch * math.ceil(rows / _TILE) * math.ceil(columns / _TILE), 1)


def _tiled_terms(memory_us: float, compute_us: float, batch: int, rows: int, columns: int, depth: int) -> CostTerms:
    waves = _tile_count(batch, rows, columns) / _SM_COUNT
    loop = math.ceil(waves) * min(depth, _MAX_UNSPLIT_DEPTH) / 1000
    return CostTerms(memory_us, compute_us, blocks=waves, sequential=loop, reduction=math.sqrt(depth) / 30)


def _tiling_features(batch: int, rows: int, columns: int, depth: int) -> tuple[float, ...]:
    """Describe how a matrix product divides into tiles, and the tiles into waves over the SMs."""
    tiles = _tile_count(batch, rows, columns)
    used_share_of_tiles = batch * rows * columns / (tiles * _TILE**2)
    used_share_of_waves = tiles / _round_up(tiles, _SM_COUNT)
    return rows, columns, depth, tiles, depth / tiles, used_share_of_tiles, used_share_of_waves


def _attention_inputs(signature: OperationSignature) -> CostInputs:
    query, key = signature.required("query"), signature.required("key")
    heads, queries, keys, width = math.prod(query.sizes[:-2]), query.sizes[-2], key.sizes[-2], query.sizes[-1]
    is_causal = bool(signature.scalar("is_causal"))
    padded_keys = _round_up(keys, 64)
    visited_keys = (padded_keys + 64) / 2 if is_causal else padded_keys
    compute_us = 4 * heads * _round_up(queries, 64) * visited_keys * _round_up(width, 64)
    compute_us /= peaks_for("bf16").product_flops_per_us
    features = (
        query.itemsize,
        "backward" in signature.kind,
        is_causal,
        signature.tensor("attn_bias") is not None,
        signature.scalar("dropout_p", 0) > 0,
        heads,
        queries,
        keys,
        width,
        queries / _round_up(max(queries, 1), _TILE),
        heads * math.ceil(queries / _TILE),
        len(signature.results),
    )
    waves = _tile_count(heads, queries, 1) / _SM_COUNT
    terms = CostTerms(_memory_us(signature.bytes_moved), compute_us, waves, sequential=padded_keys * width / 64**2)
    return CostInputs(("attention", signature.kind, f"{signature.kind}, {8 * query.itemsize}-bit"), terms, features)


def _recurrent_inputs(signature: OperationSignature) -> CostInputs:
    sequences = signature.required("input")
    steps, batch = sequences.sizes[:2]
    if signature.scalar("batch_first"):
        steps, batch = batch, steps
    if packed_batches := signature.scalar("batch_sizes"):
        steps, batch = len(packed_batches), packed_batches[0]
    weights = sum(layout.numel for name, layout in signature.tensors if name == "weight")
    layers, directions = signature.scalar("num_layers"), 2 if signature.scalar("bidirectional") else 1
    hidden = signature.scalar("hidden_size")
    peaks = peaks_for("bf16" if sequences.itemsize == 2 else "fp32")
    compute_us = 2 * steps * batch * weights / peaks.convolution_flops_per_us  # cuDNN uses TF32 here too.
    features = (
        sequences.itemsize,
        "backward" in signature.kind,
        signature.scalar("mode"),
        steps,
        batch,
        hidden,
        batch * hidden,
        signature.scalar("output_mask", (True,))[0],
        _alignment(hidden),
        layers,
        directions,
    )
    # cuDNN overlaps directions, and the layers of one direction in a wavefront.
    path_steps = steps * layers if directions == 2 else steps + layers - 1
    terms = CostTerms(
        memory=_memory_us(steps * weights * sequences.itemsize),
        compute=compute_us,
        blocks=steps * layers * directions,
        sequential=path_steps * hidden / 256,
        reduction=layers * directions,
    )
    style = "persistent" if hidden <= _MAX_PERSISTENT_HIDDEN_SIZE else "stepwise"
    classes = "recurrent", signature.kind, f"{signature.kind}, {8 * sequences.itemsize}-bit, {style}"
    return CostInputs(classes, terms, features)


def _multi_tensor_inputs(signature: OperationSignature) -> CostInputs:
    """Each block works through one chunk alone, so a launch of few chunks takes as long as its largest does."""
    sizes = [layout.numel for name, layout in signature.tensors if name == signature.tensors[0][0]]
    list_count = min(len(signature.tensors) // len(sizes), 4 if signature.kind in FUSED_OPTIMIZERS else 5)
    launches: list[list[int]] = [[]]  # The sizes of each one's chunks.
    tensor_count = 0
    for size in sizes:
        tensor_count += 1
        for start in range(0, size, _CHUNK_ELEMENTS):
            if len(launches[-1]) == _MAX_CHUNKS_PER_LAUNCH or tensor_count > _MAX_TENSORS_PER_LAUNCH[list_count - 1]:
                launches.append([])
                tensor_count = 1
            launches[-1].append(min(size - start, _CHUNK_ELEMENTS))
    longest = [max(chunks, default=0) / _CHUNK_ELEMENTS for chunks in launches]
    idle_shares = [1 - sum(chunks) / (_CHUNK_ELEMENTS * _MAX_CHUNKS_PER_LAUNCH) for chunks in launches]
    exposed = sum(share * idle for share, idle in zip(longest, idle_shares, strict=True))
    features = (
        list_count,
        len(sizes),
        sum(sizes),
        max(sizes),
        max((min(size, _CHUNK_ELEMENTS) for size in sizes if size % 4), default=0),  # These are not vectorized.
        len(launches),
        sum(map(len, launches)) / len(launches),
        sum(longest),
        sum(sizes) / _CHUNK_ELEMENTS / _SM_COUNT,  # From 1 on, some SMs work on two chunks at once.
        signature.tensor("found_inf") is not None,
    )
    terms = CostTerms(_memory_us(signature.bytes_moved), sum(longest), blocks=len(launches), sequential=10 * exposed)
    classes = "multi-tensor", f"multi-tensor, {list_count} lists", f"{signature.kind}, {list_count} lists"
    return CostInputs(classes, terms, features)


def _general_inputs(signature: OperationSignature) -> CostInputs:
    inputs = [layout for _, layout in signature.tensors]
    tensors = [*inputs, *signature.results] or [_SCALAR]
    largest = max(tensors, key=lambda tensor: tensor.numel)
    result = signature.results[0] if signature.results else largest
    elements = max(largest.numel, 1)
    like_largest = [tensor for tensor in tensors if tensor.sizes == largest.sizes]
    written_along = like_largest[-1].innermost_dimension  # Reading along it with a large stride is slow.
    dimensions = _dimensions_worked_along(signature, largest)
    row_length = math.prod(largest.sizes[dimension] for dimension in dimensions)
    if signature.kind.startswith("native_group_norm"):
        row_length *= largest.sizes[1] // signature.scalar("group")
    row_stride = min((largest.strides[at] for at in dimensions if largest.sizes[at] > 1), default=0)
    window = math.prod(signature.scalar("kernel_size") or ())
    index = signature.tensor("index", "indices", "target")
    index_count = index.numel if index else 0
    # PyTorch vectorizes an elementwise kernel only if all its tensors are dense and laid out alike.
    is_vectorized = all(
        tensor.is_aligned and tensor.is_dense and tensor.extents == largest.extents for tensor in tensors
    )
    features = (
        len(inputs),
        elements,
        signature.bytes_moved / elements,
        result.numel,
        result.numel / elements,
        min(tensor.numel for tensor in tensors) / elements,
        largest.itemsize,
        len({tensor.dtype for tensor in like_largest}),
        is_vectorized,
        all(tensor.is_dense for tensor in tensors),
        any(0 in tensor.strides for tensor in tensors),
        len({tensor.innermost_dimension for tensor in like_largest}),
        min(tensor.contiguous_run for tensor in like_largest),
        max(tensor.strides[written_along] for tensor in like_largest) if largest.sizes else 0,
        (*largest.sizes, 1)[written_along],
        largest.is_channels_last,
        len(largest.sizes),
        *(*largest.sizes, 1, 1)[:2],
        (1, *largest.sizes)[-1],
        math.prod(largest.sizes[2:]),
        _alignment(largest.sizes[largest.innermost_dimension] if largest.sizes else 1),
        row_length,
        elements / max(row_length, 1),
        row_stride,
        _alignment(row_length),
        window,
        math.prod(signature.scalar("stride") or ()),
        index_count,
        sorted(tensor.numel for tensor in tensors)[len(tensors) // 2] / elements,
        bool(signature.scalar("training", signature.scalar("train", signature.scalar("accumulate")))),
    )
    name = signature.kind.removesuffix("_")
    if signature.is_pointwise or name.removesuffix("_backward") in _UNTAGGED_ELEMENTWISE:
        access = "vectorized" if is_vectorized else "strided"
        classes = "elementwise", f"elementwise, {access}", f"{name}, {access}"
    else:
        classes = "general", name, f"{name}, {'channels-last' if largest.is_channels_last else 'channels-first'}"
    # A short list of an embedding's indices is worked through in order, and a long one is sorted first.
    looped = min(index_count, _MAX_UNSORTED_INDICES) * 100 if name == "embedding_dense_backward" else row_length
    terms = CostTerms(
        memory=_memory_us(signature.bytes_moved),
        compute=elements * math.sqrt(window) / 1e6,
        blocks=elements / row_length / 1e4 if row_length > 1 else len(inputs) / 10,
        sequential=looped / 1e4,
        reduction=math.sqrt(row_length) / 30,
    )
    reads_all_inputs = (signature.is_pointwise or name in _ACTIVATIONS) and not name.endswith("fill")
    floor_us = _memory_us(signature.bytes_moved - _L2_BYTES) if reads_all_inputs else 0.0
    return CostInputs(classes, terms, features, floor_us)


def _dimensions_worked_along(signature: OperationSignature, tensor: TensorLayout) -> list[int]:
    """Return the dimensions that the operation reduces, normalises or sorts along."""
    rank = len(tensor.sizes)
    if "batch_norm" in signature.kind:
        return [dimension for dimension in range(rank) if dimension != 1]
    if "group_norm" in signature.kind:
        return list(range(2, rank))
    if normalized_shape := signature.scalar("normalized_shape"):
        return list(range(rank - len(normalized_shape), rank))
    named = signature.scalar("dim")
    if named is None or named == () or rank == 0:
        is_full_reduction = bool(signature.results) and signature.results[0].numel == 1
        return list(range(rank)) if is_full_reduction else []
    return [dimension % rank for dimension in (named if isinstance(named, tuple) else (named,))]


def _memory_us(size_bytes: float) -> float:
    return size_bytes / peaks_for("fp32").bytes_per_us


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _alignment(*sizes: int) -> int:
    """Return the largest power of two, up to 64, that divides all the sizes."""
    return math.gcd(64, *sizes)
