"""A Run or a profiler trace as a file for someone else. Each form has a line in FORMS or TRACE_FORMS."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import write_atomically

from ..present.trace_view import TraceView
from .chrome_trace import chrome_trace
from .csv_table import csv_table
from .html_page import html_page
from .markdown import markdown
from .trace_reports import trace_csv, trace_html, trace_markdown

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Form(Generic[Subject]):
    title: str
    mime: str
    write: Callable[[Subject], bytes]


FORMS: dict[str, Form[Run]] = {
    ".html": Form("HTML report", "text/html", html_page),
    ".csv": Form("CSV", "text/csv", csv_table),
    ".md": Form("Markdown", "text/markdown", markdown),
    ".trace.json": Form("Chrome trace", "application/json", chrome_trace),
}
TRACE_FORMS: dict[str, Form[TraceView]] = {
    ".html": Form("HTML report", "text/html", trace_html),
    ".md": Form("Markdown", "text/markdown", trace_markdown),
    ".csv": Form("CSV", "text/csv", trace_csv),
}


def form_for(path: Path, forms: Mapping[str, Form[Subject]]) -> Form[Subject]:
    form = next((form for ending, form in forms.items() if path.name.lower().endswith(ending)), None)
    if form is None:
        raise InputError(f"Cannot tell which report {path.name} should be. End its name with {', '.join(forms)}.")
    return form


def write_report(run: Run, path: Path) -> None:
    write_atomically(path, form_for(path, FORMS).write(run))
