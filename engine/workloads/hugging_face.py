"""Build the Workload for hf:NAME or hf:FOLDER: a transformers model, made from its config, with its own loss.

No code from the model's repository runs, so the architecture must be one that transformers itself contains.
transformers takes seconds to import, so each function imports it when it is needed.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError, first_line
from ..spec.settings import PRETRAINED, Settings
from .data.text import TextTask, sequence_length, text_data
from .data.text_files import count_classes
from .hf_configs import CONFIGS
from .hf_preprocessing import load_normalization, load_vocabulary
from .image_inputs import choose_normalization, initial_weights_file, with_normalization
from .user_code import as_input_error
from .vision import TRIMMED_CLASSES
from .weights import weights_take_memory
from .workload import DetailedWorkload


@dataclass(frozen=True)
class _TaskClasses:
    """The names, in transformers, of a task's auto class and of its table from model types to model classes."""

    auto_class: str
    mapping: str


# A config that names no head gets the first of these tasks that its model type supports.
_TASKS = {
    "seq2seq": _TaskClasses("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "image-classifier": _TaskClasses("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    "masked": _TaskClasses("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "causal": _TaskClasses("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "text-classifier": _TaskClasses(
        "AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    ),
}
_DEFAULT_SEQUENCE_LENGTH = 128
_DEFAULT_IMAGE_SIDE = 224
_DIGIT_CLASSES = 10


@dataclass(frozen=True)
class _ModelSource:
    """A model's config, and where the rest of its files are."""

    name: str
    config: Any
    location: str | None  # A folder or a name on the hub. None for a config that has no files.
    notes: list[str] = field(default_factory=list)  # For the user. Each stage of loading may add to them.


def from_hugging_face(name: str, settings: Settings) -> DetailedWorkload:
    """Return the named model. A task at the end, as in `bert-base-uncased:text-classifier`, overrides its head."""
    model_name, _, requested_task = name.rpartition(":")
    if requested_task not in _TASKS:
        model_name, requested_task = name, ""
    source = _find_source(model_name)
    task = _choose_task(source, requested_task)
    if settings.weights == PRETRAINED and source.location is None:
        raise InputError(f"hf:{model_name} is a config alone, and has no pretrained weights.")
    if task == "image-classifier":
        return _image_workload(source, settings)
    return _text_workload(source, cast(TextTask, task), settings)


def _find_source(name: str) -> _ModelSource:
    """Read the config: a built-in one, a folder's or the hub's."""
    import transformers

    if name in CONFIGS:  # These come before a folder of the same name, because a shared server opens no folder.
        return _ModelSource(name, transformers.AutoConfig.for_model(**CONFIGS[name]), location=None)
    if not name:
        raise InputError("Name a model, as in hf:tiny-gpt2.")
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"There is no config.json in {path}.")
    location = str(path) if path.is_dir() else name

    with as_input_error(f"Cannot read the config of hf:{name}"):
        try:
            values, _ = transformers.PreTrainedConfig.get_config_dict(location)
        except OSError as error:
            if path.is_dir():
                raise
            if name in transformers.CONFIG_MAPPING:
                note = f"{name} could not be downloaded, so this is transformers' default config of that type."
                return _ModelSource(name, transformers.AutoConfig.for_model(name), location=None, notes=[note])
            raise InputError(
                f"hf:{name} is not a folder, and could not be downloaded: {first_line(error).rstrip('.')}. "
                f"These need no download: {', '.join(CONFIGS)}."
            ) from error
        model_type = values.get("model_type")
        if model_type not in transformers.CONFIG_MAPPING:
            if "auto_map" in values:
                raise InputError(f"hf:{name} needs its repository's own code, which Lanework never runs.")
            raise InputError(f"hf:{name} has the model type {model_type!r}, which this version of transformers lacks.")
        return _ModelSource(name, transformers.AutoConfig.from_pretrained(location, trust_remote_code=False), location)


def _choose_task(source: _ModelSource, requested_task: str) -> str:
    """Return the requested task, or else that of the config's head, or else the first that the model type supports."""
    from transformers.models.auto import modeling_auto

    config = source.config
    supported: dict[str, tuple[str, ...]] = {}  # Each task's model classes.
    for task, classes in _TASKS.items():
        names = getattr(modeling_auto, classes.mapping).get(config.model_type)
        if names:
            supported[task] = (names,) if isinstance(names, str) else tuple(names)

    architecture = _architecture(config)
    if requested_task:
        candidates = [task for task in supported if task == requested_task]
    else:
        candidates = [task for task, names in supported.items() if architecture in names]
        has_no_head = "For" not in architecture or architecture.endswith("ForPreTraining")
        if not candidates and has_no_head:
            candidates = list(supported)
    if not candidates:
        lacking = f", with no {requested_task} form" if requested_task else ""
        alternatives = " or ".join(f"hf:{source.name}:{task}" for task in supported) or "a Workload for any other"
        raise InputError(
            f"hf:{source.name} is a {architecture or config.model_type}{lacking}. Lanework opens language models, "
            f"sequence classifiers, encoder-decoders and image classifiers. Use {alternatives}."
        )
    if candidates[0] == "causal" and "masked" in supported:
        config.is_decoder = True  # An encoder would see the tokens that it has to predict.
    return candidates[0]


def _architecture(config: Any) -> str:
    return config.architectures[0] if config.architectures else ""


def _image_workload(source: _ModelSource, settings: Settings) -> DetailedWorkload:
    config = source.config
    pretrained = settings.weights == PRETRAINED
    if settings.trimmed:
        config.num_labels = TRIMMED_CLASSES
    elif settings.weights is None and settings.data in (None, "digits"):
        _widen_head(source, _DIGIT_CLASSES)
    _require_single_label_head(config)
    model = _build_model(source, "image-classifier", pretrained=pretrained)

    channels = getattr(config, "num_channels", 3)
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIDE
    height, width = (size, size) if isinstance(size, int) else size
    published = partial(load_normalization, source.location, channels)
    normalization = choose_normalization(settings, initial_weights_file(settings), published)
    if pretrained and normalization is None:
        source.notes.append(
            "There is no preprocessor_config.json beside these pretrained weights, so images are not normalised with "
            "the mean and standard deviation that the weights were trained with."
        )
    workload = DetailedWorkload(
        model,
        call=_call_on_images,
        input_shape=(channels, height, width),
        label_limit=config.num_labels,
        notes=tuple(source.notes),
        pretrained=pretrained,
    )
    return with_normalization(workload, normalization)


def _text_workload(source: _ModelSource, task: TextTask, settings: Settings) -> DetailedWorkload:
    config = source.config
    pretrained = settings.weights == PRETRAINED
    if task == "text-classifier":
        _require_single_label_head(config)
        head_is_pretrained = pretrained and _architecture(config).endswith("ForSequenceClassification")
        if settings.data is not None and settings.data != "synthetic" and not head_is_pretrained:
            _widen_head(source, count_classes(Path(settings.data).expanduser()))
    vocabulary = load_vocabulary(config, source.location, task)
    if pretrained and vocabulary.name == "bytes":
        source.notes.append(
            "There is no tokenizer beside these pretrained weights, so text is fed as bytes, which they were not "
            "trained on."
        )
    model = _build_model(source, task, pretrained=pretrained)

    read_data = partial(
        text_data,
        task=task,
        vocabulary=vocabulary,
        length=sequence_length(settings, _DEFAULT_SEQUENCE_LENGTH, _max_sequence_length(model)),
        classes=config.num_labels,
        class_names=[str(name) for _, name in sorted(config.id2label.items())],
    )
    layerdrop_rates = [module.layerdrop for module in model.modules() if hasattr(module, "layerdrop")]
    call = partial(_call_on_text, skip_layerdrop=bool(layerdrop_rates) and not any(layerdrop_rates))
    return DetailedWorkload(model, call=call, read_data=read_data, notes=tuple(source.notes), pretrained=pretrained)


def _widen_head(source: _ModelSource, classes: int) -> None:
    """Give the classifier an output for each of the data's classes, if it has fewer."""
    if source.config.num_labels < classes:
        source.notes.append(
            f"The config has {source.config.num_labels} classes, so its head was widened to the data's {classes}."
        )
        source.config.num_labels = classes


def _require_single_label_head(config: Any) -> None:
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError("This config's head gives a score, or several labels. Use a Workload with your own targets.")


def _build_model(source: _ModelSource, task: str, *, pretrained: bool) -> Any:
    """Return the model in fp32 and in training mode, with random or pretrained weights."""
    import transformers

    config = source.config
    config.use_cache = False
    config.return_dict = True
    auto_class = getattr(transformers, _TASKS[task].auto_class)
    options = {
        "dtype": torch.float32,
        "trust_remote_code": False,
        # A config may name attention or expert kernels on the hub, which transformers would download and run.
        "attn_implementation": None,
        "experts_implementation": None,
    }
    with as_input_error(f"Cannot build the {config.model_type} model"):
        if weights_take_memory():
            with torch.device("meta"), torch.random.fork_rng([]):
                _require_host_memory(auto_class.from_config(config, **options))
        if not pretrained:
            model = auto_class.from_config(config, **options)
    if pretrained:
        if getattr(config, "quantization_config", None):
            raise InputError("These weights are quantised, and cannot be trained as they are.")
        with as_input_error(f"Cannot load the weights of hf:{source.location}"):
            model, loading_info = auto_class.from_pretrained(
                source.location, config=config, output_loading_info=True, **options
            )
        if missing := sorted(loading_info["missing_keys"]):
            source.notes.append(
                f"The checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
                "they are newly initialised."
            )
    if task == "causal" and not getattr(model, "loss_type", None):
        # This is the default too, but transformers then logs a warning, which is a graph break for torch.compile.
        model.loss_type = "ForCausalLM"
    return model.train()


def _require_host_memory(meta_model: nn.Module) -> None:
    size_bytes = sum(parameter.nbytes for parameter in meta_model.parameters())
    free_bytes = psutil.virtual_memory().available
    if 2 * size_bytes > free_bytes:
        raise InputError(
            f"The model's weights take {size_bytes / 2**30:,.1f} GiB. A run keeps copies of them on the host, "
            f"which has {free_bytes / 2**30:,.1f} GiB free. Choose a smaller config."
        )


def _max_sequence_length(model: Any) -> int | None:
    """Return how many positions the model has embeddings for. A longer sequence would fault on a GPU."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its relatives number their positions from just after the padding token.
    embeddings = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(embeddings, "padding_idx", None)
    return positions if padding_index is None else positions - padding_index - 1


def _call_on_images(model: nn.Module, images: Tensor, labels: Tensor) -> Any:
    return model(pixel_values=images, labels=labels)


def _call_on_text(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor, *, skip_layerdrop: bool) -> Any:
    with _SkipLayerDrop() if skip_layerdrop else nullcontext():
        return model(input_ids=tokens, attention_mask=mask, labels=labels)


class _SkipLayerDrop(TorchFunctionMode):
    """Replaces the random number in `torch.rand([]) < layerdrop` with a constant.

    BART and OPT test this before each layer, and a branch on a random number cannot be replayed. At a rate of 0 the
    answer is always no.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.rand and args == ([],) and not kwargs:
            return 1.0
        return func(*args, **(kwargs or {}))
