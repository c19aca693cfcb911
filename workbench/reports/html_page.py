"""Exports a run as one interactive HTML file that opens offline."""

from lanework.engine.runs.run import Run

from ..present import wording
from ..present.render import standalone
from ..present.run_view import run_html


def html_page(run: Run) -> bytes:
    """Return the run's report as an HTML file."""
    return standalone(wording.name(run), run_html(run, recorded=False, key="report"))
