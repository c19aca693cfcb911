"""Merge linear layers that read the same input, such as attention's query, key and value, or a gated unit's two.

    forward     [q k v] = x · [Wq; Wk; Wv]ᵀ          the readers of q, k and v get column slices
    backward    g = [dq dk dv]
                dx = g · [Wq; Wk; Wv]                in place of three products and two adds
                [dWq; dWk; dWv] = gᵀ · x             and one sum for the three biases

Only layers under autocast are merged. Their weights are cast in each step anyway, so stacking them costs nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch

from ...tape.tape import Operation, View
from ...tape.work import flops
from ..flow import Flow, Position
from ..layouts import ALIGNMENT, is_upcast
from ..optimizers.casts import is_weight_cast
from ..rule import KernelRule, aten_call
from .operations import is_row_major, new_row_major, product_call, product_operands, transposed
from .summed_terms import are_summed, drop_term

_aten = torch.ops.aten
_MAX_FLOPS = 20 * 10**9  # A larger product fills an H100 by itself.
_MAX_SIBLINGS = 4
# In operations. Merging distant layers, such as each decoder block's projection of the encoder's output, would keep
# all their gradients in memory until the last one exists.
_MAX_GAP = 40
# With the pointwise operators and attention, these lay out their results for a column slice as for a whole matrix.
_SLICE_READERS = {"_to_copy", "clone", "cat", "mm", "addmm", "bmm", "mean", "sum"}


@dataclass(frozen=True)
class _Linear:
    """A linear layer's operations on the tape."""

    product: Position
    source: View
    weight: View
    bias: View | None
    result: View
    casts: tuple[Position, ...]  # Of the weight and the bias.
    other_weight_user: Position | None  # In a training step, the product for the input's gradient.

    @property
    def width(self) -> int:
        return self.weight.sizes[0]


def _merge_siblings(flow: Flow, position: Position) -> None:
    layers = _find_siblings(flow, position)
    if len(layers) < 2:
        return
    starts = list(accumulate((layer.width for layer in layers), initial=0))
    width = starts.pop()
    members = [member for layer in layers for member in (*layer.casts, layer.product)]
    can_slice = all(_can_read_slice(flow, layer, start, width) for layer, start in zip(layers, starts, strict=True))
    if can_slice and flow.can_move(members, position):
        weights = _merge_forward(flow, layers, starts, width)
        _merge_backward(flow, layers, starts, weights)


def _find_siblings(flow: Flow, position: Position) -> list[_Linear]:
    """Return this linear layer, and those soon after it in the same pass that have the same input."""
    first = _as_linear(flow, position)
    if not first:
        return []
    layers = [first]
    for reader in flow.readers(first.source, position):
        if len(layers) == _MAX_SIBLINGS or reader[0] - layers[-1].product[0] > _MAX_GAP:
            break
        layer = _as_linear(flow, reader)
        if layer and layer.source == first.source and _in_one_pass(flow, [position, reader]):
            layers.append(layer)
    return layers


def _as_linear(flow: Flow, position: Position) -> _Linear | None:
    operands = product_operands(flow, position)
    if not operands or not 0 < flops(flow[position]) <= _MAX_FLOPS:
        return None
    bias, source, weight = operands[0], operands[1], transposed(operands[2])
    if not is_row_major(weight) or any(size % ALIGNMENT for size in weight.sizes):
        return None
    casts = []
    for parameter in filter(None, (weight, bias)):
        cast, *readers = flow.users(parameter)
        if flow.writers(parameter) != [cast] or not flow.kind(cast) or not is_weight_cast(flow, flow[cast]):
            return None
        is_shared = readers[0] != position or len(readers) > (2 if parameter is weight else 1)
        if is_shared or not flow.fills_buffer(parameter) or flow.outlives_step(parameter):
            return None
        casts.append(cast)
    other_user = next(iter(flow.users(weight)[2:]), None)
    if other_user and flow.kind(other_user) != "mm":
        return None
    return _Linear(position, source, weight, bias, flow.result(position), tuple(casts), other_user)


def _in_one_pass(flow: Flow, positions: Sequence[Position]) -> bool:
    return len({(flow[position].origin.phase, flow[position].origin.fragment) for position in positions}) == 1


def _can_read_slice(flow: Flow, layer: _Linear, start: int, width: int) -> bool:
    """Return whether all readers of the layer's result can take it as some of a wider matrix's columns."""
    if flow.outlives_step(layer.result) or flow.writers(layer.result) != [layer.product]:
        return False
    for reader in flow.readers(layer.result, layer.product):
        operation, kind = flow[reader], flow.kind(reader)
        if not kind or not (kind in _SLICE_READERS or "scaled_dot_product" in kind or _is_plain_pointwise(operation)):
            return False
        views = (view for view in operation.views() if view.buffer == layer.result.buffer)
        if not all(view.dtype == layer.result.dtype and _keeps_to_rows(view, layer, start, width) for view in views):
            return False
    return True


def _is_plain_pointwise(operation: Operation) -> bool:
    """A random operator draws in memory order."""
    return torch.Tag.pointwise in operation.tags and torch.Tag.nondeterministic_seeded not in operation.tags


def _keeps_to_rows(view: View, layer: _Linear, start: int, width: int) -> bool:
    """Return whether each dimension of the view either steps over whole rows, or stays within one."""
    inner = [
        (size, step) for size, step in zip(view.sizes, view.strides, strict=True) if size > 1 and step % layer.width
    ]
    last_column = view.offset % layer.width + sum((size - 1) * step for size, step in inner)
    return last_column < layer.width and all(start % step == 0 and width % step == 0 for _, step in inner)


