"""The report's words and tables, for a pull request or a wiki."""

import re

from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.speedup import verdict
from lanework.engine.runs.run import Run

from ..present import sections, tables, wording


def markdown(run: Run) -> bytes:
    caveats = [*([run.error] if run.error else []), *run.notes]
    caveats += [f"{r.schedule} changes the maths: {r.maths_note}." for r in run.results if r.maths_note]
    findings = [f"- **{f.title}.** {_text(f.text)} {_text(f.advice)}" for f in diagnose(run)]
    command = wording.command(run)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", command))])
    blocks = [
        f"# {_text(wording.name(run))}",
        _text(f"{wording.provenance(run, recorded=False)}: {wording.setup(run)}."),
        f"**{_text(verdict(run))}**",
        *(f"> Note: {_text(caveat)}" for caveat in caveats),
        _table(tables.factors(run)),
        *(["## Diagnosis", "\n".join(findings)] if findings else []),
        *(block for section in sections.technique_sections(run) for block in _section(section)),
        "## What NVML saw",
        *([_table(tables.nvml(run))] if any(result.nvml.samples for result in run.results) else []),
        *map(_text, tables.nvml_gaps(run)),
        "## Training, and the numerical check",
        _table(tables.training(run)),
        "## Method",
        *map(_text, wording.method(run)),
        "\n".join(f"- {name}: {_text(value)}" for name, value in tables.environment(run)),
        f"{fence}\n{command}\n{fence}",
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _section(section: sections.Section) -> list[str]:
    return [f"## {_text(section.title)}", _text(section.text), *map(_table, section.tables)]


def _text(text: str) -> str:
    """Names stay text: no markup, no HTML, and no line break to end a table's row."""
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _table(table: tables.Table) -> str:
    rule = ["---", *["---:"] * (len(table.headers) - 1)]
    rows = [[_text(header) for header in table.headers], rule, *([_text(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
