"""One interactive HTML file that opens offline."""

from lanework.engine.runs.run import Run

from ..present import wording
from ..present.render import render, standalone


def html_page(run: Run) -> bytes:
    return standalone(wording.name(run), render("run", run=run, recorded=False, key="report"))
