"""Reads glossary.toml, marks its terms in a page's text, and writes docs/glossary.md when run as a script."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from markupsafe import Markup, escape

_INTRODUCTION = (
    "# Glossary\n\n"
    "The terms that Lanework's pages, messages and manual use, in alphabetical order. On a page, point at an\n"
    "underlined term to see its definition."
)
_TERM_HTML = Markup('<span class="lw-term" tabindex="0" aria-description="{definition}">{text}</span>')


@dataclass(frozen=True)
class GlossaryEntry:
    term: str
    definition: str
    forms: Sequence[str] = ()
    everyday: bool = False


@cache
def entries() -> list[GlossaryEntry]:
    """Return the glossary, in alphabetical order."""
    table = tomllib.loads((files("lanework.workbench.present") / "glossary.toml").read_text(encoding="utf-8"))
    return [GlossaryEntry(term, **table[term]) for term in sorted(table, key=str.lower)]


def mark_terms(text: str) -> Markup:
    """Escape text, and give the first use of each term its definition, which core/definitions.js shows."""
    pieces = []
    marked = set()
    end = 0
    for match in _term_pattern().finditer(text):
        entry = _entries_by_spelling().get(match["term"].lower())
        if entry is None or entry.term in marked:
            continue
        marked.add(entry.term)
        pieces.append(escape(text[end : match.start()]))
        pieces.append(_TERM_HTML.format(definition=f"{entry.term}: {entry.definition}", text=match[0]))
        end = match.end()
    return Markup().join([*pieces, escape(text[end:])])


def as_markdown() -> str:
    """Return the manual's glossary page."""
    return "\n\n".join([_INTRODUCTION, *(f"### {entry.term}\n\n{entry.definition}" for entry in entries())])


@cache
def _entries_by_spelling() -> dict[str, GlossaryEntry]:
    marked = [entry for entry in entries() if not entry.everyday]
    return {spelling.lower(): entry for entry in marked for spelling in (entry.term, *entry.forms)}


@cache
def _term_pattern() -> re.Pattern[str]:
    """Match a term or its plural, but not inside a longer name such as `encoder.loss` or `my-kernel.py`."""
    longest_first = sorted(_entries_by_spelling(), key=len, reverse=True)
    spellings = "|".join(map(re.escape, longest_first))
    return re.compile(rf"(?<![\w./-])(?P<term>{spellings})(?:e?s)?(?![\w/-]|\.\w)", re.IGNORECASE)


if __name__ == "__main__":
    print(as_markdown())
