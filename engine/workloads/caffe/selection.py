"""Selects the layers of a file that take part in training, and identifies their types."""

from collections.abc import Sequence

from ...errors import InputError
from .block import PrototxtBlock
from .rules import RULES
from .specs import PHASES
from .spelling import closest_name, refuse_misspellings

MAX_LAYERS = 20_000

# Each type of layer that provides the network's inputs, and the block that holds its settings.
INPUT_TYPES = {
    "Input": "input_param",
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
    "HDF5Data": "hdf5_data_param",
    "MemoryData": "memory_data_param",
    "DummyData": "dummy_data_param",
}

# The keys are in lowercase and have no underscores, because the old syntax spells InnerProduct as INNER_PRODUCT.
_TYPES = {name.lower(): name for name in (*RULES, *INPUT_TYPES)} | {"softmaxloss": "SoftmaxWithLoss"}


def parse_stages(text: str) -> list[str]:
    """Split a comma-separated list of Caffe stages."""
    return [stage.strip() for stage in text.split(",") if stage.strip()]


def layer_type(layer: PrototxtBlock) -> str:
    """Return a layer's type in its current spelling, or raise a LineError if it is missing or unsupported."""
    written = layer.text("type")
    if not written:
        refuse_misspellings([layer])
        raise layer.missing_error(f"layer {layer.text('name')!r} has no type.")
    normalized = written.replace("_", "").lower()
    if normalized not in _TYPES:
        intended = closest_name(normalized, _TYPES.values())
        hint = f" Did you mean {intended!r}?" if intended else ""
        raise layer.error(f"layer {layer.text('name')!r} has the unsupported type {written!r}.{hint}", "type")
    return _TYPES[normalized]


def training_layers(net: PrototxtBlock, stages: Sequence[str]) -> list[PrototxtBlock]:
    """Return the layers that the file's include and exclude rules select for training with these stages."""
    layers = _all_layers(net)
    state = net.block("state")
    active_stages = {*stages, *state.texts("stage")}
    level = state.integer("level", 0)

    known_stages = _mentioned_stages(layers)
    for stage in stages:
        if stage not in known_stages:
            raise InputError(f"it has no stage {stage!r}. Its stages: {', '.join(known_stages) or 'none'}.")

    # A file that was written only for evaluation has its input in the TEST phase, so that is the second choice.
    for phase in PHASES:
        selected = [layer for layer in layers if _is_included(layer, phase, active_stages, level)]
        if net.has("input") or any(not layer.has("bottom") for layer in selected):
            return selected

    refuse_misspellings(layers)
    hint = f" Name one of its stages ({', '.join(known_stages)}), as in FILE.prototxt:STAGE." if known_stages else ""
    raise InputError(f"it has no input or data layer for training.{hint}")


def _all_layers(net: PrototxtBlock) -> list[PrototxtBlock]:
    """Return every layer of a file, after checking that it defines a network in a supported syntax."""
    if net.has("layer") and net.has("layers"):
        new_style = net.blocks("layer")
        old_style = net.blocks("layers")
        problem = (
            f"the file mixes 'layer' (line {new_style[0].line}) with the old 'layers' (line {old_style[0].line}). "
            "Use one of them."
        )
        raise net.error(problem, "layer" if len(new_style) < len(old_style) else "layers")

    is_solver = net.has("base_lr") or net.has("net")
    if not is_solver:
        refuse_misspellings([net])
    layers = net.blocks("layer") or net.blocks("layers")
    if not layers:
        raise InputError("it is a solver file. Open the network that it names." if is_solver else "it has no layer.")
    if len(layers) > MAX_LAYERS:
        raise InputError(f"it has {len(layers):,} layers; the limit is {MAX_LAYERS:,}.")
    for layer in layers:
        if layer.has("layer") and layer.has("type"):
            problem = f"layer {layer.text('name')!r} has another layer inside it. A '}}' is misplaced."
            raise layer.error(problem, "layer")
    if layers[0].has("layer"):
        raise layers[0].error("this is Caffe's first syntax, from 2013. Convert it with upgrade_net_proto_text.")
    return layers


def _state_rules(layer: PrototxtBlock) -> list[PrototxtBlock]:
    return [*layer.blocks("include"), *layer.blocks("exclude")]


def _mentioned_stages(layers: Sequence[PrototxtBlock]) -> list[str]:
    stages: set[str] = set()
    for layer in layers:
        for rule in _state_rules(layer):
            stages.update(rule.texts("stage"), rule.texts("not_stage"))
    return sorted(stages)


def _is_included(layer: PrototxtBlock, phase: str, stages: set[str], level: int) -> bool:
    """Return whether a layer's include or exclude rules select it in this state."""
    if layer.has("include") and layer.has("exclude"):
        raise layer.error(f"layer {layer.text('name')!r} has both include and exclude rules.")

    # Nothing here short-circuits, because reading a setting is what validates it.
    matches_a_rule = False
    for rule in _state_rules(layer):
        conditions = [
            rule.choice("phase", PHASES, default=phase) == phase,
            rule.integer("min_level", level) <= level,
            rule.integer("max_level", level) >= level,
            stages.issuperset(rule.texts("stage")),
            stages.isdisjoint(rule.texts("not_stage")),
        ]
        matches_a_rule |= all(conditions)
    return matches_a_rule if layer.has("include") else not matches_a_rule
