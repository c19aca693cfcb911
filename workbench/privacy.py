"""Hide the server's folder names from visitors, who see each file by its name alone.

Folders are hidden from everyone on a server started with `--host`, and from whoever a caller names with
`hide_folders`: the guests of a local server.
"""

import os
import re
from typing import Any

from lanework.engine.runs.run import Run

HOSTED_VARIABLE = "_LANEWORK_HOSTED"
# Matches from the start of a path (`/`, `~/`, `../` or `C:\`) to its last separator. Folder names may contain spaces.
_FOLDERS = re.compile(
    r"""(?<![^\s'"(,=])(?:[A-Za-z]:|~|\.{1,2})?[/\\](?:[^\s/\\'":][^\n/\\'":,]*[/\\](?=[^\s:]))*(?=[^\s/])"""
)
_RESULT_NOTES = {"timeline_note", "fusion_note", "maths_note"}


def is_hosted() -> bool:
    """Return whether this process is a shared server, started with `--host`."""
    return HOSTED_VARIABLE in os.environ


def visible(text: str, *, hide_folders: bool = False) -> str:
    """Return `text` as a visitor may see it: `Cannot read /srv/me/net.py` becomes `Cannot read net.py`."""
    return without_folders(text) if hide_folders or is_hosted() else text


def without_folders(value: Any) -> Any:
    """Remove the folders from every path in a string, or in the strings of a dumped pydantic model."""
    if isinstance(value, dict):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(without_folders(item) for item in value)
    if isinstance(value, str):
        return _FOLDERS.sub("", value)
    return value


def run_without_folders(run: Run) -> Run:
    """Return a copy of `run` whose paths have no folders.

    Layers and kernels are skipped, because they make up most of a Run and contain no paths. The network's text is
    skipped, because it must stay as it was written.
    """
    fields = without_folders(run.model_dump(exclude={"results": True, "network_text": True, "workload": {"layers"}}))
    fields["workload"]["layers"] = run.workload.layers
    fields["network_text"] = run.network_text
    fields["results"] = [
        result.model_copy(update=without_folders(result.model_dump(include=_RESULT_NOTES))) for result in run.results
    ]
    return Run.model_validate(fields)
