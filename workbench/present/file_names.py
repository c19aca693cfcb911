"""Names the files that are saved from a run, so that those of different runs can be told apart in one folder."""

from pathlib import PurePosixPath

from lanework.engine.runs.folders import slug
from lanework.engine.runs.run import RunHeader

from . import wording


def file_stem(run: RunHeader) -> str:
    """Return a file name without its extension, such as `lenet-batch-32-2026-03-14`."""
    kind = "-predicted" if run.predicted else ""
    return f"{slug(wording.name(run))}{kind}-batch-{run.settings.batch}-{run.created:%Y-%m-%d}"


def comparison_file_stem(first: RunHeader, second: RunHeader) -> str:
    return f"{file_stem(first)}-vs-{file_stem(second)}"


def network_file_name(run: RunHeader) -> str:
    """Return a name for the run's network text. It is safe even if the Run was uploaded, and names any network."""
    file = PurePosixPath(wording.network_name(run.settings.network).partition(":")[0])
    return slug(file.stem) + (".py" if file.suffix == ".py" else ".prototxt")
