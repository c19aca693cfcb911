"""Exports a run, or a comparison of two, as one interactive HTML file that opens offline."""

from markupsafe import Markup

from lanework.engine.runs.run import Run

from ..present import wording
from ..present.front_page import front_page_html
from ..present.render import render, standalone
from ..present.run_view import run_html
from ..present.two_runs_view import two_runs_html


def html_page(run: Run) -> bytes:
    """Return the run's report as an HTML file: a page that can be read alone, and then the evidence."""
    evidence = run_html(run, recorded=False, key="report", with_summary=False)
    body = render("report", front_page=Markup(front_page_html(run)), evidence=Markup(evidence))
    return standalone(wording.name(run), body)


def comparison_page(first: Run, second: Run) -> bytes:
    """Return the comparison of two runs as an HTML file."""
    title = f"{wording.name(first)} and {wording.name(second)}"
    return standalone(title, two_runs_html(first, second, "report", as_report=True))
