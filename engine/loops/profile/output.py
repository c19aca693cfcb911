"""Keeps the end of what a script prints, while letting all of it through."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_MAX_CHARACTERS = 20_000
_MAX_LINES = 60
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class ScriptOutput:
    """The end of standard output and standard error together, in the order in which Python wrote to them."""

    def __init__(self) -> None:
        self._text = ""

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with redirect_stdout(_Tee(sys.stdout, self)), redirect_stderr(_Tee(sys.stderr, self)):
            yield

    def append(self, text: str) -> None:
        self._text = (self._text + text)[-_MAX_CHARACTERS:]

    def tail(self, line_count: int = _MAX_LINES) -> str:
        """Return the last lines as a terminal would show them, so a progress bar gives only its latest state."""
        text = _TERMINAL_CODE.sub("", self._text).encode(errors="replace").decode()  # JSON has no lone surrogates.
        lines = [line.rstrip("\r").rpartition("\r")[2].rstrip() for line in text.split("\n")]
        return "\n".join([line for line in lines if line][-line_count:])


class _Tee:
    """Stands in for a text stream, and copies what is written to it."""

    def __init__(self, stream: TextIO, output: ScriptOutput) -> None:
        self._stream = stream
        self._output = output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        self._output.append(text)
        return count

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)
