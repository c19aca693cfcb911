"""hf:NAME and hf:FOLDER: a transformers model, built from its config, that trains on its own loss.

No code from the repository runs: the architecture must be one that transformers itself holds.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError, first_line
from ..spec.settings import PRETRAINED, Settings
from .data.text import Vocabulary, byte_vocabulary, sequence_length, text_data
from .hf_configs import CONFIGS
from .user_code import blaming_user
from .vision import TRIMMED_CLASSES
from .workload import DetailedWorkload

# Each task's auto class. A config that names no head gets the first that its model type has.
TASKS: dict[Any, str] = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image-classifier": "AutoModelForImageClassification",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "text-classifier": "AutoModelForSequenceClassification",
}
_USUAL_LENGTH, _USUAL_SIDE, _DIGITS = 128, 224, 10
_NO_CODE = {"trust_remote_code": False}


def from_hugging_face(name: str, settings: Settings) -> DetailedWorkload:
    """`name` may end in a task, as in `bert-base-uncased:text-classifier`, which overrides the config's head."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("hf: networks need the transformers package. Install it: pip install transformers") from error
    source, _, task = name.rpartition(":")
    if task not in TASKS:
        source, task = name, ""
    notes: list[str] = []
    config, home = _config(transformers, source, notes)
    task = _task(transformers, config, source, task)
    pretrained = settings.weights == PRETRAINED
    if pretrained and home is None:
        raise InputError(f"hf:{source} is a config alone, and has no pretrained weights.")
    if task.endswith("classifier"):
        _fit_head(config, settings, notes, images=task == "image-classifier")
    if task == "image-classifier":
        return _image_workload(_model(transformers, config, task, home if pretrained else None, notes), notes, settings)
    vocabulary = _vocabulary(transformers, config, home, task)
    if pretrained and vocabulary.name == "bytes":
        notes.append(
            "There is no tokenizer beside these pretrained weights, so text is fed as bytes, which is new to them."
        )
    model = _model(transformers, config, task, home if pretrained else None, notes)
    length = sequence_length(settings, _USUAL_LENGTH, _most_tokens(model))
    read = partial(text_data, task=task, vocabulary=vocabulary, length=length, classes=config.num_labels)
    rates = [module.layerdrop for module in model.modules() if hasattr(module, "layerdrop")]
    call = partial(_on_text, keeps_layers=bool(rates) and not any(rates))
    return DetailedWorkload(model, call=call, read_data=read, notes=tuple(notes), pretrained=pretrained)


def _config(transformers: Any, source: str, notes: list[str]) -> tuple[Any, str | None]:
    """Also gives where its tokenizer and weights would be. None for a config that needs no files."""
    if source in CONFIGS:  # Before any folder of that name, as a shared server opens none.
        return transformers.AutoConfig.for_model(**CONFIGS[source]), None
    path = Path(source).expanduser()
    path = path.parent if path.name == "config.json" and path.is_file() else path
    if not source or (path.is_dir() and not (path / "config.json").is_file()):
        raise InputError(f"There is no config.json in {path}." if source else "Name a model, as in hf:tiny-gpt2.")
    home = str(path) if path.is_dir() else source
    with blaming_user(f"Cannot read the config of hf:{source}"):
        try:
            values, _ = transformers.PreTrainedConfig.get_config_dict(home)
        except OSError as error:
            if path.is_dir():
                raise
            if source in transformers.CONFIG_MAPPING:
                notes.append(f"The hub gave no {source}, so this is transformers' default config of that type.")
                return transformers.AutoConfig.for_model(source), None
            raise InputError(
                f"hf:{source} is no folder, and the hub did not give it: {first_line(error).rstrip('.')}. "
                f"These need no download: {', '.join(CONFIGS)}."
            ) from error
        if (kind := values.get("model_type")) not in transformers.CONFIG_MAPPING:
            cause = "needs its repository's own code, which Lanework never runs" if "auto_map" in values else ""
            raise InputError(f"hf:{source} {cause or f'has the model type {kind!r}, which this transformers lacks'}.")
        return transformers.AutoConfig.from_pretrained(home, **_NO_CODE), home


def _task(transformers: Any, config: Any, source: str, asked: str) -> Any:
    from transformers.models.auto import modeling_auto as auto

    by_type = (
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    )
    kind, head = config.model_type, (config.architectures or [""])[0]
    classes = {task: names[kind] for task, names in zip(TASKS, by_type, strict=True) if kind in names}
    named = [task for task, names in classes.items() if head in ([names] if isinstance(names, str) else names)]
    headless = "For" not in head or head.endswith("ForPreTraining")
    if task := next(iter({asked} & set(classes) if asked else named or (classes if headless else ())), None):
        if task == "causal" and "masked" in classes:
            config.is_decoder = True  # Or an encoder would see the tokens that it is to predict.
        return task
    others = " or ".join(f"hf:{source}:{task}" for task in classes)
    raise InputError(
        f"hf:{source} is a {head or kind}{f', with no {asked} form' if asked else ''}. Lanework opens language models, "
        f"sequence classifiers, encoder-decoders and image classifiers. Use {others or 'a Workload for any other'}."
    )


