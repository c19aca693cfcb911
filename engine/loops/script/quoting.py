"""Graph breaks as a Run stores them."""

import linecache
from collections.abc import Iterable

from ...errors import GraphBreak, UnreplayableError
from ...runs.run import LineToChange, QuotedLine


def lines_to_change(graph_breaks: Iterable[GraphBreak], doer: str) -> tuple[LineToChange, ...]:
    """Return each graph break once, with its cause as a sentence. `doer`, such as "The step", stands for its "it"."""
    return tuple(_line_to_change(item, doer) for item in UnreplayableError(graph_breaks).graph_breaks)


def _line_to_change(graph_break: GraphBreak, doer: str) -> LineToChange:
    first_word, _, rest = graph_break.cause.partition(" ")
    first_word = {"it": doer, "its": f"{doer}'s"}.get(first_word, first_word)
    return LineToChange(
        cause=f"{first_word.capitalize() if first_word.islower() else first_word} {rest}.",  # "cuDNN" stays as it is.
        subject=graph_break.subject,
        lines=tuple(
            QuotedLine(path=line.path, number=line.number, text=linecache.getline(*line).strip())
            for line in graph_break.lines
        ),
    )
