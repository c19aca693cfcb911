"""Read how a Hugging Face model wants its inputs: its tokenizer, or its image processor's normalisation."""

from typing import Any

import torch
from PIL import Image

from ..errors import InputError
from .data.normalization import ImageNormalization
from .data.text import TextTask, Vocabulary, byte_vocabulary
from .user_code import as_input_error

_TOKENIZER_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PROBE_SIDE = 64


def load_vocabulary(config: Any, location: str | None, task: TextTask) -> Vocabulary:
    """Return the model's own tokenizer if it has one, and otherwise bytes. This sets the config's padding token."""
    import transformers

    text_config = config.get_text_config()
    with as_input_error(f"Cannot load the tokenizer of hf:{location}"):
        tokenizer = None
        # Without any of its files, transformers makes up a tokenizer that knows no word.
        if _has_any_file(location, _TOKENIZER_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if tokenizer is None:
        vocabulary = _byte_vocabulary(text_config)
    elif len(tokenizer) > text_config.vocab_size:
        raise InputError(
            f"The tokenizer in {location} has {len(tokenizer):,} tokens, "
            f"and the config only {text_config.vocab_size:,}."
        )
    else:
        vocabulary = _tokenizer_vocabulary(tokenizer, text_config)
    # A classifier looks for the last token before the padding, and seq2seq puts padding in place of ignored labels.
    if task in ("text-classifier", "seq2seq"):
        text_config.pad_token_id = vocabulary.pad_id
    if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = vocabulary.pad_id
    return vocabulary


def _special_id(config: Any, name: str) -> int | None:
    """Return the config's `pad`, `bos` or `eos` token, if it is one that the vocabulary has."""
    token = getattr(config, f"{name}_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None


def _byte_vocabulary(config: Any) -> Vocabulary:
    pad_id = _special_id(config, "pad") or 0
    bos_id, eos_id = _special_id(config, "bos"), _special_id(config, "eos")
    return byte_vocabulary(
        config.vocab_size,
        pad_id=pad_id,
        prefix_ids=[] if bos_id is None or bos_id == pad_id else [bos_id],
        suffix_ids=[] if eos_id is None or eos_id == pad_id else [eos_id],
    )


def _tokenizer_vocabulary(tokenizer: Any, config: Any) -> Vocabulary:
    def encode(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    # Encode a word with and without special tokens, to see which ones the tokenizer puts around a text.
    wrapped, word = tokenizer("a")["input_ids"], encode(["a"])[0]
    start = next(index for index in range(len(wrapped)) if wrapped[index : index + len(word)] == word)
    pad_id = _first_defined(_special_id(config, "pad"), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return Vocabulary(
        "from the model's tokenizer",
        config.vocab_size,
        encode,
        pad_id=pad_id,
        mask_id=_first_defined(tokenizer.mask_token_id, tokenizer.unk_token_id, pad_id),
        prefix_ids=tuple(wrapped[:start]),
        suffix_ids=tuple(wrapped[start + len(word) :]),
    )


def _first_defined(*tokens: int | None) -> int:
    return next(token for token in tokens if token is not None)


def load_normalization(location: str | None, channels: int) -> ImageNormalization | None:
    """Return what the model's image processor does to pixel values, or None if it has no processor.

    Processors spell this in many ways (`rescale_factor`, `rescale_offset`, `do_flip_channel_order` and more), so it is
    measured on plain black, white and red images.
    """
    import transformers

    with as_input_error(f"Cannot load the image processor of hf:{location}"):
        if not _has_any_file(location, _IMAGE_PROCESSOR_FILES):
            return None
        processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)

        def process(colour: str) -> torch.Tensor:
            image = Image.new("L" if channels == 1 else "RGB", (_PROBE_SIDE, _PROBE_SIDE), colour)
            pixels = processor(image, return_tensors="pt")["pixel_values"][0]
            return pixels.flatten(1).median(1).values.double()

        black, white, red = process("black"), process("white"), process("red")
    std = 1 / (white - black)
    red_pixel = (red - black) * std
    return ImageNormalization(
        mean=tuple((-black * std).round(decimals=6).tolist()),
        std=tuple(std.round(decimals=6).tolist()),
        bgr=bool(red_pixel[-1] > red_pixel[0] + 0.5),
    )


def _has_any_file(location: str | None, names: tuple[str, ...]) -> bool:
    import transformers

    options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return location is not None and any(transformers.utils.cached_file(location, name, **options) for name in names)
