"""Builds the settings for profiling a training script."""

from pathlib import Path

from lanework.engine.errors import InputError
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL, EAGER, ScheduleSpec
from lanework.engine.spec.settings import Settings

PROFILED_SCHEDULES = (EAGER, BASELINE, BRANCH_PARALLEL)


def script_settings(script: Path, schedules: str, fuse: bool) -> Settings:
    """Return the settings for profiling `script` under the comma-separated `schedules`, or raise InputError."""
    if not script.is_file():
        raise InputError(f"There is no file {script}. Name a training script, such as train.py, before its arguments.")
    settings = Settings.parse(network=str(script), schedules=(EAGER, *schedules.split(",")), fuse=fuse)
    for name in settings.schedules:
        if ScheduleSpec.parse(name).splits_batch_by:
            raise InputError(f"{name} cuts the batch, but a script's step is recorded whole. Try {BRANCH_PARALLEL}.")
    return settings
