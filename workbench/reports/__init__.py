"""Exports a Run or a profiler trace as a file. RUN_FORMATS and TRACE_FORMATS list the formats by file extension."""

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
class ReportFormat(Generic[Subject]):
    """A kind of report. `write` returns the contents of the file."""

    title: str
    mime: str
    write: Callable[[Subject], bytes]


RUN_FORMATS: dict[str, ReportFormat[Run]] = {
    ".html": ReportFormat(title="HTML report", mime="text/html", write=html_page),
    ".csv": ReportFormat(title="CSV", mime="text/csv", write=csv_table),
    ".md": ReportFormat(title="Markdown", mime="text/markdown", write=markdown),
    ".trace.json": ReportFormat(title="Chrome trace", mime="application/json", write=chrome_trace),
}
TRACE_FORMATS: dict[str, ReportFormat[TraceView]] = {
    ".html": ReportFormat(title="HTML report", mime="text/html", write=trace_html),
    ".md": ReportFormat(title="Markdown", mime="text/markdown", write=trace_markdown),
    ".csv": ReportFormat(title="CSV", mime="text/csv", write=trace_csv),
}


def format_for(path: Path, formats: Mapping[str, ReportFormat[Subject]]) -> ReportFormat[Subject]:
    """Return the format that matches the extension of `path`, or raise InputError."""
    for extension, report_format in formats.items():
        if path.name.lower().endswith(extension):
            return report_format
    raise InputError(f"Cannot tell which report {path.name} should be. End its name with {', '.join(formats)}.")


def write_report(run: Run, path: Path) -> None:
    """Write a run's report in the format that the extension of `path` names."""
    write_atomically(path, format_for(path, RUN_FORMATS).write(run))
