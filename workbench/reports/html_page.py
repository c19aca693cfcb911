"""One interactive HTML file that opens offline."""

from lanework.engine.results import Run

from ..render import render, standalone


def html_page(run: Run) -> bytes:
    return standalone(run.title or run.network, render("run", run=run, recorded=False, key="report"))
