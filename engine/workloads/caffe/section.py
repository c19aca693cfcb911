"""Typed access to a parsed block. Each error names the line of the value or the word at fault."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .text_format import Field, LineError
from .vocabulary import NAMES, NET, OTHER_LAYERS_SETTINGS, meant_by

_LARGEST = 2**31 - 1
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_SPELLINGS_CHECKED = 200  # Each takes a search, and a file may hold a million.


class Section:
    def __init__(self, fields: tuple[Field, ...], line: int = 1, block: str = NET) -> None:
        self.line, self._block = line, block
        self._fields: dict[str, list[Field]] = defaultdict(list)
        for field in fields:
            self._fields[field.name].append(field)
        self._children: dict[str, list[Section]] = {}

    def error(self, problem: str, setting: str | None = None, position: int = 0) -> LineError:
        """At the value of `setting`, if the block has it, and otherwise at the block's first line."""
        if setting is None or position >= len(self._take(setting)):
            return LineError(self.line, problem)
        field = self._take(setting)[position]
        if isinstance(field.value, str):
            return LineError(field.value_line, problem, field.value)
        return LineError(field.line, problem, setting)

    def line_of(self, setting: str, position: int = 0) -> int:
        return self._take(setting)[position].value_line

    def lacking(self, problem: str) -> LineError:
        """Something is missing. If a name here means nothing, it is probably that thing under a wrong name."""
        for field in self.unknown():
            return LineError(field.line, f"{field.name!r} is no setting of {self._block}, and {problem}", field.name)
        return self.error(problem)

    def has(self, name: str) -> bool:
        return name in self._fields

    def sections(self, name: str) -> list["Section"]:
        if name not in self._children:
            self._children[name] = []
            for field in self._take(name):
                if isinstance(field.value, str):
                    raise LineError(field.line, f"{name} needs a block in braces, not {field.value[:40]!r}.", name)
                self._children[name].append(Section(field.value, field.line, name))
        return self._children[name]

    def section(self, name: str) -> "Section":
        found = self.sections(name)
        if len(found) > 1:
            raise self.error(f"{name} is given twice.", name, 1)
        return found[0] if found else Section((), self.line, name)

    def texts(self, name: str) -> list[str]:
        return [text for text, _ in self._scalars(name)]

    def text(self, name: str, default: str = "") -> str:
        return self._single(name, default)[0]

    def integers(self, name: str, least: int = -_LARGEST) -> list[int]:
        return [_integer(name, text, line, least) for text, line in self._scalars(name)]

    def integer(self, name: str, default: int | None = None, least: int = -_LARGEST) -> int:
        if default is None and not self.has(name):
            raise self.lacking(f"{name} is missing.")
        return _integer(name, *self._single(name, str(default)), least)

    def numbers(self, name: str) -> list[float]:
        return [_number(name, text, line) for text, line in self._scalars(name)]

    def number(self, name: str, default: float, least: float = -math.inf, most: float = math.inf) -> float:
        text, line = self._single(name, str(default))
        if not least <= (value := _number(name, text, line)) <= most:
            raise LineError(line, f"{name} must lie between {least:g} and {most:g}, not at {value:g}.", text)
        return value

    def flags(self, name: str) -> list[bool]:
        return [_flag(name, text, line) for text, line in self._scalars(name)]

    def flag(self, name: str, default: bool) -> bool:
        return _flag(name, *self._single(name, str(default)))

    def choice(self, name: str, choices: Sequence[str], default: str | None = None, *, first: int = 0) -> str:
        """An enumeration, by name or by number. `first` is the number of its first choice."""
        text, line = self._single(name, default or choices[0])
        for number, choice in enumerate(choices, first):
            if text.lower() in (choice.lower(), str(number)):
                return choice
        raise LineError(line, f"{name} must be one of {', '.join(choices)}, not {text[:40]!r}.", text)

    def unknown(self) -> Iterator[Field]:
        return (field for name, same in self._fields.items() if name not in NAMES[self._block] for field in same)

    def unused(self) -> Iterator[Field]:
        """Once a layer has been read: the blocks of settings that its type has no use for."""
        for name, same in self._fields.items():
            if name.endswith("_param") and name in NAMES[self._block] and name not in self._children:
                yield from same

    def with_inner(self) -> Iterator["Section"]:
        """It, and every known block inside it but layers."""
        yield self
        for name, same in self._fields.items():
            if name in NAMES[self._block] and name in NAMES and name not in ("layer", "layers"):
                for field in same:
                    if not isinstance(field.value, str):
                        yield from Section(field.value, field.line, name).with_inner()

    def misspellings(self, checked: set[tuple[str, str]]) -> Iterator[LineError]:
        """`checked` collects the unknown names that have been looked at, so that each is looked at once."""
        for field in self.unknown():
            if (self._block, field.name) not in checked and len(checked) < _SPELLINGS_CHECKED:
                checked.add((self._block, field.name))
                meant = field.name not in OTHER_LAYERS_SETTINGS and meant_by(field.name, NAMES[self._block])
                if meant:
                    problem = f"{field.name!r} is no setting of {self._block}. Did you mean {meant!r}?"
                    yield LineError(field.line, problem, field.name)
                elif self._block in ("layer", "layers") and (homes := self._homes_of(field.name)):
                    yield LineError(field.line, f"{field.name!r} belongs inside {homes[0]} {{ }}.", field.name)

    def _homes_of(self, setting: str) -> list[str]:
        blocks = (name for name in self._fields if name.endswith("_param"))
        return [name for name in blocks if setting != "engine" and setting in NAMES.get(name, ())]

    def _take(self, name: str) -> list[Field]:
        return self._fields.get(name, [])

    def _scalars(self, name: str) -> list[tuple[str, int]]:
        scalars = []
        for field in self._take(name):
            if not isinstance(field.value, str):
                raise LineError(field.line, f"{name} needs a value, not a block.", name)
            scalars.append((field.value, field.value_line))
        return scalars

    def _single(self, name: str, default: str) -> tuple[str, int]:
        found = self._scalars(name)
        if len({text for text, _ in found}) > 1:
            raise LineError(found[-1][1], f"{name} is given twice, with different values.", name)
        return found[0] if found else (default, self.line)


def _flag(name: str, text: str, line: int) -> bool:
    if text.lower() not in _FLAGS:
        raise LineError(line, f"{name} must be true or false, not {text[:40]!r}.", text)
    return _FLAGS[text.lower()]


def _number(name: str, text: str, line: int) -> float:
    try:
        value = float(text.removesuffix("f").removesuffix("F"))
    except ValueError:
        value = math.nan
    if not abs(value) < 3e38:
        raise LineError(line, f"{name} must be a number, not {text[:40]!r}.", text)
    return value


def _integer(name: str, text: str, line: int, least: int) -> int:
    value = _number(name, text, line)
    if not (value.is_integer() and least <= value <= _LARGEST):
        bounds = "" if least == -_LARGEST else f" from {least}"
        raise LineError(line, f"{name} must be a whole number{bounds} up to {_LARGEST:,}, not {text[:40]!r}.", text)
    return int(value)
