"""The profiler prints its JSON by hand, and some of it is not JSON. This mends what it is known to get wrong."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

from ...errors import InputError

Hook = TypeVar("Hook", bound=Callable[[dict[str, Any]], Any])
_SOUND = r'(?:[^"\\\n]|\\.)*+'
_NEXT_KEY = r'"\s*,\s*"[^"\n]*"\s*:'
_OBJECT_END = r'"\s*\}\s*[,}\]]'


def _escaped(found: re.Match[str]) -> str:
    return found[1] + json.dumps(found[2])[1:-1]


_REPAIRS: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    # The bandwidth of a copy that took no time.
    (r"([:,\[]\s*)-?(?:inf|nan(?:\(ind\))?)(?=\s*[,}\]])", r"\1null"),
    # Quotes in a Python frame's name or origin, which may look like JSON themselves. The next key shows where they end.
    (
        rf'("cat": ?"\w+",\s*"name": ?")(?!{_SOUND}"\s*,\s*"(?:pid|tid|ts|ph|id|args)")(.{{0,4000}}?)(?=",\s*"pid")',
        _escaped,
    ),
    (rf'("CallFrom": ?")(?!{_SOUND}",\s*"Python )(.{{0,4000}}?)(?=",\s*"Python )', _escaped),
    # Windows' paths.
    (r'(\\\\)|\\(?!["/bfnrt]|u[0-9a-fA-F]{4})', r"\\\\"),
    # Quotes in any other value.
    (rf'((?<!\\)": ?")(?!{_SOUND}(?:{_NEXT_KEY}|"\s*\}}))(.{{0,4000}}?)(?={_NEXT_KEY}|{_OBJECT_END})', _escaped),
    (r'(?<!\\)\\(?="\s*[,}\]])', r"\\\\"),
)


def not_a_trace(name: str, evidence: str) -> InputError:
    return InputError(
        f"{name} is not a PyTorch profiler trace: {evidence}. Record one with torch.profiler and export_chrome_trace."
    )


def parse(text: str, name: str, new_hook: Callable[[], Hook]) -> tuple[Any, Hook]:
    """The document, and the hook that saw each of its objects. Each attempt gets a new hook."""
    if not re.match(r"\s*[{\[]", text):
        raise not_a_trace(name, "it is not JSON" if text.strip() else "it is empty")
    for attempt in _attempts(text):
        hook = new_hook()
        try:
            # Decimal, because a float cannot hold the fraction of an epoch-sized timestamp.
            return json.loads(attempt, object_hook=hook, parse_float=Decimal, strict=False), hook
        except RecursionError as error:
            raise InputError(f"{name} is nested too deeply to be read.") from error
        except json.JSONDecodeError as error:
            # An error within the last token, or in a string that never ends, means that the rest is missing.
            cut_short = error.msg.startswith("Unterminated") or not re.search(r"[,}\]]", attempt[error.pos :][:4000])
            fault = f"{error.msg.removesuffix(' at')} at line {error.lineno}"
        except (ValueError, InvalidOperation):
            cut_short, fault = False, "a number is too large"
    if not re.search(r'"(traceEvents|schemaVersion|deviceProperties|ph)"\s*:', text):
        raise not_a_trace(name, "it has no traceEvents")
    if cut_short:
        raise InputError(f"{name} was cut short: its JSON does not end. Copy or record it again.")
    raise InputError(f"{name} is not valid JSON: {fault}.")


def _attempts(text: str) -> Iterator[str]:
    """The text as it is, and then with one more repair each time."""
    yield text
    for pattern, replacement in _REPAIRS:
        if (mended := re.sub(pattern, replacement, text)) != text:
            yield (text := mended)
