"""Parses Protocol Buffers' text format without a schema, and keeps the line number of every field."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import InputError

MAX_BYTES = 8 * 2**20
MAX_NESTING = 32

_TOKEN = re.compile(
    r"""
      (?P<ignored>     [^\S\n]+ | \#[^\n]* )
    | (?P<newline>     \n )
    | (?P<string>      "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' )
    | (?P<word>        [\w.+-]+ )
    | (?P<punctuation> [{}<>\[\]:,;] )
    | (?P<invalid>     . )
    """,
    re.VERBOSE,
)
_CLOSING_BRACKET = {"{": "}", "<": ">"}


@dataclass(frozen=True)
class TextField:
    """A `name: value` pair, or a `name { ... }` block of further fields."""

    name: str
    value: "str | tuple[TextField, ...]"
    line: int
    value_line: int  # In a list, or after a line break, a value is not on the same line as its name.


class LineError(InputError):
    """An error at a known position, which an editor can mark. `line` counts from 1, and `word` is on that line."""

    def __init__(self, line: int, problem: str, word: str | None = None, file: str | None = None) -> None:
        location = f"{file}, line {line}" if file else f"line {line}"
        super().__init__(f"{location}: {problem}")
        self.line = line
        self.problem = problem
        self.word = word


def parse(text: str) -> tuple[TextField, ...]:
    """Return the top-level fields of a text. A list such as `dim: [1, 2]` gives one field for each value."""
    if len(text) > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    if "\0" in text:
        raise InputError("it is not a text file. Open a .prototxt; weights in a .caffemodel are not read.")
    return _TextParser(text).parse_file()


def quoted(text: str) -> str:
    """Quote the start of a text from the file, for an error message."""
    return repr(text[:40])


@dataclass(frozen=True)
class _TextToken:
    kind: str  # The name of a group in _TOKEN, or "end".
    text: str
    line: int

    def __str__(self) -> str:
        return "the end of the file" if self.kind == "end" else quoted(self.text)


def _tokenize(text: str) -> Iterator[_TextToken]:
    """Yield the tokens of a text, followed by "end" tokens for ever."""
    normalized = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    line = 1
    for match in _TOKEN.finditer(normalized):
        kind = match.lastgroup or ""
        if kind == "newline":
            line += 1
        elif kind == "invalid":
            raise LineError(line, _describe_invalid_character(match[0]), word=match[0])
        elif kind != "ignored":
            yield _TextToken(kind, match[0], line)
    while True:
        yield _TextToken("end", "", line)


def _describe_invalid_character(character: str) -> str:
    if character in "\"'":
        return "a quote is not closed."
    if character in "\u201c\u201d\u2018\u2019":
        return 'it has a curly quote. Use straight quotes, as in "conv1".'
    if character == "\ufffd":
        return "a character is not UTF-8. Save the file as UTF-8."
    return f"unexpected {character!r}."


class _TextParser:
    """A recursive-descent parser with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self._tokens = _tokenize(text)
        self._next = next(self._tokens)

    def parse_file(self) -> tuple[TextField, ...]:
        fields = []
        while self._next.kind != "end":
            fields += self._parse_field(depth=0)
        return tuple(fields)

    def _parse_block(self, opening: _TextToken, depth: int) -> tuple[TextField, ...]:
        """Parse the fields after an opening bracket, up to and including the closing one."""
        if depth > MAX_NESTING:
            raise LineError(opening.line, f"nested deeper than the limit of {MAX_NESTING} levels.")
        fields = []
        while not self._accept(_CLOSING_BRACKET[opening.text]):
            if self._next.kind == "end":
                raise LineError(opening.line, f"this {opening} is never closed.")
            fields += self._parse_field(depth)
        return tuple(fields)

    def _parse_field(self, depth: int) -> list[TextField]:
        """Parse a name and its value or list of values."""
        name = self._take()
        if name.kind != "word" or not name.text.isidentifier():
            raise LineError(name.line, f"expected a setting's name, but found {name}.", word=name.text)
        if not self._accept(":") and self._next.text not in ("{", "<", "["):
            raise LineError(name.line, f"expected ':' or '{{' after {name}, but found {self._next}.", word=name.text)

        def parse_one() -> TextField:
            value_line = self._next.line
            return TextField(name.text, self._parse_value(depth), name.line, value_line)

        fields = []
        if self._accept("["):
            while not self._accept("]"):
                fields.append(parse_one())
                self._accept(",")
        else:
            fields.append(parse_one())
        self._accept(",", ";")
        return fields

    def _parse_value(self, depth: int) -> str | tuple[TextField, ...]:
        token = self._take()
        if token.text in _CLOSING_BRACKET:
            return self._parse_block(token, depth + 1)
        if token.kind == "word":
            return token.text
        if token.kind != "string":
            raise LineError(token.line, f"expected a value, but found {token}.")
        parts = [token.text[1:-1]]
        while self._next.kind == "string":  # Adjacent strings are concatenated, as in C.
            parts.append(self._take().text[1:-1])
        return re.sub(r"""\\(["'\\])""", r"\1", "".join(parts))

    def _take(self) -> _TextToken:
        token = self._next
        self._next = next(self._tokens)
        return token

    def _accept(self, *punctuation: str) -> bool:
        """Consume the next token if it is one of these, and return whether it was."""
        if self._next.text not in punctuation:
            return False
        self._take()
        return True
