"""Finds misspelt and misplaced settings.

Caffe refuses every unknown setting. Its forks add their own, so Lanework only warns about most of them. A likely typo
is refused, though: ignoring `strdie: 2` would train a different network from the one that was intended.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from .block import PrototxtBlock
from .text_format import LineError, TextField
from .vocabulary import KNOWN_SETTINGS, LAYER_BLOCKS, UNSUPPORTED_PARAM_BLOCKS

_MAX_NAMES_CHECKED = 200  # Each needs a fuzzy search, and a file may contain a million.


def closest_name(word: str, names: Iterable[str]) -> str | None:
    """Return the name that `word` is probably a typo for: `botom` for `bottom`, or `kernel` for `kernel_size`."""
    word = word.lower()
    originals = {name.lower(): name for name in names}
    for name, original in originals.items():
        is_anagram = sorted(name) == sorted(word)  # difflib misses swapped letters in a short word, such as `tpo`.
        if is_anagram or name.startswith(f"{word}_"):
            return original
    matches = get_close_matches(word, originals, n=1, cutoff=0.8)
    return originals[matches[0]] if matches else None


def refuse_misspellings(blocks: Iterable[PrototxtBlock]) -> None:
    """Raise a LineError for the first misspelt or misplaced setting in these blocks, or in those inside them."""
    checked: set[tuple[str, str]] = set()
    for outer in blocks:
        errors = []
        for block in outer.walk():
            for field in block.unknown_fields():
                if (block.kind, field.name) in checked or len(checked) >= _MAX_NAMES_CHECKED:
                    continue
                checked.add((block.kind, field.name))
                if problem := _diagnose(field, block):
                    errors.append(LineError(field.line, problem, word=field.name))
        if errors:
            raise min(errors, key=lambda error: error.line)


def _diagnose(field: TextField, block: PrototxtBlock) -> str | None:
    """Describe the mistake behind an unknown field, or return None if it does not look like one."""
    if field.name not in UNSUPPORTED_PARAM_BLOCKS:
        intended = closest_name(field.name, KNOWN_SETTINGS[block.kind])
        if intended:
            return f"{field.name!r} is not a setting of {block.kind}. Did you mean {intended!r}?"
    if block.kind in LAYER_BLOCKS and field.name != "engine":  # Ignoring `engine` changes nothing.
        for name in block.setting_names():
            if name.endswith("_param") and field.name in KNOWN_SETTINGS.get(name, ()):
                return f"{field.name!r} belongs inside {name} {{ }}."
    return None
