"""Turn text into padded rows of tokens with attention masks. The text is a user's file, or Python's documentation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...errors import InputError
from ...spec.settings import Settings
from .samples import IGNORED_LABEL, Batch, Data, split
from .text_files import Corpus, read_labelled_texts, read_texts, split_paragraphs

# The task decides a row's labels. causal: its own tokens. masked: the tokens that were masked out.
# seq2seq: all its tokens, while some of the input's are masked out. text-classifier: its class.
TextTask = Literal["causal", "masked", "seq2seq", "text-classifier"]

_MASKED_FRACTION = 0.15
_SYNTHETIC_ROWS = 640
_MAX_BYTE_TOKENS = 260  # One for each byte, and four special tokens.


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and the ids of its special tokens."""

    name: str
    size: int
    encode: Callable[[list[str]], list[list[int]]]
    pad_id: int = 0
    mask_id: int = 1
    prefix_ids: tuple[int, ...] = ()  # Each row starts with these, such as BERT's [CLS].
    suffix_ids: tuple[int, ...] = ()


def byte_vocabulary(
    size: int, pad_id: int = 0, prefix_ids: Sequence[int] = (), suffix_ids: Sequence[int] = ()
) -> Vocabulary:
    """Return a vocabulary with a token for each byte. If `size` is small, some bytes share a token."""
    special_ids = {pad_id, *prefix_ids, *suffix_ids}
    free_ids = [token for token in range(min(size, _MAX_BYTE_TOKENS)) if token not in special_ids]
    if len(free_ids) < 2:
        raise InputError(f"A vocabulary of {size} tokens is too small for text.")
    mask_id, *byte_ids = free_ids

    def encode(texts: list[str]) -> list[list[int]]:
        return [[byte_ids[byte % len(byte_ids)] for byte in text.encode()] for text in texts]

    return Vocabulary("bytes", size, encode, pad_id, mask_id, tuple(prefix_ids), tuple(suffix_ids))


@dataclass(frozen=True)
class _TokenRows:
    """Samples whose batches are the tokens, the attention mask and the labels."""

    rows: Sequence[Tensor]
    classes: Tensor
    length: int
    task: TextTask
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        rows = [self.rows[index] for index in indices.tolist()]
        full_row = torch.empty(self.length, dtype=torch.int32)  # Makes every batch the same width.
        tokens = pad_sequence([*rows, full_row], batch_first=True, padding_value=self.vocabulary.pad_id)[:-1].long()
        positions = torch.arange(self.length)
        is_text = positions < torch.tensor([len(row) for row in rows])[:, None]
        attention_mask = is_text.long()
        if self.task == "text-classifier":
            return tokens, attention_mask, self.classes[indices]
        if self.task == "causal":  # Nothing comes before the first token, so it is never predicted.
            return tokens, attention_mask, tokens.where(is_text & (positions > 0), IGNORED_LABEL)
        is_masked = torch.stack([self._masked_positions(index) for index in indices.tolist()])
        labels = tokens.where(is_masked if self.task == "masked" else is_text, IGNORED_LABEL)
        return tokens.masked_fill(is_masked, self.vocabulary.mask_id), attention_mask, labels

    def _masked_positions(self, index: int) -> Tensor:
        """Choose at least one token of a row to mask. The choice is fixed, so every schedule sees the same batches."""
        first = len(self.vocabulary.prefix_ids)
        count = len(self.rows[index]) - first - len(self.vocabulary.suffix_ids)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(index))
        chosen = order[: max(round(_MASKED_FRACTION * count), 1)] + first
        return torch.zeros(self.length, dtype=torch.bool).index_fill(0, chosen, True)


