"""Read the texts, and for a classifier their labels, from a user's file."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ...errors import InputError
from ...runs.input_files import read_bytes, unpack
from .column_names import is_known_name
from .summary import ONE_CLASS_WARNING, short_list
from .tables import MAX_TEXT_BYTES, TextTable, find_separator, is_number, read_delimited, read_json_lines, read_parquet
from .text_columns import find_label_column, find_text_column, holds_sentences

_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".parquet")
_MISSING_NUMBERS = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-")


@dataclass(frozen=True)
class Corpus:
    """Texts to train on. Each label is a class's number."""

    name: str
    texts: list[str]
    labels: list[int] | None = None
    summary: str = ""  # How the file was read, if there was a choice.
    warnings: tuple[str, ...] = ()


def read_texts(path: Path) -> Corpus:
    """Return the texts in a file: a table's text column, or the paragraphs of plain text."""
    content = _read(path)
    if isinstance(content, str):
        table = _table_in_plain_text(content, path.name)
        if table is None:
            return Corpus(path.name, _composed(split_paragraphs(content)))
    else:
        table = content
    column = find_text_column(_require_rows(table))
    texts = table.cells[column]
    warnings = _unread_text_warnings(table, [column])
    empty_rows = texts.index[texts == ""]
    if len(empty_rows):
        warnings.append(f"Rows with no text are left out: {len(empty_rows):,}, from {table.place(empty_rows[0])}.")
    texts = texts[texts != ""]
    summary = f"{len(texts):,} texts from {_column_phrase(table, column)}{_unread_columns(table, [column])}"
    return Corpus(path.name, _composed(texts), summary=summary, warnings=tuple(warnings))


def read_labelled_texts(path: Path, outputs: int, output_names: Sequence[str] = ()) -> Corpus:
    """Return the texts in a file with their labels, for a network with this many outputs.

    Labels that are all among `output_names`, or all valid class numbers, keep that meaning. Any others are numbered in
    sorted order.
    """
    table, text_column, label_column = _read_labelled_table(path)
    labels = _clean_labels(table, label_column)
    counts = Counter(labels)
    names = sorted(counts, key=float if is_number(labels).all() else str.casefold)
    rarest = min(names, key=counts.__getitem__)
    rarest_place = table.place(labels.index[labels == rarest][0])
    if len(names) > outputs:
        raise InputError(
            f"{path.name} has {len(names):,} labels in {_column_phrase(table, label_column)} "
            f"({short_list([name[:30] for name in names])}), but the network has {outputs} outputs. "
            f"The rarest is {rarest[:40]!r}, first at {rarest_place}."
        )
    warnings = _unread_text_warnings(table, [text_column, label_column])
    if len(names) == 1:
        warnings.append(ONE_CLASS_WARNING)
    elif counts[rarest] == 1:
        warnings.append(f"The label {rarest[:40]!r} has only one example, at {rarest_place}. Check that it is right.")
    summary = (
        f"{len(labels):,} texts from {_column_phrase(table, text_column)}, with {len(names):,} "
        f"{'label' if len(names) == 1 else 'labels'} ({short_list(names)}) from {_column_phrase(table, label_column)}"
        f"{_unread_columns(table, [text_column, label_column])}"
    )
    class_numbers = _class_numbers(names, outputs, output_names)
    numbered = [class_numbers[label] for label in labels]
    return Corpus(path.name, _composed(table.cells[text_column]), numbered, summary, tuple(warnings))


def count_classes(path: Path) -> int:
    """Return how many labels of a file have several examples. A label that occurs once is more likely a mistake."""
    table, _, label_column = _read_labelled_table(path)
    return int((_clean_labels(table, label_column).value_counts() > 1).sum())


def split_paragraphs(text: str) -> list[str]:
    """Split text at blank lines. If it has none, or a tab in most lines, each line is a paragraph."""
    lines = [line for line in text.splitlines() if line.strip()]
    blocks = re.split(r"\n\s*\n", "\n".join(text.splitlines()).strip())
    mostly_tabbed = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    return lines if len(blocks) == 1 or mostly_tabbed else blocks


