"""Names the files that are saved from a run, so that those of different runs can be told apart in one folder."""

from lanework.engine.runs.folders import slug
from lanework.engine.runs.run import RunHeader

from . import wording


def file_stem(run: RunHeader) -> str:
    """Return a file name without its extension, such as `lenet-batch-32-2026-03-14`."""
    return f"{slug(wording.name(run))}-batch-{run.settings.batch}-{run.created:%Y-%m-%d}"


def comparison_file_stem(first: RunHeader, second: RunHeader) -> str:
    return f"{file_stem(first)}-vs-{file_stem(second)}"
