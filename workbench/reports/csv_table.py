"""A row a schedule, with unrounded numbers. What was not measured is left empty."""

import csv
import io

from lanework.engine.analysis.speedup import factors, samples_per_second
from lanework.engine.runs.run import Run, ScheduleResult

from ..present import wording


def csv_table(run: Run) -> bytes:
    rows = [_row(run, result) for result in run.results]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0] if rows else ())
    writer.writerows([_as_text(value) if isinstance(value, str) else value for value in row.values()] for row in rows)
    return text.getvalue().encode()


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell such as `=1+1` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _row(run: Run, result: ScheduleResult) -> dict[str, object]:
    parts, (low, high) = factors(run, result), result.speedup_interval or (None, None)
    return {
        "run": wording.name(run),
        "network": run.network,
        "device": run.device.name,
        "measured_at": run.created.isoformat(),
        "batch": run.settings.batch,
        "precision": run.settings.precision,
        "data": run.workload.data,
        "schedule": result.schedule,
        "fused": result.fused,
        "lanes": result.lanes,
        "fragments": result.fragments,
        "step_ms": result.step_ms,
        "speedup": result.speedup,
        "speedup_low": low,
        "speedup_high": high,
        "launch_factor": parts.launch,
        "rewrite_factor": parts.rewrites,
        "overlap_factor": parts.overlap,
        "overlap_share": result.overlap_share,
        "samples_per_s": samples_per_second(run, result),
        "peak_memory_mib": result.peak_memory_mib,
        "energy_j_per_step": result.nvml.energy_j_per_step,
        "utilization_percent": result.nvml.utilization_percent,
        "sm_activity_percent": result.nvml.sm_activity_percent,
        "power_w": result.nvml.power_w,
        "last_loss": result.losses[-1] if result.losses else None,
        "accuracy": result.accuracy,
        "same_maths": result.same_maths,
        "check_passed": result.check.passed,
    }