def _fit_head(config: Any, settings: Settings, notes: list[str], *, images: bool) -> None:
    fresh = settings.weights is None
    if images and settings.trimmed:
        config.num_labels = TRIMMED_CLASSES
    elif images and fresh and settings.data in (None, "digits") and config.num_labels < _DIGITS:
        notes.append(f"The config has {config.num_labels} classes, so its head was widened to the digits' {_DIGITS}.")
        config.num_labels = _DIGITS
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError("This config's head gives a score, or several labels. Use a Workload with your own targets.")


def _model(transformers: Any, config: Any, task: str, weights_in: str | None, notes: list[str]) -> Any:
    config.use_cache, config.return_dict = False, True
    # A config may name attention or expert kernels on the hub, which transformers would download and run.
    options = {"dtype": torch.float32, "attn_implementation": None, "experts_implementation": None, **_NO_CODE}
    auto = getattr(transformers, TASKS[task])
    with blaming_user(f"Cannot build the {config.model_type} model"):
        with torch.device("meta"), torch.random.fork_rng([]):
            size = sum(parameter.nbytes for parameter in auto.from_config(config, **options).parameters())
        if 2 * size > (free := psutil.virtual_memory().available):
            raise InputError(
                f"The model's weights take {size / 2**30:,.1f} GiB. A run keeps copies of them on the host, "
                f"which has {free / 2**30:,.1f} GiB free. Choose a smaller config."
            )
        if weights_in is None:
            return _ready(auto.from_config(config, **options), task)
        if getattr(config, "quantization_config", None):
            raise InputError("These weights are quantised, and cannot be trained as they are.")
    with blaming_user(f"Cannot load the weights of hf:{weights_in}"):
        model, found = auto.from_pretrained(weights_in, config=config, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        notes.append(
            f"The checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}; they are fresh."
        )
    return _ready(model, task)


def _ready(model: Any, task: str) -> Any:
    if task == "causal" and not getattr(model, "loss_type", None):
        # That is its default too, but after a warning, at which torch.compile would break the peer's graph.
        model.loss_type = "ForCausalLM"
    return model.train()


def _image_workload(model: Any, notes: list[str], settings: Settings) -> DetailedWorkload:
    side = getattr(model.config, "image_size", None) or _USUAL_SIDE
    shape = (getattr(model.config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return DetailedWorkload(
        model,
        call=_on_images,
        input_shape=shape,
        label_limit=model.config.num_labels,
        notes=tuple(notes),
        pretrained=settings.weights == PRETRAINED,
    )


def _vocabulary(transformers: Any, config: Any, home: str | None, task: str) -> Vocabulary:
    """The model's own tokenizer if it has one, else bytes. The config learns the padding token."""
    text = config.get_text_config()
    size = text.vocab_size

    def special(name: str) -> list[int]:
        token = getattr(text, f"{name}_token_id", None)
        return [token] if isinstance(token, int) and 0 <= token < size else []

    tokenizer = _tokenizer(transformers, home)
    if tokenizer is None:
        padding = (special("pad") or [0])[0]
        ends = [[token for token in special(name) if token != padding] for name in ("bos", "eos")]
        vocabulary = byte_vocabulary(size, padding, *ends)
    elif len(tokenizer) > size:
        raise InputError(f"The tokenizer in {home} has {len(tokenizer):,} tokens, and the config only {size:,}.")
    else:

        def encode(texts: list[str]) -> list[list[int]]:
            return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

        whole, (bare,) = tokenizer("a")["input_ids"], encode(["a"])
        at = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        padding = _first(*special("pad"), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        hidden = _first(tokenizer.mask_token_id, tokenizer.unk_token_id, padding)
        vocabulary = Vocabulary("from the model's tokenizer", size, encode, padding, hidden)
        vocabulary = replace(vocabulary, opening=tuple(whole[:at]), closing=tuple(whole[at + len(bare) :]))
    if task in ("text-classifier", "seq2seq"):  # They look for the last token, or put padding in the ignored labels.
        text.pad_token_id = vocabulary.padding
    if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = vocabulary.padding
    return vocabulary


def _tokenizer(transformers: Any, home: str | None) -> Any:
    files = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
    options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    with blaming_user(f"Cannot load the tokenizer of hf:{home}"):
        # Without any of its files, transformers makes up a tokenizer that knows no word.
        if home is None or not any(transformers.utils.cached_file(home, name, **options) for name in files):
            return None
        return transformers.AutoTokenizer.from_pretrained(home, **_NO_CODE)


def _first(*tokens: int | None) -> int:
    return next(token for token in tokens if token is not None)


def _most_tokens(model: Any) -> int | None:
    """Beyond its table of positions, a GPU would fault. RoBERTa's kind counts them from past the padding token."""
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    return most - (0 if skipped is None else skipped + 1) if most and most > 0 else None


def _on_images(model: nn.Module, images: Tensor, labels: Tensor) -> Any:
    return model(pixel_values=images, labels=labels)


def _on_text(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor, *, keeps_layers: bool) -> Any:
    with _WithoutLayerDraws() if keeps_layers else nullcontext():
        return model(input_ids=tokens, attention_mask=mask, labels=labels)


class _WithoutLayerDraws(TorchFunctionMode):
    """BART and OPT ask if `torch.rand([]) < layerdrop` before each layer. At a rate of 0, no draw is needed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 1.0 if func is torch.rand and args == ([],) and not kwargs else func(*args, **(kwargs or {}))
