"""Which of a file's layers belong to the network being trained, and what type each is."""

from collections.abc import Iterable, Sequence

from ...errors import InputError
from .actions import PHASES
from .rules import RULES
from .section import Section
from .vocabulary import meant_by

MAX_LAYERS = 20_000
INPUT_TYPES = ("Input", "Data", "ImageData", "WindowData", "HDF5Data", "MemoryData", "DummyData")
# The old syntax spells InnerProduct as INNER_PRODUCT.
_TYPES = {name.lower(): name for name in (*RULES, *INPUT_TYPES)} | {"softmaxloss": "SoftmaxWithLoss"}


def parse_stages(text: str) -> list[str]:
    return [stage.strip() for stage in text.split(",") if stage.strip()]


def type_of(layer: Section) -> str:
    written = layer.text("type")
    if (kind := _TYPES.get(written.replace("_", "").lower())) is None:
        if not written:
            refuse_misspellings([layer])
            raise layer.lacking(f"layer {layer.text('name')!r} has no type.")
        meant = meant_by(written.replace("_", ""), _TYPES.values())
        hint = f" Did you mean {meant!r}?" if meant else ""
        raise layer.error(f"layer {layer.text('name')!r} has the unsupported type {written!r}.{hint}", "type")
    return kind


def refuse_misspellings(sections: Iterable[Section]) -> None:
    """Ignored with a warning, `strdie: 2` would train another network than the one that was meant."""
    checked: set[tuple[str, str]] = set()
    for section in sections:
        found = [error for inner in section.with_inner() for error in inner.misspellings(checked)]
        if found:
            raise min(found, key=lambda error: error.line)


def training_layers(net: Section, stages: Sequence[str]) -> list[Section]:
    if net.has("layer") and net.has("layers"):
        new, old = net.sections("layer")[0], net.sections("layers")[0]
        rarer = min(("layers", "layer"), key=lambda name: len(net.sections(name)))
        problem = f"the file mixes 'layer' (line {new.line}) with the old 'layers' (line {old.line}). Use one of them."
        raise net.error(problem, rarer)
    if not (net.has("base_lr") or net.has("net")):
        refuse_misspellings([net])
    layers = net.sections("layer") or net.sections("layers")
    if not layers:
        solver = net.has("base_lr") or net.has("net")
        raise InputError("it is a solver file. Open the network that it names." if solver else "it has no layer.")
    if len(layers) > MAX_LAYERS:
        raise InputError(f"it has {len(layers):,} layers; the limit is {MAX_LAYERS:,}.")
    if nested := next((layer for layer in layers if layer.has("layer") and layer.has("type")), None):
        raise nested.error(f"layer {nested.text('name')!r} has another inside it. A '}}' is misplaced.", "layer")
    if layers[0].has("layer"):
        raise layers[0].error("this is Caffe's first syntax, from 2013. Convert it with upgrade_net_proto_text.")
    state = net.section("state")
    active, level = {*stages, *state.texts("stage")}, state.integer("level", 0)
    known = {
        name for layer in layers for rule in _rules(layer) for key in ("stage", "not_stage") for name in rule.texts(key)
    }
    if unknown := [stage for stage in stages if stage not in known]:
        raise InputError(f"it has no stage {unknown[0]!r}. Its stages: {', '.join(sorted(known)) or 'none'}.")

    train, test = ([layer for layer in layers if _included(layer, phase, active, level)] for phase in PHASES)
    # A file written only for evaluation keeps its input in the TEST phase.
    chosen = next((some for some in (train, test) if net.has("input") or not all(x.has("bottom") for x in some)), None)
    if chosen is None:
        refuse_misspellings(layers)
        hint = f" Name one of its stages ({', '.join(sorted(known))}), as in FILE.prototxt:STAGE." if known else ""
        raise InputError(f"it has no input or data layer for training.{hint}")
    return chosen


def _rules(layer: Section) -> list[Section]:
    return [*layer.sections("include"), *layer.sections("exclude")]


def _included(layer: Section, phase: str, stages: set[str], level: int) -> bool:
    def meets(rule: Section) -> bool:
        conditions = [  # A list, so that every setting is read, and so checked.
            rule.choice("phase", PHASES, phase) == phase,
            rule.integer("min_level", level) <= level,
            rule.integer("max_level", level) >= level,
            stages.issuperset(rule.texts("stage")),
            stages.isdisjoint(rule.texts("not_stage")),
        ]
        return all(conditions)

    if layer.has("include") and layer.has("exclude"):
        raise layer.error(f"layer {layer.text('name')!r} has both include and exclude rules.")
    met = [meets(rule) for rule in _rules(layer)]
    return any(met) if layer.has("include") else not any(met)