def _as_column_slice(view: View, *, old_width: int, whole: View, start: int) -> View:
    """Return where a view of a matrix lies, once that matrix has become the columns of `whole` from `start` on."""
    width = whole.sizes[1]
    strides = tuple(step if step % old_width else step // old_width * width for step in view.strides)
    row, column = divmod(view.offset, old_width)
    return replace(view, buffer=whole.buffer, offset=row * width + start + column, strides=strides)


def _moved(view: View, *, buffer: int, offset: int) -> View:
    return replace(view, buffer=buffer, offset=view.offset + offset)


def _merge_forward(flow: Flow, layers: Sequence[_Linear], starts: Sequence[int], width: int) -> View:
    """Replace the products with one, and return the stacked weights."""
    first = layers[0]
    origin, dtype = flow[first.product].origin, first.result.dtype
    rows, depth = first.source.sizes
    weights = new_row_major(flow, (width, depth), dtype)
    result = new_row_major(flow, (rows, width), dtype)
    operations = [flow[cast] for layer in layers for cast in layer.casts]
    operations.append(aten_call(_aten.cat.default, [[layer.weight for layer in layers]], weights, origin))
    biases = None
    if any(layer.bias for layer in layers):
        parts = [layer.bias or new_row_major(flow, (layer.width,), dtype) for layer in layers]
        for layer, part in zip(layers, parts, strict=True):
            if not layer.bias:
                zeros = aten_call(_aten.zeros.default, [[layer.width]], part, origin, dtype=dtype, device=flow.device)
                operations.append(zeros)
        biases = new_row_major(flow, (width,), dtype)
        operations.append(aten_call(_aten.cat.default, [parts], biases, origin))
    operations.append(product_call(biases, first.source, transposed(weights), result, origin))

    for layer, start in zip(layers, starts, strict=True):
        for member in (*layer.casts, layer.product):
            flow.remove(member)
        as_slice = partial(_as_column_slice, old_width=layer.width, whole=result, start=start)
        flow.remap(layer.result, as_slice, after=layer.product)
        flow.remap(layer.weight, partial(_moved, buffer=weights.buffer, offset=start * depth), after=layer.product)
    flow.put(first.product, *operations)
    return weights


def _merge_backward(flow: Flow, layers: Sequence[_Linear], starts: Sequence[int], weights: View) -> None:
    """Merge the input gradients if they are only added up, and then the weight and bias gradients that can wait."""
    products = []
    for layer, start in zip(layers, starts, strict=True):
        product = layer.other_weight_user
        operands = product and product_operands(flow, product)
        if not product or not operands or operands[2] != weights.narrow(0, start, layer.width):
            return
        products.append(product)
    gradients: list[View] = [flow[product].args[0] for product in products]
    *earlier, last = sorted(products)
    if not _in_one_pass(flow, products) or not are_summed(flow, [*earlier, last]):
        return
    if any(gradient.sizes[0] != layers[0].source.sizes[0] for gradient in gradients):
        return
    if not all(map(partial(flow.unchanged, stop=last), gradients, products)):
        return

    source, origin, dtype = layers[0].source, flow[last].origin, weights.dtype
    width, depth = weights.sizes
    joined = new_row_major(flow, (source.sizes[0], width), dtype)
    operations = [
        aten_call(_aten.cat.default, [gradients, 1], joined, origin),
        product_call(None, joined, weights, flow.result(last), origin),
    ]

    def is_weight_gradient(position: Position, gradient: View) -> bool:
        return product_operands(flow, position) == (None, transposed(gradient), source)

    def is_bias_gradient(position: Position, gradient: View) -> bool:
        return (
            flow.kind(position) == "sum" and flow[position].args == (gradient, [0], True) and not flow[position].kwargs
        )

    weight_gradients = product_call(None, transposed(joined), source, new_row_major(flow, weights.sizes, dtype), origin)
    bias_gradients = aten_call(_aten.sum.dim_IntList, [joined, [0]], new_row_major(flow, (width,), dtype), origin)
    for merged, matches, row_length in (
        (weight_gradients, is_weight_gradient, depth),
        (bias_gradients, is_bias_gradient, 1),
    ):
        found = map(partial(_find_parameter_gradient, flow, matches), gradients)
        offsets = {member: start * row_length for member, start in zip(found, starts, strict=True) if member}
        operations += _absorb_gradients(flow, merged, offsets, last)
    for product in earlier:
        drop_term(flow, product)
    flow.put(last, *operations)


def _find_parameter_gradient(flow: Flow, matches: Callable[[Position, View], bool], gradient: View) -> Position | None:
    """Find the first matching user of `gradient`, if its result never changes."""
    found = next((user for user in flow.users(gradient) if matches(user, gradient)), None)
    return found if found and flow.writers(flow.result(found)) == [found] else None


def _absorb_gradients(flow: Flow, merged: Operation, offsets: dict[Position, int], to: Position) -> list[Operation]:
    """Remove the operations whose results lie at these offsets in `merged`'s, and return what goes at `to` instead.

    That is `merged`, and the casts to fp32 that came before `to`. It is nothing if any other reader did.
    """
    readers = (reader for position in offsets for reader in flow.readers(flow.result(position), position))
    early = sorted(reader for reader in readers if reader < to)
    if len(offsets) < 2 or not all(is_upcast(flow[reader]) for reader in early):
        return []
    if not flow.can_move([*offsets, *early], to):
        return []
    for position, offset in offsets.items():
        result = flow.result(position)
        flow.remove(position)
        flow.remap(result, partial(_moved, buffer=merged.allocates[0], offset=offset), after=position)
    operations = [merged, *(flow[cast] for cast in early)]
    for cast in early:
        flow.remove(cast)
    return operations


RULE = KernelRule({"mm", "addmm"}, _merge_siblings)
