"""Protocol Buffers' text format, read without a schema, with the line of every field."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import InputError

MAX_BYTES = 8 * 2**20
MAX_NESTING = 32
_TOKEN = re.compile(
    r"""(?P<skip>[^\S\n]+|\#[^\n]*)|(?P<newline>\n)|(?P<string>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
    r"""|(?P<word>[\w.+-]+)|(?P<mark>[{}<>\[\]:,;])|(?P<stray>.)"""
)
_CLOSERS = {"{": "}", "<": ">"}
_STRAYS = {
    **dict.fromkeys("\"'", "a quote is not closed."),
    **dict.fromkeys("\u201c\u201d\u2018\u2019", 'it has a curly quote. Use straight ones, as in "conv1".'),
    "\ufffd": "a character is not UTF-8. Save the file as UTF-8.",
}


@dataclass(frozen=True)
class Field:
    name: str
    value: "str | tuple[Field, ...]"
    line: int
    value_line: int  # In a list, or after a line break, a value is not on its name's line.


class LineError(InputError):
    """A fault at a known place, which an editor can mark: `line` counts from 1, and `word` stands on it."""

    def __init__(self, line: int, problem: str, word: str | None = None, file: str | None = None) -> None:
        super().__init__(f"{f'{file}, ' if file else ''}line {line}: {problem}")
        self.line, self.problem, self.word = line, problem, word


class _Token(NamedTuple):
    kind: str
    text: str
    line: int

    def __str__(self) -> str:
        return "the end of the file" if self.kind == "end" else repr(self.text[:40])


def parse(text: str) -> tuple[Field, ...]:
    if len(text) > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    if "\0" in text:
        raise InputError("it is not a text file. Open a .prototxt; weights in a .caffemodel are not read.")
    return _Parser(text).message(None, 0)


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for match in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))):
        kind = match.lastgroup or ""
        if kind == "newline":
            line += 1
        elif kind == "stray":
            raise LineError(line, _STRAYS.get(match[0], f"unexpected {match[0]!r}."), match[0])
        elif kind != "skip":
            yield _Token(kind, match[0], line)
    while True:
        yield _Token("end", "", line)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._next = next(self._tokens)

    def message(self, opener: _Token | None, depth: int) -> tuple[Field, ...]:
        if opener and depth > MAX_NESTING:
            raise LineError(opener.line, f"nested deeper than the limit of {MAX_NESTING} levels.")
        fields: list[Field] = []
        while not (self._accept(_CLOSERS[opener.text]) if opener else self._next.kind == "end"):
            name = self._take()
            if name.kind == "end" and opener:
                raise LineError(opener.line, f"this {opener} is never closed.")
            if name.kind != "word" or not name.text.isidentifier():
                raise LineError(name.line, f"expected a setting's name, and found {name}.", name.text)
            if not self._accept(":") and self._next.text not in ("{", "<", "["):
                raise LineError(name.line, f"expected ':' or '{{' after {name}, and found {self._next}.", name.text)
            fields += [Field(name.text, value, name.line, line) for line, value in self._values(depth)]
            self._accept(",", ";")
        return tuple(fields)

    def _values(self, depth: int) -> Iterator[tuple[int, str | tuple[Field, ...]]]:
        if not self._accept("["):
            yield self._next.line, self._value(depth)
            return
        while not self._accept("]"):
            yield self._next.line, self._value(depth)
            self._accept(",")

    def _value(self, depth: int) -> str | tuple[Field, ...]:
        token = self._take()
        if token.text in _CLOSERS:
            return self.message(token, depth + 1)
        if token.kind == "word":
            return token.text
        if token.kind != "string":
            raise LineError(token.line, f"expected a value, and found {token}.")
        parts = [token.text[1:-1]]
        while self._next.kind == "string":  # Neighbouring strings join, as in C.
            parts.append(self._take().text[1:-1])
        return re.sub(r"""\\(["'\\])""", r"\1", "".join(parts))

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _accept(self, *marks: str) -> bool:
        return self._next.text in marks and bool(self._take())
