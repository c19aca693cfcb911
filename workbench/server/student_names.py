"""Check the name that a student gives. It may be in any script, and contain any punctuation."""

import unicodedata
from collections.abc import Iterable

from lanework.engine.errors import InputError

MAX_LENGTH = 60
LECTURER_NAME = "Lecturer"
_JOINERS = "\u200c\u200d"  # Invisible, but Persian and the Indic scripts are spelt with them.
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs")  # Among these are the marks that reverse the text which follows them.


def checked(typed: str, taken: Iterable[str]) -> str:
    """Return a name without stray spaces or invisible characters. Raise InputError if it is empty, long or taken."""
    visible = (
        character
        for character in unicodedata.normalize("NFC", typed)
        if character.isspace() or character in _JOINERS or unicodedata.category(character) not in _INVISIBLE_CATEGORIES
    )
    name = " ".join("".join(visible).split())
    if not any(character.isalnum() for character in name):
        raise InputError("Type a name, with at least one letter.")
    if len(name) > MAX_LENGTH:
        raise InputError(f"A name may have at most {MAX_LENGTH} characters, and this one has {len(name)}.")
    if _comparable(name) == _comparable(LECTURER_NAME):
        raise InputError("That name is reserved. If you are the lecturer, open the lecturer's link.")
    if _comparable(name) in map(_comparable, taken):
        raise InputError(
            "Someone has already joined under that name. If it was you, open your private link, or ask the lecturer "
            "for it. Otherwise, add a surname or an initial."
        )
    return name


def _comparable(name: str) -> str:
    """Return a form that is equal for names which differ only in case, character width or joiners."""
    return unicodedata.normalize("NFKC", name).casefold().translate(dict.fromkeys(map(ord, _JOINERS)))