def _read(path: Path) -> TextTable | str:
    """Return the file's table, or the text of a .txt file, which may or may not be a table."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _SUFFIXES:
        raise InputError(
            f"This network reads text, and {str(path)!r} is not a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file. "
            "Give such a file, or synthetic, or no data."
        )
    content = unpack(read_bytes(path, MAX_TEXT_BYTES), path.name, MAX_TEXT_BYTES)
    if suffix == ".parquet":
        return read_parquet(content, path.name)
    text = _decode(content, path.name)
    if suffix == ".jsonl" or _starts_with_json_object(text):
        return read_json_lines(text, path.name)
    return text if suffix == ".txt" else read_delimited(text, path.name)


def _decode(content: bytes, file_name: str) -> str:
    """Return the text with Unix line endings. A byte that is not Unicode is an error, as it would be trained on."""
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise InputError(f"{file_name}, line {line} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{file_name}, line {line} has a NUL byte, so it is not text. Save it as UTF-8.")
    # Concatenated files have a byte-order mark at each join.
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")


def _composed(texts: Iterable[str]) -> list[str]:
    """Join letters and their accents, which macOS may store apart, so that both spellings give the same tokens."""
    return [unicodedata.normalize("NFC", text) for text in texts]


def _starts_with_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _table_in_plain_text(text: str, file_name: str) -> TextTable | None:
    """Return the table in a .txt file that has a header, or a label and a text in every row. Prose gives None."""
    separator = find_separator(text)
    if separator is None:
        return None
    first_row = text.lstrip().partition("\n")[0].split(separator)
    if sum(map(is_known_name, first_row)) > 1:
        return read_delimited(text, file_name)
    with suppress(InputError):  # Prose has commas too, and indented code has tabs.
        table = _require_rows(read_delimited(text, file_name))
        text_column = find_text_column(table)
        labels = table.cells[find_label_column(table, text_column)]
        labels_repeat = (labels != "").all() and 1 < labels.nunique() <= len(labels) / 2
        if labels_repeat and holds_sentences(table.cells[text_column]):
            return table
    return None


def _require_rows(table: TextTable) -> TextTable:
    if table.cells.empty:
        raise InputError(f"There is no text in {table.file_name}.")
    return table


def _read_labelled_table(path: Path) -> tuple[TextTable, str, str]:
    """Return a table in which every row has a text and a label, and the names of those two columns."""
    table = _read(path)
    if isinstance(table, str):
        if table.strip() and find_separator(table) is None:
            raise InputError(
                f"{path.name} has no labels, which a classifier needs. Give each line a label, a tab and then its "
                'text, or use a .csv, .tsv, .jsonl or .parquet file with the columns "text" and "label".'
            )
        table = read_delimited(table, path.name)
    text_column = find_text_column(_require_rows(table))
    label_column = find_label_column(table, text_column)
    for column, role in ((text_column, "text"), (label_column, "label")):
        empty_rows = table.cells.index[table.cells[column] == ""]
        if len(empty_rows):
            others = f", nor do {len(empty_rows) - 1:,} more" if len(empty_rows) > 1 else ""
            raise InputError(
                f"{table.place(empty_rows[0])} has no {role} in {_column_phrase(table, column)}{others}. "
                "Fill it in, or remove the row."
            )
    return table, text_column, label_column


def _clean_labels(table: TextTable, column: str) -> pd.Series:
    """Return the labels with one spelling for each class: 1.0 is 1, Spam is spam, and accents are composed."""
    labels = table.cells[column].str.normalize("NFKC")
    numbers = pd.to_numeric(labels, errors="coerce")
    missing = labels.str.lower().isin(_MISSING_NUMBERS)
    if numbers.notna().any() and (numbers.notna() | missing).all():
        if missing.any():
            position = labels.index[missing][0]
            raise InputError(
                f"{table.place(position)} has the label {labels[position]!r}, where the others are numbers. "
                "Fill it in, or remove the row."
            )
        return numbers.map(lambda number: f"{number:.15g}")
    return labels.groupby(labels.str.casefold()).transform("first")


def _class_numbers(names: list[str], outputs: int, output_names: Sequence[str]) -> dict[str, int]:
    by_output_name = {name.casefold(): number for number, name in enumerate(output_names)}
    if all(name.casefold() in by_output_name for name in names):
        return {name: by_output_name[name.casefold()] for name in names}
    if all(name.isdecimal() and int(name) < outputs for name in names):
        return {name: int(name) for name in names}
    return {name: number for number, name in enumerate(names)}


def _column_phrase(table: TextTable, column: str) -> str:
    return f'the column "{column}"' if table.has_header else column


def _unread_columns(table: TextTable, used: list[str]) -> str:
    unread = [name for name in table.cells if name not in used]
    return f" (not read: {short_list(unread)})" if unread else ""


def _unread_text_warnings(table: TextTable, used: list[str]) -> list[str]:
    unread = [name for name in table.cells if name not in used and holds_sentences(table.cells[name])]
    if not unread:
        return []
    return [f"Only {_column_phrase(table, used[0])} is trained on. There is also text in {short_list(unread)}."]
