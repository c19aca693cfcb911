"""Which uses of a call's result count as only comparing it."""

import sys
from types import SimpleNamespace

import pytest

from lanework.engine.capture.draws.comparisons import is_only_compared

COMPARED = [
    "return draw() < p",
    "return config.rate * 2 >= source.draw(0, abs(p), high=1)",
    "return draw() < config.rates[0] / max(p, 1)",
    "return 0 < draw() <= p",
    "r = draw() if p else 1\nif p and r < config.rate: return 1\nreturn r == 0 or 0 < r < 1",
    "draw()",
]
USED = [
    "return draw()",
    "return draw() * 2 < p",
    "return abs(draw()) < p",
    "return p < max(p, draw())",
    "return config.rates[draw()] < p",
    "return draw().real < p",
    "return max(map(draw, [1])) < p",
    "config.last = draw()",
    "r = draw()\nreturn r < p and r",
    "r = draw()\nother = r\nreturn other < p",
    "r = draw()\nreturn (lambda: r)() < p",
    "r = draw()\nreturn locals()",
    "return (r := draw()) < p, r",
    "return (draw() or 1) < p",
]


@pytest.mark.parametrize("body", [*COMPARED, *USED])
def test_only_comparisons_are_accepted(body):
    verdicts = []

    def draw(*args, **kwargs):
        verdicts.append(is_only_compared(sys._getframe(1), "draw"))
        return 0

    names = {"draw": draw, "source": SimpleNamespace(draw=draw), "config": SimpleNamespace(rate=0.5, rates=[0.5])}
    exec("def step(p):\n " + body.replace("\n", "\n "), names)
    names["step"](0.5)
    assert verdicts == [body in COMPARED]
