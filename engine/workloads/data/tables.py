"""Read a CSV, TSV, JSON Lines or Parquet file as a table of strings, in which each row knows its line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import mode
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from ...errors import InputError, first_line
from .column_names import is_known_name

MAX_TEXT_BYTES = 2**26

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # A tie goes to the rarer one in prose.
_NO_SEPARATOR = "\x1f"  # For a file of one column. Text does not contain it.
_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f]", re.I)
_ROWS_SAMPLED = 200
_MAX_TITLE_ROWS = 10


@dataclass(frozen=True)
class TextTable:
    """A file's cells as stripped strings. A missing value is the empty string."""

    file_name: str
    cells: pd.DataFrame  # Indexed by each row's position in the file, from 1.
    has_header: bool = True  # Otherwise the columns are named "column 1", "column 2" and so on.
    row_word: str = "line"  # What the index counts.
    nested_columns: frozenset[str] = frozenset()  # These hold lists or objects, so they are neither text nor labels.

    def place(self, position: int) -> str:
        """Return where a row is, for a message."""
        return f"{self.file_name}, {self.row_word} {position}"


@dataclass(frozen=True)
class _Record:
    """The outline of one row of a delimited file, which may span several lines."""

    line: int
    width: int
    filled_width: int  # Without the empty cells at its end.


def is_number(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce").notna()


def read_json_lines(text: str, file_name: str) -> TextTable:
    """Read one JSON value from each line. Nested keys become columns such as `review.text`."""
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            if _ESCAPED_SURROGATE.search(line):  # Half of a pair, as in a truncated emoji, cannot be stored as UTF-8.
                value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
            raise InputError(
                f"{file_name}, line {number} is not valid JSON: {cause}. Each line must hold one whole object, "
                'such as {"text": "A fine film.", "label": "pos"}.'
            ) from error
        if not isinstance(value, dict):
            items = value if isinstance(value, list) else [value]
            value = {f"column {position}": item for position, item in enumerate(items, 1)}
        rows[number] = value
    return _typed_table(pd.json_normalize(list(rows.values())).set_axis(list(rows)), file_name, row_word="line")


def read_parquet(content: bytes, file_name: str) -> TextTable:
    """Read a Parquet file, unless it unpacks to more than the limit."""
    too_large = InputError(f"{file_name} unpacks to more than the limit of {MAX_TEXT_BYTES // 2**20:,} MiB.")
    try:
        metadata = pyarrow.parquet.read_metadata(io.BytesIO(content))
        unpacked_bytes = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        if max(unpacked_bytes, metadata.num_rows) > MAX_TEXT_BYTES:
            raise too_large
        # The sizes above count a repeated value once, so it must stay shared until the real size is known.
        frame = pd.read_parquet(io.BytesIO(content), read_dictionary=metadata.schema.to_arrow_schema().names)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {file_name} as Parquet: {first_line(error)}") from error
    for _, column in frame.select_dtypes("category").items():
        if sum(len(str(value)) * count for value, count in column.value_counts().items()) > MAX_TEXT_BYTES:
            raise too_large
    frame = frame.reset_index(drop=not any(frame.index.names))
    return _typed_table(frame.set_axis(range(1, len(frame) + 1)), file_name, row_word="row")


def _typed_table(frame: pd.DataFrame, file_name: str, *, row_word: str) -> TextTable:
    """Turn a frame whose cells may have any type into a table of strings."""
    frame = frame.rename(columns=str).astype(object)
    nested = frozenset(name for name, column in frame.items() if column.map(pd.api.types.is_list_like).any())
    cells = frame.map(_cell_text).astype(object)
    return TextTable(file_name, _without_empty(cells), row_word=row_word, nested_columns=nested)


def _cell_text(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _without_empty(cells: pd.DataFrame) -> pd.DataFrame:
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any(axis=0)]


def read_delimited(text: str, file_name: str) -> TextTable:
    """Read cells that are separated by tabs, commas, semicolons or bars, with or without a header."""
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint. The empty line keeps the line numbers right.
    separator = find_separator(text) or _NO_SEPARATOR
    quoting, records = _check_quotes(text, separator, file_name)
    if not any(record.filled_width for record in records):
        return TextTable(file_name, pd.DataFrame())
    cells = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        quoting=quoting,
        skipinitialspace=True,
        header=None,
        names=range(max(record.width for record in records)),
        dtype=object,
        na_filter=False,  # "NA" and "null" are words.
        skip_blank_lines=False,
    )
    cells = _without_empty(cells.set_axis([record.line for record in records]).map(str.strip).astype(object))
    header_line = _find_header(cells)
    _require_even_rows(records, header_line, separator, file_name)
    if header_line is None:
        return TextTable(file_name, cells.rename(columns=lambda index: f"column {index + 1}"), has_header=False)
    header, body = cells.loc[header_line], cells.loc[header_line + 1 :]
    body = body[(body != header).any(axis=1)]  # Files that were concatenated repeat their header.
    names: list[str] = []
    for index, cell in header.items():
        name = cell or f"column {index + 1}"
        names.append(f"{name} (column {index + 1})" if name in names else name)
    return TextTable(file_name, body.set_axis(names, axis=1))


def find_separator(text: str) -> str | None:
    """Return the separator that splits the first rows most evenly, or None if the text is a single column."""
    scores = {}
    for separator in _SEPARATORS:
        rows = _first_rows(text, separator)
        if rows and len(rows[0]) == 1 and is_known_name(rows[0][0]) and separator != "\t":
            continue  # The header names one column, so the commas below it are punctuation.
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if 2 * widths.total() > len(rows):
            splits_header = len(rows[0]) > 1 and any(map(is_known_name, rows[0]))
            scores[separator] = (splits_header, separator == "\t", max(widths.values()) / len(rows))
    return max(scores, key=scores.__getitem__, default=None)


