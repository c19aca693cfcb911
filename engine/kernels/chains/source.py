"""Writes a chain's Triton kernel. Its sizes and strides are constants in the source, so equal layers share one kernel.

Each program takes a tile of a matrix of rows × columns. A reduction along the rows needs tiles that hold whole rows. A
sum of the rows is accumulated over a loop of tiles, and each program writes a partial sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import indent

import torch

from ...tape.tape import View
from .expressions import Definition, ElementReader, Expression, Load, Space, UnfusableError
from .indexing import GridAxis, address_of

_MIN_TRANSPOSED_RUN = 8  # A load whose contiguous runs are shorter is not worth a square tile.
_HEAD = """\
def {name}({parameters}, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    COL_TILES: tl.constexpr = ({columns} + BLOCK_COLS - 1) // BLOCK_COLS
    part = tl.program_id(0) // COL_TILES
    col = (tl.program_id(0) % COL_TILES * BLOCK_COLS + tl.arange(0, BLOCK_COLS))[None, :]
"""


@dataclass(frozen=True)
class ChainKernel:
    """A generated kernel. It takes a pointer for each input and each output, and one for the partial sums."""

    name: str
    source: str
    space: Space
    holds_whole_rows: bool
    sum_count: int


@dataclass(frozen=True)
class GeneratedChain:
    """A kernel, and the tensors to call it with."""

    kernel: ChainKernel
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    totals: tuple[View, ...]  # The results that its partial sums add up to.
    load_count: int
    traffic_bytes: int  # A tensor that it loads at two indices counts twice.


def generate(definitions: Mapping[int, Definition], stored: Sequence[Definition]) -> GeneratedChain:
    """Return a kernel that stores these results, and computes every buffer that has a definition without loading it.

    Raises UnfusableError if the results do not fit one grid.
    """
    spaces = {definition.space for definition in definitions.values() if definition.space}
    if len(spaces) > 1:
        raise UnfusableError
    if spaces:
        return _KernelWriter(definitions, stored, spaces.pop()).finish()
    count = stored[0].result.count
    writer = _KernelWriter(definitions, stored, Space(rows=1, columns=count))
    if columns := _transposed_at(writer.loads):
        writer = _KernelWriter(definitions, stored, Space(rows=count // columns, columns=columns))
    return writer.finish()


def _transposed_at(loads: Sequence[Load]) -> int | None:
    """Find a load that is contiguous across the results' rows, and not along them. Return the length of those rows."""
    for load in loads:
        digits = {factor: digit for digit, factor in load.address.terms if isinstance(digit.source, GridAxis)}
        varies_within_rows = any(digit.divisor == 1 for digit in digits.values())
        if varies_within_rows and 1 in digits and min(digits[1].divisor, digits[1].size) >= _MIN_TRANSPOSED_RUN:
            return digits[1].divisor
    return None


class _KernelWriter:
    """Turns expressions into lines of code. An expression that occurs twice gets one line."""

    def __init__(self, definitions: Mapping[int, Definition], stored: Sequence[Definition], space: Space) -> None:
        self.loads: list[Load] = []
        self._space = space
        self._holds_whole_rows = any(other.space and not other.sums_rows for other in definitions.values())
        self._pointers: dict[View, str] = {}
        self._names_by_expression: dict[Expression, str] = {}
        self._names_by_code: dict[str, str] = {}
        self._load_lines: list[str] = []  # These go first, so that all loads are in flight together.
        self._lines: list[str] = []
        self._outputs: list[View] = []
        self._totals: list[View] = []
        read = ElementReader(definitions)
        for definition in stored:
            self._store(read, definition)

    def finish(self) -> GeneratedChain:
        name = "chain_reduce" if self._holds_whole_rows or self._totals else "chain_pointwise"
        parameters = [*self._pointers.values(), *(f"Y{number}_ptr" for number in range(len(self._outputs)))]
        head = _HEAD.format(name=name, parameters=", ".join([*parameters, "Partial_ptr"]), columns=self._space.columns)
        source = head + indent("\n".join(self._body()), "    ") + "\n"
        moved = (*(_footprint(load.view) for load in self.loads), *self._outputs)
        return GeneratedChain(
            kernel=ChainKernel(name, source, self._space, self._holds_whole_rows, len(self._totals)),
            inputs=tuple(self._pointers),
            outputs=tuple(self._outputs),
            totals=tuple(self._totals),
            load_count=len(self.loads),
            traffic_bytes=sum(view.count * view.dtype.itemsize for view in moved),
        )

    def _body(self) -> Iterator[str]:
        rows, columns = self._space
        if columns >= 4 and any((view.dtype, view.count) == (torch.float32, rows * columns) for view in self._outputs):
            # A thread stores four fp32 values at once. If it loaded eight, they would cross shared memory in between.
            yield "col = tl.multiple_of(col, (1, 4))"
        yield f"col_mask = col < {columns}"
        tile = [
            f"row = {'tile' if self._totals else 'part'} * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]",
            f"row_mask = row < {rows}",
            "mask = row_mask & col_mask",
            *self._load_lines,
            *self._lines,
        ]
        if not self._totals:
            yield from tile
            return
        sums = range(len(self._totals))
        yield "n_parts = tl.num_programs(0) // COL_TILES"
        yield from (f"sum{number} = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)" for number in sums)
        yield f"for tile in range(part, ({rows} + BLOCK_ROWS - 1) // BLOCK_ROWS, n_parts):"
        yield from (f"    {line}" for line in tile)
        for number in sums:
            pointer = f"Partial_ptr + ({number} * n_parts + part) * {columns} + col"
            yield f"tl.store({pointer}, tl.sum(sum{number}, 0)[None, :], col_mask)"

    def _store(self, read: ElementReader, definition: Definition) -> None:
        space, result = self._space, definition.result
        if definition.sums_rows:
            term = self._name_of(read.computed(definition, space.col))
            self._lines.append(f"sum{len(self._totals)} += tl.where(row_mask, {term}, 0.0)")
            self._totals.append(result)
            return
        if result.count == space.rows * space.columns:
            address = address_of((space.row, space.col), (space.columns, 1))
            offsets, mask = f"row * {space.columns} + col", "mask"
        elif result.count == space.rows and self._holds_whole_rows:
            address, offsets, mask = space.row, "row", "row_mask"
        else:
            raise UnfusableError
        value = self._name_of(read.computed(definition, address))
        if result.dtype == torch.bool:
            value += " != 0"
        self._lines.append(f"tl.store(Y{len(self._outputs)}_ptr + ({offsets}), {value}, {mask})")
        self._outputs.append(result)

    def _name_of(self, expression: Expression) -> str:
        if expression not in self._names_by_expression:
            if isinstance(expression, Load):
                code = self._load_code(expression)
            else:
                code = expression.template.format(*map(self._name_of, expression.operands))
            if code not in self._names_by_code:
                self._assign(expression, code)
            self._names_by_expression[expression] = self._names_by_code[code]
        return self._names_by_expression[expression]

    def _assign(self, expression: Expression, code: str) -> None:
        name = self._names_by_code[code] = f"v{len(self._names_by_code)}"
        if isinstance(expression, Load):
            self.loads.append(expression)
            self._load_lines.append(f"{name} = {code}")
        else:
            self._lines.append(f"{name} = {code}")

    def _load_code(self, load: Load) -> str:
        pointer = self._pointers.setdefault(_footprint(load.view), f"X{len(self._pointers)}_ptr")
        axes = load.address.axes
        if not axes:
            return f"tl.load({pointer} + {load.address}).to(tl.float32)"
        masks = [f"{axis}_mask" for axis in sorted(axes)]
        masks += [str(condition) for condition in load.conditions if condition.value.axes <= axes]
        return f"tl.load({pointer} + ({load.address}), {' & '.join(masks)}, 0).to(tl.float32)"


def _footprint(view: View) -> View:
    """Return the simplest view of the same elements, so that reshaping or broadcasting a tensor leaves one input."""
    sizes: list[int] = []
    strides: list[int] = []
    for stride, size in sorted(zip(view.strides, view.sizes, strict=True)):
        if size == 1 or stride == 0:
            continue
        if sizes and stride == sizes[0] * strides[0]:
            sizes[0] *= size
        else:
            sizes.insert(0, size)
            strides.insert(0, stride)
    return replace(view, sizes=tuple(sizes), strides=tuple(strides))
