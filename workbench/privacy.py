"""On a shared server, visitors see files by their names alone, and never the server's folders."""

import os
import re
from typing import Any

from lanework.engine.runs.run import Run

HOSTED_VARIABLE = "_LANEWORK_HOSTED"
# From the start of a path (`/`, `~/`, `../` or `C:\`) to its last separator. A folder's name may have spaces in it.
_FOLDERS = re.compile(
    r"""(?<![^\s'"(,=])(?:[A-Za-z]:|~|\.{1,2})?[/\\](?:[^\s/\\'":][^\n/\\'":,]*[/\\](?=[^\s:]))*(?=[^\s/])"""
)


def is_hosted() -> bool:
    return HOSTED_VARIABLE in os.environ


def visible(text: str) -> str:
    """`Cannot read /srv/me/net.py` becomes `Cannot read net.py`."""
    return _FOLDERS.sub("", text) if is_hosted() else text


def visible_fields(value: Any) -> Any:
    """`visible`, for each text in a dumped model."""
    if isinstance(value, dict):
        return {key: visible_fields(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(map(visible_fields, value))
    return visible(value) if isinstance(value, str) else value


def visible_run(run: Run) -> Run:
    """Layers and kernels are left alone: they are most of a Run, and hold no paths."""
    if not is_hosted():
        return run
    facts = visible_fields(run.model_dump(exclude={"results": True, "workload": {"layers"}}))
    facts["workload"]["layers"] = run.workload.layers
    notes = {"timeline_note", "fusion_note", "maths_note"}
    results = [result.model_copy(update=visible_fields(result.model_dump(include=notes))) for result in run.results]
    return Run.model_validate(facts | {"results": results})
