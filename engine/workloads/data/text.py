"""Text as padded, masked rows of tokens: Python's own documentation, or a user's .txt file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...errors import InputError
from ...runs.outside_files import decode, read_bytes
from ...spec.settings import Settings
from .samples import IGNORED_LABEL, Batch, Data, split

# What each row's labels are: its own tokens, those that were hidden, all of them with some hidden, or its class.
TextTask = Literal["causal", "masked", "seq2seq", "text-classifier"]

MAX_TEXT_BYTES = 2**26
_HIDDEN_SHARE = 0.15
_SYNTHETIC_ROWS = 640


@dataclass(frozen=True)
class Vocabulary:
    name: str
    size: int
    encode: Callable[[list[str]], list[list[int]]]
    padding: int = 0
    hidden: int = 1  # Stands for a token that the network must guess.
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()


def byte_vocabulary(
    size: int, padding: int = 0, opening: Sequence[int] = (), closing: Sequence[int] = ()
) -> Vocabulary:
    """A token for each byte, which needs no tokenizer. In a small vocabulary, some bytes share one."""
    taken = {padding, *opening, *closing}
    hidden, *free = [token for token in range(min(size, 260)) if token not in taken] or [0]
    if not free:
        raise InputError(f"A vocabulary of {size} tokens is too small for text.")

    def encode(texts: list[str]) -> list[list[int]]:
        return [[free[byte % len(free)] for byte in text.encode()] for text in texts]

    return Vocabulary("bytes", size, encode, padding, hidden, tuple(opening), tuple(closing))


@dataclass(frozen=True)
class _Rows:
    """A batch is the tokens, the attention mask and the labels."""

    rows: Sequence[Tensor]
    classes: Tensor
    length: int
    task: TextTask
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        rows = [self.rows[index] for index in indices.tolist()]
        widest = torch.empty(self.length, dtype=torch.int32)
        tokens = pad_sequence([*rows, widest], batch_first=True, padding_value=self.vocabulary.padding)[:-1].long()
        real = torch.arange(self.length) < torch.tensor([len(row) for row in rows])[:, None]
        if self.task == "text-classifier":
            return tokens, real.long(), self.classes[indices]
        if self.task == "causal":  # Nothing comes before the first token, so it is never predicted.
            return tokens, real.long(), tokens.where(real & (torch.arange(self.length) > 0), IGNORED_LABEL)
        hidden = torch.stack([self._hidden(index) for index in indices.tolist()])
        labels = tokens.where(hidden if self.task == "masked" else real, IGNORED_LABEL)
        return tokens.masked_fill(hidden, self.vocabulary.hidden), real.long(), labels

    def _hidden(self, index: int) -> Tensor:
        """The same for a row each time, so that every schedule sees the same batches. There is at least one."""
        first = len(self.vocabulary.opening)
        count = len(self.rows[index]) - first - len(self.vocabulary.closing)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(index))
        chosen = order[: max(round(_HIDDEN_SHARE * count), 1)] + first
        return torch.zeros(self.length, dtype=torch.bool).index_fill(0, chosen, True)


def text_data(settings: Settings, task: TextTask, vocabulary: Vocabulary, length: int, classes: int = 2) -> Data:
    """Each paragraph starts a row, and a long one goes on in further rows."""
    room = length - len(vocabulary.opening) - len(vocabulary.closing)
    if room < 2:
        raise InputError(f"A sequence of {length} leaves no room for text. Give a longer --input-shape.")
    synthetic = settings.data == "synthetic"
    name, paragraphs = ("synthetic", []) if synthetic else _read(settings.data)
    if synthetic:
        how = ", with labels that mean nothing"
        noise = torch.randint(vocabulary.size, (_SYNTHETIC_ROWS, room), generator=torch.Generator().manual_seed(0))
        encoded, labels = noise.tolist(), [row % classes for row in range(_SYNTHETIC_ROWS)]
    else:
        paragraphs, labels, how = _labelled(paragraphs, classes, name, split_labels=task == "text-classifier")
        encoded = vocabulary.encode([" ".join(paragraph.split()) for paragraph in paragraphs])
    pieces = [
        (torch.tensor([*vocabulary.opening, *piece, *vocabulary.closing], dtype=torch.int32), label)
        for tokens, label in zip(encoded, labels, strict=True)
        for start in range(0, len(tokens), room)
        if len(piece := tokens[start : start + room]) > (task == "causal" and not vocabulary.opening)
    ]
    if not pieces:
        raise InputError(f"There is no text in {settings.data}.")
    rows = _Rows([row for row, _ in pieces], torch.tensor([label for _, label in pieces]), length, task, vocabulary)
    train, held_out = split(rows)
    padding = 1 - sum(map(len, rows.rows)) / (length * len(rows))
    reading = (
        f"Rows of {length} tokens ({'random' if synthetic else vocabulary.name}), {padding:.0%} padding"
        f"{how if task == 'text-classifier' else ''}; "
        f"{len(train):,} to train on and {len(held_out):,} held out at random."
    )
    return Data(name, train, held_out, synthetic=synthetic, reading=reading)


def sequence_length(settings: Settings, usual: int, most: int | None) -> int:
    if settings.input_shape is None:
        return min(usual, most or usual)
    if len(settings.input_shape) > 1:
        raise InputError("For a text network, --input-shape is the sequence length alone, such as 128.")
    if most and settings.input_shape[0] > most:
        raise InputError(f"The network takes sequences of up to {most:,} tokens, not {settings.input_shape[0]:,}.")
    return settings.input_shape[0]


def _read(data: str | None) -> tuple[str, list[str]]:
    if data is None:
        from pydoc_data.topics import topics

        # Some topics repeat others, and a repeated paragraph would be both trained on and held out.
        paragraphs = (" ".join(one.split()) for one in _paragraphs("\n\n".join(topics.values())))
        return "Python's documentation", list(dict.fromkeys(paragraphs))
    path = Path(data).expanduser()
    if path.suffix.lower() != ".txt":
        raise InputError(
            f"This network reads text, and {data!r} is not a .txt file. Give one, or synthetic, or no data."
        )
    text = decode(read_bytes(path, MAX_TEXT_BYTES))
    if "\0" in text or "\ufffd" in text:
        raise InputError(f"{path.name} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    return path.name, _paragraphs(text)


def _paragraphs(text: str) -> list[str]:
    """Blank lines part them. In a text that has none, or a tab in every line, each line is one."""
    lines = [line for line in text.splitlines() if line.strip()]
    blocks = re.split(r"\n\s*\n", "\n".join(text.splitlines()).strip())
    return blocks if len(blocks) > 1 and not all("\t" in line.strip() for line in lines) else lines


def _labelled(
    paragraphs: list[str], classes: int, name: str, *, split_labels: bool
) -> tuple[list[str], list[int], str]:
    """Lines of LABEL, a tab and TEXT. Plain text has no labels, so the task is to tell which part a row is from."""
    tabbed = [paragraph.strip().partition("\t") for paragraph in paragraphs if "\t" in paragraph.strip()]
    if not split_labels or 2 * len(tabbed) <= len(paragraphs):
        parts = [index * classes // len(paragraphs) for index in range(len(paragraphs))]
        return paragraphs, parts, f", labelled by which of {classes} parts of it a row is from"
    if len(tabbed) < len(paragraphs):
        odd = next(paragraph for paragraph in paragraphs if "\t" not in paragraph.strip())
        raise InputError(f"Most lines of {name} are a label, a tab and text, but not {odd[:40]!r}.")
    names = sorted({label.strip() for label, _, _ in tabbed})
    numbered = all(label.isdecimal() and int(label) < classes for label in names)
    if len(names) > classes:
        raise InputError(
            f"{name} has {len(names):,} labels, such as {names[-1][:40]!r}, and the network {classes} outputs. "
            "Each line must be a label, a tab and then text, with no header."
        )
    labels = [int(label) if numbered else names.index(label.strip()) for label, _, _ in tabbed]
    return [text for _, _, text in tabbed], labels, f", with {len(names)} labels"
