"""Typed access to the settings in a parsed block. Every error names the line and the word that caused it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .text_format import LineError, TextField, quoted
from .vocabulary import KNOWN_SETTINGS, LAYER_BLOCKS, TOP_LEVEL_BLOCK

_MAX_INT32 = 2**31 - 1
_MAX_FLOAT32 = 3e38
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class PrototxtBlock:
    """The fields between a pair of braces, or those of the whole file.

    A method in the plural returns every value of a repeated setting. One in the singular returns the only value, or
    the default if the setting is absent.
    """

    def __init__(self, fields: tuple[TextField, ...], line: int = 1, kind: str = TOP_LEVEL_BLOCK) -> None:
        self.line = line
        self.kind = kind  # The name before the braces, such as "convolution_param".
        self._fields: dict[str, list[TextField]] = defaultdict(list)
        for field in fields:
            self._fields[field.name].append(field)
        self._blocks_read: dict[str, list[PrototxtBlock]] = {}

    def has(self, name: str) -> bool:
        return name in self._fields

    def setting_names(self) -> list[str]:
        return list(self._fields)

    def blocks(self, name: str) -> list["PrototxtBlock"]:
        if name not in self._blocks_read:
            blocks = []
            for field in self._fields_named(name):
                if isinstance(field.value, str):
                    raise LineError(field.line, f"{name} needs a block in braces, not {quoted(field.value)}.", name)
                blocks.append(PrototxtBlock(field.value, field.line, name))
            self._blocks_read[name] = blocks
        return self._blocks_read[name]

    def block(self, name: str) -> "PrototxtBlock":
        """Return the inner block with this name. If there is none, return an empty one, which gives the defaults."""
        blocks = self.blocks(name)
        if len(blocks) > 1:
            raise self.error(f"{name} is given twice.", name, position=1)
        return blocks[0] if blocks else PrototxtBlock((), self.line, name)

    def texts(self, name: str) -> list[str]:
        return [value.text for value in self._values(name)]

    def text(self, name: str, default: str = "") -> str:
        return self._only_value(name, default).text

    def integers(self, name: str, *, minimum: int = -_MAX_INT32) -> list[int]:
        return [value.as_integer(minimum) for value in self._values(name)]

    def integer(self, name: str, default: int | None = None, *, minimum: int = -_MAX_INT32) -> int:
        """Return an integer setting. Without a default, the setting is required."""
        if default is None and not self.has(name):
            raise self.missing_error(f"{name} is missing.")
        return self._only_value(name, str(default)).as_integer(minimum)

    def numbers(self, name: str) -> list[float]:
        return [value.as_number() for value in self._values(name)]

    def number(self, name: str, default: float, *, minimum: float = -math.inf, maximum: float = math.inf) -> float:
        value = self._only_value(name, str(default))
        number = value.as_number()
        if not minimum <= number <= maximum:
            raise value.error(f"between {minimum:g} and {maximum:g}")
        return number

    def flags(self, name: str) -> list[bool]:
        return [value.as_flag() for value in self._values(name)]

    def flag(self, name: str, default: bool) -> bool:
        return self._only_value(name, str(default)).as_flag()

    def choice(self, name: str, choices: Sequence[str], default: str | None = None, *, first_number: int = 0) -> str:
        """Return an enum setting, which the file may give by name or by number. The default is the first choice."""
        value = self._only_value(name, default or choices[0])
        for number, choice in enumerate(choices, start=first_number):
            if value.text.lower() in (choice.lower(), str(number)):
                return choice
        raise value.error(f"one of {', '.join(choices)}")

    def line_of(self, name: str, position: int = 0) -> int:
        """Return the line of a setting's value. `position` chooses among the values of a repeated setting."""
        return self._fields_named(name)[position].value_line

    def error(self, problem: str, setting: str | None = None, position: int = 0) -> LineError:
        """Return an error that points at a setting's value or, if the block lacks it, at the block's first line."""
        if setting is None or position >= len(self._fields_named(setting)):
            return LineError(self.line, problem)
        field = self._fields_named(setting)[position]
        if isinstance(field.value, str):
            return LineError(field.value_line, problem, word=field.value)
        return LineError(field.line, problem, word=setting)

    def missing_error(self, problem: str) -> LineError:
        """Return an error for something that is missing. An unknown setting is probably that thing, so point at it."""
        field = next(self.unknown_fields(), None)
        if field is None:
            return self.error(problem)
        return LineError(field.line, f"{field.name!r} is not a setting of {self.kind}, and {problem}", word=field.name)

    def unknown_fields(self) -> Iterator[TextField]:
        """Yield the fields whose names this kind of block does not have."""
        for name, fields in self._fields.items():
            if name not in KNOWN_SETTINGS[self.kind]:
                yield from fields

    def unread_param_blocks(self) -> Iterator[TextField]:
        """Yield the `..._param` blocks that nothing has read. After a layer's rule has run, its type ignores these."""
        for name, fields in self._fields.items():
            if name.endswith("_param") and name in KNOWN_SETTINGS[self.kind] and name not in self._blocks_read:
                yield from fields

    def walk(self) -> Iterator["PrototxtBlock"]:
        """Yield this block and, recursively, every known block in it, except for layers. This marks none as read."""
        yield self
        for name, fields in self._fields.items():
            if name in LAYER_BLOCKS or name not in KNOWN_SETTINGS or name not in KNOWN_SETTINGS[self.kind]:
                continue
            for field in fields:
                if not isinstance(field.value, str):
                    yield from PrototxtBlock(field.value, field.line, name).walk()

    def _fields_named(self, name: str) -> list[TextField]:
        return self._fields.get(name, [])

    def _values(self, name: str) -> list["_SettingValue"]:
        values = []
        for field in self._fields_named(name):
            if not isinstance(field.value, str):
                raise LineError(field.line, f"{name} needs a value, not a block.", word=name)
            values.append(_SettingValue(name, field.value, field.value_line))
        return values

    def _only_value(self, name: str, default: str) -> "_SettingValue":
        values = self._values(name)
        if len({value.text for value in values}) > 1:
            raise LineError(values[-1].line, f"{name} is given twice, with different values.", word=name)
        return values[0] if values else _SettingValue(name, default, self.line)


@dataclass(frozen=True)
class _SettingValue:
    """One value of a setting, as it is written in the file."""

    setting: str
    text: str
    line: int

    def error(self, expected: str) -> LineError:
        return LineError(self.line, f"{self.setting} must be {expected}, not {quoted(self.text)}.", word=self.text)

    def as_flag(self) -> bool:
        if self.text.lower() not in _BOOLEANS:
            raise self.error("true or false")
        return _BOOLEANS[self.text.lower()]

    def as_number(self) -> float:
        try:
            number = float(self.text.removesuffix("f").removesuffix("F"))  # The format allows C's "0.5f".
        except ValueError:
            raise self.error("a number") from None
        if math.isnan(number) or abs(number) >= _MAX_FLOAT32:
            raise self.error("a number")
        return number

    def as_integer(self, minimum: int) -> int:
        number = self.as_number()
        if not (number.is_integer() and minimum <= number <= _MAX_INT32):
            lower_bound = "" if minimum == -_MAX_INT32 else f" from {minimum}"
            raise self.error(f"a whole number{lower_bound} up to {_MAX_INT32:,}")
        return int(number)
