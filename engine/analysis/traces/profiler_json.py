"""Parse the profiler's JSON, repairing its known mistakes. It is printed by hand, and is not always valid."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

from ...errors import InputError

Hook = TypeVar("Hook", bound=Callable[[dict[str, Any]], Any])
_VALID_STRING_BODY = r'(?:[^"\\\n]|\\.)*+'
_NEXT_KEY = r'"\s*,\s*"[^"\n]*"\s*:'
_OBJECT_END = r'"\s*\}\s*[,}\]]'


def _escape_value(match: re.Match[str]) -> str:
    """Return the first group unchanged, and the second escaped as the body of a JSON string."""
    return match[1] + json.dumps(match[2])[1:-1]


# Pairs of a pattern and its replacement, applied in this order.
_REPAIRS: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    # inf or nan, as the bandwidth of a copy that took no time.
    (r"([:,\[]\s*)-?(?:inf|nan(?:\(ind\))?)(?=\s*[,}\]])", r"\1null"),
    # Quotes in a Python frame's name or origin, which may look like JSON themselves. The next key shows where they end.
    (
        rf'("cat": ?"\w+",\s*"name": ?")(?!{_VALID_STRING_BODY}"\s*,\s*"(?:pid|tid|ts|ph|id|args)")'
        r'(.{0,4000}?)(?=",\s*"pid")',
        _escape_value,
    ),
    (rf'("CallFrom": ?")(?!{_VALID_STRING_BODY}",\s*"Python )(.{{0,4000}}?)(?=",\s*"Python )', _escape_value),
    # Backslashes in Windows paths.
    (r'(\\\\)|\\(?!["/bfnrt]|u[0-9a-fA-F]{4})', r"\\\\"),
    # Quotes in any other value.
    (
        rf'((?<!\\)": ?")(?!{_VALID_STRING_BODY}(?:{_NEXT_KEY}|"\s*\}}))(.{{0,4000}}?)(?={_NEXT_KEY}|{_OBJECT_END})',
        _escape_value,
    ),
    # A path that ends in a backslash.
    (r'(?<!\\)\\(?="\s*[,}\]])', r"\\\\"),
)


def not_a_trace(name: str, evidence: str) -> InputError:
    return InputError(
        f"{name} is not a PyTorch profiler trace: {evidence}. Record one with torch.profiler and export_chrome_trace."
    )


def parse(text: str, name: str, new_hook: Callable[[], Hook]) -> tuple[Any, Hook]:
    """Return the parsed document and the `object_hook` that saw its objects. Each attempt gets a new hook."""
    if not re.match(r"\s*[{\[]", text):
        raise not_a_trace(name, "it is not JSON" if text.strip() else "it is empty")
    for attempt in _with_repairs(text):
        hook = new_hook()
        try:
            # Decimal, because a float cannot hold the fraction of an epoch-sized timestamp.
            return json.loads(attempt, object_hook=hook, parse_float=Decimal, strict=False), hook
        except RecursionError as error:
            raise InputError(f"{name} is nested too deeply to be read.") from error
        except json.JSONDecodeError as error:
            # An error within the last token, or in a string that never ends, means that the rest is missing.
            truncated = error.msg.startswith("Unterminated") or not re.search(r"[,}\]]", attempt[error.pos :][:4000])
            problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}"
        except (ValueError, InvalidOperation):
            truncated = False
            problem = "a number is too large"
    if not re.search(r'"(traceEvents|schemaVersion|deviceProperties|ph)"\s*:', text):
        raise not_a_trace(name, "it has no traceEvents")
    if truncated:
        raise InputError(f"{name} was cut short: its JSON does not end. Copy or record it again.")
    raise InputError(f"{name} is not valid JSON: {problem}.")


def _with_repairs(text: str) -> Iterator[str]:
    """Yield the text as it is, and again after each repair that changes it."""
    yield text
    for pattern, replacement in _REPAIRS:
        repaired = re.sub(pattern, replacement, text)
        if repaired != text:
            text = repaired
            yield text
