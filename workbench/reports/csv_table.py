"""Exports a run as CSV, with one row per schedule and unrounded numbers. A value that was not measured is empty."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from lanework.engine.analysis.speedup import factors, samples_per_second
from lanework.engine.runs.run import Run, ScheduleResult

from ..present import wording

# Where a cell could start with a formula. In many locales, Excel also starts a new cell at a semicolon.
_FORMULA_START = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])""")


def csv_table(run: Run) -> bytes:
    """Return the run's results as a CSV file."""
    return csv_of_runs([run])


def csv_of_runs(runs: Iterable[Run]) -> bytes:
    """Return the results of several runs as one CSV file."""
    rows = []
    for run in runs:
        status = {"status": run.status, "disturbed": run.disturbed, "error": run.error}
        last_columns = status | _prediction_columns(run)
        rows += [_run_columns(run) | _schedule_columns(run, result) | last_columns for result in run.results]
    return as_csv(rows, list(dict.fromkeys(column for row in rows for column in row)))


def as_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> bytes:
    """Return rows as a CSV file that is safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape_formula(value) for column, value in row.items()})
    return text.getvalue().encode()


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text such as `=1+1`, which a spreadsheet would otherwise run as a formula."""
    return _FORMULA_START.sub("'", value) if isinstance(value, str) else value


def _run_columns(run: Run) -> dict[str, object]:
    return {
        "run": wording.name(run),
        "network": run.network,
        "device": run.device.name,
        "figures": wording.figures_are(run),
        "predicted_at" if run.predicted else "measured_at": run.created.isoformat(),
        "batch": run.settings.batch,
        "micro_batches": run.settings.accumulate,
        "precision": run.settings.precision,
        "data": run.workload.data,
    }


def _prediction_columns(run: Run) -> dict[str, object]:
    facts = run.predicted
    if facts is None:
        return {}
    errors = {"speedup": facts.speedup_error, "step": facts.step_time_error, "memory": facts.peak_memory_error}
    columns: dict[str, object] = {}
    for name, error in errors.items():
        columns |= {f"{name}_error_median": error.median, f"{name}_error_worst": error.worst}
    return columns | {"unfamiliar_share": facts.unfamiliar_share}


def _schedule_columns(run: Run, result: ScheduleResult) -> dict[str, object]:
    split = factors(run, result)
    low, high = result.speedup_interval or (None, None)
    return {
        "schedule": result.schedule,
        "fused": result.fused,
        "lanes": result.lanes,
        "fragments": result.fragments,
        "step_ms": result.step_ms,
        "speedup": result.speedup,
        "speedup_low": low,
        "speedup_high": high,
        "launch_factor": split.launch,
        "rewrite_factor": split.rewrites,
        "overlap_factor": split.overlap,
        "overlap_share": result.overlap_share,
        "samples_per_s": samples_per_second(run, result),
        "peak_memory_mib": result.peak_memory_mib,
        "energy_j_per_step": result.nvml.energy_j_per_step,
        "utilization_percent": result.nvml.utilization_percent,
        "sm_activity_percent": result.nvml.sm_activity_percent,
        "power_w": result.nvml.power_w,
        "last_loss": result.losses[-1] if result.losses else None,
        "accuracy": result.accuracy,
        "held_out_loss": result.held_out_loss,
        "same_maths": result.same_maths,
        "check_passed": result.check.passed if result.check else None,
    }
