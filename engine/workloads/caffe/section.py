"""Typed access to a parsed block, which remembers what was read so that the rest can be warned of."""

import math
from collections.abc import Iterator, Sequence

from ...errors import InputError
from .text_format import Field, at_line

_LARGEST = 2**31 - 1
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Section:
    def __init__(self, fields: tuple[Field, ...] = (), line: int = 1) -> None:
        self.line = line
        self._fields = fields
        self._read: set[str] = set()
        self._children: dict[str, list[Section]] = {}

    def error(self, problem: str) -> InputError:
        return at_line(self.line, problem)

    def has(self, name: str) -> bool:
        return any(field.name == name for field in self._fields)

    def ignore(self, *names: str) -> None:
        """Caffe knows these, but they do not bear on a training step here."""
        self._read.update(names)

    def sections(self, name: str) -> list["Section"]:
        if name not in self._children:
            self._children[name] = []
            for field in self._take(name):
                if isinstance(field.value, str):
                    raise at_line(field.line, f"{name} needs a block in braces, not {field.value[:40]!r}.")
                self._children[name].append(Section(field.value, field.line))
        return self._children[name]

    def section(self, name: str) -> "Section":
        found = self.sections(name)
        if len(found) > 1:
            raise found[1].error(f"{name} is given twice.")
        return found[0] if found else Section((), self.line)

    def texts(self, name: str) -> list[str]:
        return [text for text, _ in self._scalars(name)]

    def text(self, name: str, default: str = "") -> str:
        return self._single(name, default)[0]

    def integers(self, name: str, least: int = -_LARGEST) -> list[int]:
        return [_integer(name, text, line, least) for text, line in self._scalars(name)]

    def integer(self, name: str, default: int | None = None, least: int = -_LARGEST) -> int:
        if default is None and not self.has(name):
            raise self.error(f"{name} is missing.")
        return _integer(name, *self._single(name, str(default)), least)

    def numbers(self, name: str) -> list[float]:
        return [_number(name, text, line) for text, line in self._scalars(name)]

    def number(self, name: str, default: float, least: float = -math.inf, most: float = math.inf) -> float:
        text, line = self._single(name, str(default))
        if not least <= (value := _number(name, text, line)) <= most:
            raise at_line(line, f"{name} must lie between {least:g} and {most:g}, not at {value:g}.")
        return value

    def flag(self, name: str, default: bool) -> bool:
        text, line = self._single(name, str(default))
        if text.lower() not in _FLAGS:
            raise at_line(line, f"{name} must be true or false, not {text[:40]!r}.")
        return _FLAGS[text.lower()]

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        """An enumeration, by name or by number."""
        text, line = self._single(name, default or choices[0])
        for number, choice in enumerate(choices):
            if text.lower() in (choice.lower(), str(number)):
                return choice
        raise at_line(line, f"{name} must be one of {', '.join(choices)}, not {text[:40]!r}.")

    def unread(self) -> Iterator[Field]:
        yield from (field for field in self._fields if field.name not in self._read)
        for children in self._children.values():
            for child in children:
                yield from child.unread()

    def ignore_rest(self) -> None:
        self._read.update(field.name for field in self._fields)

    def _take(self, name: str) -> list[Field]:
        self._read.add(name)
        return [field for field in self._fields if field.name == name]

    def _scalars(self, name: str) -> list[tuple[str, int]]:
        scalars = []
        for field in self._take(name):
            if not isinstance(field.value, str):
                raise at_line(field.line, f"{name} needs a value, not a block.")
            scalars.append((field.value, field.line))
        return scalars

    def _single(self, name: str, default: str) -> tuple[str, int]:
        found = self._scalars(name)
        if len({text for text, _ in found}) > 1:
            raise at_line(found[-1][1], f"{name} is given twice, with different values.")
        return found[0] if found else (default, self.line)


def _number(name: str, text: str, line: int) -> float:
    try:
        value = float(text.removesuffix("f").removesuffix("F"))
    except ValueError:
        value = math.nan
    if not abs(value) < 3e38:
        raise at_line(line, f"{name} must be a number, not {text[:40]!r}.")
    return value


def _integer(name: str, text: str, line: int, least: int) -> int:
    value = _number(name, text, line)
    if not (value.is_integer() and least <= value <= _LARGEST):
        bounds = "" if least == -_LARGEST else f" from {least}"
        raise at_line(line, f"{name} must be a whole number{bounds} up to {_LARGEST:,}, not {text[:40]!r}.")
    return int(value)