def text_data(
    settings: Settings,
    task: TextTask,
    vocabulary: Vocabulary,
    length: int,
    classes: int = 2,
    class_names: Sequence[str] = (),
) -> Data:
    """Return the text that `settings.data` names, as rows of `length` tokens.

    Each text starts a row, and a long one continues in further rows. A user's labelled text is truncated instead, so
    that accuracy counts examples, and no example is both trained on and held out.
    """
    room = length - len(vocabulary.prefix_ids) - len(vocabulary.suffix_ids)
    if room < 2:
        raise InputError(f"A sequence of {length} leaves no room for text. Give a longer --input-shape.")
    synthetic = settings.data == "synthetic"
    if synthetic:
        noise = torch.randint(vocabulary.size, (_SYNTHETIC_ROWS, room), generator=torch.Generator().manual_seed(0))
        encoded = noise.tolist()
        summary = "The labels mean nothing" if task == "text-classifier" else ""
        corpus = Corpus("synthetic", [], [row % classes for row in range(_SYNTHETIC_ROWS)], summary)
    else:
        corpus = _read_corpus(settings.data, task, classes, class_names)
        encoded = vocabulary.encode([" ".join(text.split()) for text in corpus.texts])

    truncated = 0
    if task == "text-classifier" and settings.data is not None:
        truncated = sum(len(tokens) > room for tokens in encoded)
        encoded = [tokens[:room] for tokens in encoded]
    rows = _cut_into_rows(encoded, corpus.labels or [0] * len(encoded), task, vocabulary, length, room)
    if not rows:
        raise InputError(f"There is no text in {corpus.name}.")

    train, held_out = split(rows)
    padding = 1 - sum(map(len, rows.rows)) / (length * len(rows))
    reading = f"Rows of {length} tokens ({'random' if synthetic else vocabulary.name}), {padding:.0%} padding"
    if truncated:
        reading += f", {truncated:,} truncated"
    reading += f"; {len(train):,} to train on and {len(held_out):,} held out at random."
    if corpus.summary:
        reading = f"{corpus.summary}. {reading}"
    return Data(corpus.name, train, held_out, synthetic=synthetic, reading=reading, warnings=corpus.warnings)


def sequence_length(settings: Settings, default: int, limit: int | None) -> int:
    """Return the number of tokens in a row: `--input-shape` if it is given, and never more than `limit`."""
    if settings.input_shape is None:
        return min(default, limit or default)
    if len(settings.input_shape) > 1:
        raise InputError("For a text network, --input-shape is the sequence length alone, such as 128.")
    if limit and settings.input_shape[0] > limit:
        raise InputError(f"The network takes sequences of up to {limit:,} tokens, not {settings.input_shape[0]:,}.")
    return settings.input_shape[0]


def _read_corpus(data: str | None, task: TextTask, classes: int, class_names: Sequence[str]) -> Corpus:
    if data is None:
        return _python_documentation(classes if task == "text-classifier" else None)
    path = Path(data).expanduser()
    return read_labelled_texts(path, classes, class_names) if task == "text-classifier" else read_texts(path)


def _python_documentation(classes: int | None) -> Corpus:
    """Return the built-in text. A classifier learns to tell which part of it a paragraph is from."""
    from pydoc_data.topics import topics

    name = "Python's documentation"
    paragraphs = (" ".join(paragraph.split()) for paragraph in split_paragraphs("\n\n".join(topics.values())))
    # Some topics repeat others, and a repeated paragraph would be both trained on and held out.
    texts = list(dict.fromkeys(paragraphs))
    if classes is None:
        return Corpus(name, texts)
    labels = [index * classes // len(texts) for index in range(len(texts))]
    return Corpus(name, texts, labels, f"Each row is labelled by which of {classes} parts of the text it is from")


def _cut_into_rows(
    encoded: list[list[int]], labels: list[int], task: TextTask, vocabulary: Vocabulary, length: int, room: int
) -> _TokenRows:
    """Cut each text into pieces of at most `room` tokens, and put the special tokens around each piece."""
    # A causal model learns nothing from a row of a single token.
    min_tokens = 2 if task == "causal" and not vocabulary.prefix_ids else 1
    rows, row_labels = [], []
    for tokens, label in zip(encoded, labels, strict=True):
        for start in range(0, len(tokens), room):
            piece = tokens[start : start + room]
            if len(piece) >= min_tokens:
                rows.append(torch.tensor([*vocabulary.prefix_ids, *piece, *vocabulary.suffix_ids], dtype=torch.int32))
                row_labels.append(label)
    return _TokenRows(rows, torch.tensor(row_labels), length, task, vocabulary)
