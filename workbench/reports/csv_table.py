"""A row a schedule, with unrounded numbers. What was not measured is left empty."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from lanework.engine.analysis.speedup import factors, samples_per_second
from lanework.engine.runs.run import Run, ScheduleResult

from ..present import wording


def csv_table(run: Run) -> bytes:
    marks = {"status": run.status, "disturbed": run.disturbed, "error": run.error}
    rows = [_about(run) | _figures(run, result) | marks for result in run.results]
    return as_csv(rows, list(rows[0]) if rows else ())


def as_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({k: _as_text(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows)
    return text.getvalue().encode()


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell such as `=1+1` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _about(run: Run) -> dict[str, object]:
    return {
        "run": wording.name(run),
        "network": run.network,
        "device": run.device.name,
        "measured_at": run.created.isoformat(),
        "batch": run.settings.batch,
        "micro_batches": run.settings.accumulate,
        "precision": run.settings.precision,
        "data": run.workload.data,
    }


def _figures(run: Run, result: ScheduleResult) -> dict[str, object]:
    parts, (low, high) = factors(run, result), result.speedup_interval or (None, None)
    return {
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
        "held_out_loss": result.held_out_loss,
        "same_maths": result.same_maths,
        "check_passed": result.check.passed,
    }
