"""Exports a run's text and tables as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Sequence

from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.script_gain import quoted_changes, script_notes, train_command, train_prediction
from lanework.engine.runs.run import Run

from ..present import prediction_wording, sections, tables, wording
from ..present.notices import RunNotices, notices_of
from ..present.summary import summarize


def markdown(run: Run) -> bytes:
    """Return the run's report as a Markdown file."""
    summary, notices = summarize(run), notices_of(run)
    blocks = [
        f"# {md_text(wording.name(run))}",
        md_text(summary.question),
        f"**{md_text(summary.verdict)}**",
        f"**{summary.cause_heading}:** {md_text(summary.cause)}",
        f"**Next:** {md_text(summary.next_step.text)}",
        *_caveats(run, notices),
        md_text(f"{wording.provenance(run, recorded=False)}, by Lanework: {wording.setup(run)}."),
        md_table(*tables.replayed_parts(run.training), words=3) if run.training else md_table(*tables.factors(run)),
        *map(md_text, notices.remarks),
    ]
    if run.script:
        blocks += ["## The script", *map(md_text, script_notes(run))]
    if prediction := train_prediction(run):
        blocks += [md_text(prediction), _code_block(train_command(run))]
    if run.training:
        blocks += map(md_text, [*run.training.findings, *quoted_changes(run.training.lines_to_change)])
    findings = [
        f"- **{finding.title}.** {md_text(finding.text)} {md_text(finding.advice)}" for finding in diagnose(run)
    ]
    if findings:
        blocks += ["## Diagnosis", "\n".join(findings)]

    for section in sections.technique_sections(run):
        blocks += [f"## {md_text(section.title)}", md_text(section.text)]
        blocks += [md_table(*table) for table in section.tables]

    if not (run.predicted or run.training):
        blocks += _training_blocks(run, notices)
    blocks += [
        "## Method",
        *map(md_text, wording.method(run)),
        "\n".join(f"- {name}: {md_text(value)}" for name, value in tables.environment(run)),
        _code_block(wording.command(run)),
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _training_blocks(run: Run, notices: RunNotices) -> list[str]:
    """Return the sections that only a run that really trained has."""
    blocks = ["## What NVML saw"]
    if any(result.nvml.samples for result in run.results):
        blocks.append(md_table(*tables.nvml(run)))
    return [
        *blocks,
        *map(md_text, tables.nvml_gaps(run)),
        "## Training, and the numerical check",
        md_table(*tables.training(run)),
        *map(md_text, notices.about_losses),
    ]


def _caveats(run: Run, notices: RunNotices) -> list[str]:
    """Return a block quote for each thing that a reader should know before trusting the figures."""
    quotes = [f"> {md_text(prediction_wording.accuracy(run))}"] if run.predicted else []
    if run.status != "complete":
        quotes.append(f"> **This run is marked as {run.status}.**")
    if run.disturbed:
        quotes.append("> **The machine was busy while this run was timed.**")
    notes = [run.error] if run.error else []
    notes += notices.problems
    if warning := prediction_wording.unfamiliar_warning(run):
        notes.append(warning)
    for result in run.results:
        if result.maths_note:
            notes.append(f"{result.schedule} changes the result: {result.maths_note}.")
    return quotes + [f"> Note: {md_text(note)}" for note in notes]


def _code_block(code: str) -> str:
    """Put code in a fence that is longer than any run of backticks inside it."""
    longest = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{code}\n{fence}"


def md_text(text: str) -> str:
    """Escape text so that it cannot become markup or HTML, or end a table's row with a line break."""
    one_line = re.sub(r"[^\S\xa0]+", " ", text).strip()  # Non-breaking spaces are kept.
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", one_line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def md_table(headers: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> str:
    """Return a Markdown table. The first `words` columns hold text and are left-aligned; the rest are right-aligned."""
    alignments = ["---" if column < words else "---:" for column in range(len(headers))]
    lines = [[md_text(header) for header in headers], alignments]
    lines += [[md_text(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
