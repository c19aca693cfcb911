"""Find the column of texts and the column of labels in a table, by their names or else by what they hold."""

from collections.abc import Sequence

import pandas as pd

from ...errors import InputError
from .column_names import LABEL_NAMES, TEXT_NAMES, is_bookkeeping_name, plain_name
from .summary import short_list
from .tables import TextTable, is_number

_ROWS_SAMPLED = 2000
_MIN_ROWS_TO_EXPECT_REPEATS = 10
_MAX_COLUMNS_SHOWN = 20
_CLEARLY_LONGER = 4  # Times as many characters.


def find_text_column(table: TextTable) -> str:
    """Return the name of the column that holds the texts, or raise an error that lists the columns."""
    named = _named_columns(table, TEXT_NAMES)
    if len(named) == 1:
        return named[0]
    labels = _named_columns(table, LABEL_NAMES)
    candidates = named or [name for name in _usable_columns(table) if name not in labels]
    sample = table.cells.head(_ROWS_SAMPLED)
    candidates = [name for name in candidates if _has_words(sample[name])]
    sentences = [name for name in candidates if holds_sentences(sample[name])]
    characters = {name: sum(map(len, sample[name].unique())) for name in sentences or candidates}
    ranked = sorted(characters, key=characters.__getitem__, reverse=True)
    if not ranked:
        raise _column_error(table, "has no column of text", "text")
    if len(sentences) > 1 and characters[ranked[0]] < _CLEARLY_LONGER * characters[ranked[1]]:
        raise _column_error(table, f"has several columns that could be the text ({short_list(sentences)})", "text")
    return ranked[0]


def find_label_column(table: TextTable, text_column: str) -> str:
    """Return the name of the column that holds the labels, or raise an error that lists the columns."""
    candidates = [name for name in _named_columns(table, LABEL_NAMES) if name != text_column]
    if not candidates:
        others = [name for name in _usable_columns(table) if name != text_column]
        candidates = [name for name in others if _repeats(table.cells[name])]
        candidates = [name for name in candidates if table.cells[name].nunique() > 1] or candidates
    if not candidates:
        raise _column_error(table, "has no column of labels, which a classifier needs", "label")
    if len(candidates) > 1:
        raise _column_error(table, f"has several columns that could be the label ({short_list(candidates)})", "label")
    return candidates[0]


def holds_sentences(cells: pd.Series) -> bool:
    """Return whether most cells have several words, and differ from each other."""
    cells = cells.head(_ROWS_SAMPLED)
    has_spaces = cells.str.contains(r"\s").mean() > 0.5
    return bool(has_spaces) and _has_words(cells) and 2 * cells.nunique() > len(cells)


def _has_words(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    return bool((filled.str.contains(r"[^\W\d_]") & ~is_number(filled)).mean() > 0.5)


def _repeats(cells: pd.Series) -> bool:
    return len(cells) < _MIN_ROWS_TO_EXPECT_REPEATS or 2 * cells.nunique() <= len(cells)


def _usable_columns(table: TextTable) -> list[str]:
    return [name for name in table.cells if name not in table.nested_columns and not is_bookkeeping_name(name)]


def _named_columns(table: TextTable, name_groups: Sequence[Sequence[str]]) -> list[str]:
    """Return the columns whose names are in the first group that matches any."""
    for names in name_groups:
        columns = [column for column in table.cells if plain_name(column) in names]
        nested = [column for column in columns if column in table.nested_columns]
        if nested:
            raise InputError(
                f"In {table.file_name}, the column {nested[0]} holds lists or objects. "
                "Each example needs one text and, for a classifier, one label."
            )
        if columns:
            return columns
    return []


def _column_error(table: TextTable, problem: str, wanted_name: str) -> InputError:
    first_row = table.cells.iloc[0]
    columns = [f"{name} (such as {cell[:30]!r})" for name, cell in first_row.items()]
    fix = "Name" if table.has_header else "Add a header row, and name"
    return InputError(
        f"{table.file_name} {problem}. Its columns are: {short_list(columns, _MAX_COLUMNS_SHOWN)}. "
        f'{fix} the right column "{wanted_name}".'
    )