def _first_rows(text: str, separator: str) -> list[list[str]]:
    quoting = csv.QUOTE_NONE if separator == "\t" and _has_tab_in_most_lines(text) else csv.QUOTE_MINIMAL
    rows = (row for row in _reader(text, separator, quoting, strict=False) if any(map(str.strip, row)))
    return list(islice(rows, _ROWS_SAMPLED))


def _has_tab_in_most_lines(text: str) -> bool:
    lines = list(islice(filter(str.strip, io.StringIO(text)), _ROWS_SAMPLED))
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _reader(text: str, separator: str, quoting: Any, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))  # A cell may hold a whole document.
    return csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


def _records(text: str, separator: str, quoting: int, file_name: str) -> Iterator[_Record]:
    """Yield the outline of each row. pandas reports no line numbers, and joins rows silently at a stray quote."""
    reader = _reader(text, separator, quoting, strict=True)
    line = 1
    try:
        for row in reader:
            filled_width = max((position for position, cell in enumerate(row, 1) if cell.strip()), default=0)
            yield _Record(line, len(row), filled_width)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file_name}, line {line}: a cell starts with a quotation mark and does not end with one. "
            'Put the whole cell in quotation marks, and double each one inside it, as in "a ""fine"" film".'
        ) from error


def _check_quotes(text: str, separator: str, file_name: str) -> tuple[int, list[_Record]]:
    """Return how the file quotes its cells, and its rows when read that way.

    Spreadsheets quote the cells of a tab-separated file as in CSV. Most scripts do not, and there a quotation mark is
    an ordinary character.
    """
    try:
        quoted = list(_records(text, separator, csv.QUOTE_MINIMAL, file_name))
    except InputError:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        return csv.QUOTE_NONE, list(_records(text, separator, csv.QUOTE_NONE, file_name))
    if _quotes_swallow_rows(text, separator, quoted):
        return csv.QUOTE_NONE, list(_records(text, separator, csv.QUOTE_NONE, file_name))
    return csv.QUOTE_MINIMAL, quoted


def _quotes_swallow_rows(text: str, separator: str, records: list[_Record]) -> bool:
    """Return whether the lines inside quoted cells are really rows, which lie between two stray quotation marks.

    They are if each has the separator, and shares a value, its label, with the same column of another row.
    """
    lines = text.split("\n")
    joined_lines: list[str] = []
    whole_rows: list[str] = []
    ends = [*(record.line for record in records[1:]), len(lines) + 1]
    for record, end in zip(records, ends, strict=False):
        filled = [line for line in lines[record.line - 1 : end - 1] if line.strip()]
        (joined_lines if len(filled) > 1 else whole_rows).extend(filled)
    if not joined_lines or not all(separator in line for line in joined_lines):
        return False

    def values(line: str) -> set[tuple[int, str]]:
        return {(column, cell.strip('" ')) for column, cell in enumerate(line.split(separator)) if cell.strip('" ')}

    known_values = {value for line in whole_rows for value in values(line)}
    return all(values(line) & known_values for line in joined_lines)


def _require_even_rows(records: list[_Record], header_line: int | None, separator: str, file_name: str) -> None:
    """Refuse a row with too few or too many cells, as its text and label cannot be told apart."""
    rows = [record for record in records if record.filled_width and record.line >= (header_line or 0)]
    expected = mode(record.width for record in rows) if header_line is None else rows[0].width
    for record in rows:
        too_many = record.filled_width > expected
        if too_many or (record.width == 1 and expected > 1):
            found = "one cell" if record.width == 1 else f"{record.filled_width} cells"
            raise InputError(
                f"{file_name}, line {record.line} has {found}, where the other rows have {expected}, separated by "
                f"{_SEPARATORS.get(separator, 'nothing')}. Correct or remove that line. A cell that contains the "
                "separator or a line break must be in quotation marks."
            )


def _find_header(cells: pd.DataFrame) -> int | None:
    """Return the line of the header, or None. Only titles, which leave some cells empty, may be above it."""
    for line in cells.index[:_MAX_TITLE_ROWS]:
        row = cells.loc[line]
        filled = int((row != "").sum())
        if _is_header(row, cells.loc[line + 1 :], needs_known_name=filled == 1 and len(row) > 1):
            return int(line)
        if filled == len(row):
            break
    return None


def _is_header(row: pd.Series, below: pd.DataFrame, *, needs_known_name: bool) -> bool:
    """Return whether a row names the columns, or is the first example."""
    names = row[row != ""]
    if len(names) > 1 and names.tolist() == [str(index) for index in range(len(names))]:
        return True  # pandas numbers the columns of a frame that has no names.
    below = below[(below != row).any(axis=1)]
    if is_number(names).any() or any((below[index] == name).any() for index, name in names.items()):
        return False
    if any(map(is_known_name, names)):
        return True
    if needs_known_name or below.empty or below.iloc[0].map(is_known_name).sum() > 1:
        return False
    if any(is_number(below[index]).all() for index in names.index):
        return True
    # Unknown names, perhaps in another language: short cells above sentences, and above labels that all repeat.
    is_short = all(len(name.split()) <= 2 for name in names)
    longest_name = max(map(len, names))
    above_sentences = any(below[index].map(len).median() > 2 * longest_name for index in names.index)
    above_labels = any(below[index].value_counts().min() > 1 for index in names.index)
    return is_short and above_sentences and above_labels
