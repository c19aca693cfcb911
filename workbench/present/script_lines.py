"""Groups the lines that a script must change before more of its step can be replayed."""

from dataclasses import dataclass

from lanework.engine.runs.run import QuotedLine, Run


@dataclass(frozen=True)
class ScriptChange:
    """One cause of graph breaks, and everywhere that it occurs."""

    cause: str
    lines: list[QuotedLine]
    subjects: list[str]  # The layers in which it occurs on no known line.


def script_changes(run: Run) -> list[ScriptChange]:
    changes: dict[str, ScriptChange] = {}
    facts = run.script or run.training
    for item in facts.lines_to_change if facts else ():
        change = changes.setdefault(item.cause, ScriptChange(item.cause, lines=[], subjects=[]))
        change.lines.extend(line for line in item.lines if line not in change.lines)
        if not item.lines and item.subject not in change.subjects:
            change.subjects.append(item.subject)
    return list(changes.values())
