"""A Run as a file for someone else. Each form has a module, and a line in FORMS."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import write_atomically

from .chrome_trace import chrome_trace
from .csv_table import csv_table
from .html_page import html_page
from .markdown import markdown


@dataclass(frozen=True)
class Form:
    title: str
    mime: str
    write: Callable[[Run], bytes]


FORMS = {
    ".html": Form("HTML report", "text/html", html_page),
    ".csv": Form("CSV", "text/csv", csv_table),
    ".md": Form("Markdown", "text/markdown", markdown),
    ".trace.json": Form("Chrome trace", "application/json", chrome_trace),
}


def write_report(run: Run, path: Path) -> None:
    form = next((form for ending, form in FORMS.items() if path.name.lower().endswith(ending)), None)
    if form is None:
        raise InputError(f"Cannot tell which report {path.name} should be. End its name with {', '.join(FORMS)}.")
    write_atomically(path, form.write(run))
