"""The report's words and tables, for a pull request or a wiki."""

import re
from collections.abc import Sequence

from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.speedup import marks, verdict
from lanework.engine.runs.run import Run

from ..present import sections, tables, wording


def markdown(run: Run) -> bytes:
    caveats = [*([run.error] if run.error else []), *run.notes]
    caveats += [f"{r.schedule} changes the maths: {r.maths_note}." for r in run.results if r.maths_note]
    findings = [f"- **{f.title}.** {md_text(f.text)} {md_text(f.advice)}" for f in diagnose(run)]
    command = wording.command(run)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", command))])
    blocks = [
        f"# {md_text(wording.name(run))}",
        md_text(f"{wording.provenance(run, recorded=False)}: {wording.setup(run)}."),
        f"**{md_text(verdict(run))}**",
        *([f"> **This run is marked as {mark}.**"] if (mark := " and ".join(marks(run))) else []),
        *(f"> Note: {md_text(caveat)}" for caveat in caveats),
        md_table(*tables.factors(run)),
        *(["## Diagnosis", "\n".join(findings)] if findings else []),
        *(block for section in sections.technique_sections(run) for block in _section(section)),
        "## What NVML saw",
        *([md_table(*tables.nvml(run))] if any(result.nvml.samples for result in run.results) else []),
        *map(md_text, tables.nvml_gaps(run)),
        "## Training, and the numerical check",
        md_table(*tables.training(run)),
        "## Method",
        *map(md_text, wording.method(run)),
        "\n".join(f"- {name}: {md_text(value)}" for name, value in tables.environment(run)),
        f"{fence}\n{command}\n{fence}",
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _section(section: sections.Section) -> list[str]:
    return [f"## {md_text(section.title)}", md_text(section.text), *(md_table(*table) for table in section.tables)]


def md_text(text: str) -> str:
    """Names stay text: no markup, no HTML, and no line break to end a table's row."""
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", re.sub(r"[^\S\xa0]+", " ", text).strip())
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def md_table(headers: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> str:
    rule = ["---" if at < words else "---:" for at in range(len(headers))]
    lines = [list(map(md_text, headers)), rule, *(list(map(md_text, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
