"""`lanework bench --suite predictions`: predict the held-out networks, and compare with their recorded measurements."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter

from lanework.engine.errors import unknown_name
from lanework.engine.prediction.accuracy import ACCURACY_FILE, HeldOutAccuracy
from lanework.engine.prediction.fitted_model import shipped_model
from lanework.engine.prediction.predicted_run import predict_run
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import ErrorRange, Record
from lanework.engine.spec.schedules import BASELINE
from lanework.engine.spec.settings import Settings

from ...present import terminal
from .networks import load_benchmark_workload
from .records import CaseRecord

MEASUREMENTS_FILE = Path(__file__).parent / "held_out.json"


class MeasuredStep(Record):
    step_ms: float
    peak_memory_mib: float


class MeasuredCase(Record):
    settings: Settings
    steps: dict[str, MeasuredStep]  # By schedule.

    @classmethod
    def of(cls, record: CaseRecord) -> "MeasuredCase":
        steps = {
            timed.schedule: MeasuredStep(step_ms=round(timed.step_ms, 4), peak_memory_mib=timed.peak_memory_mib)
            for timed in record.schedules
        }
        return cls(settings=record.case.settings.model_copy(update={"schedules": tuple(steps)}), steps=steps)


_MEASURED_CASES = TypeAdapter(list[MeasuredCase])


@dataclass(frozen=True)
class PredictionError:
    """One schedule's signed relative errors: 0.1 is a prediction that is 10% too high."""

    settings: Settings
    schedule: str
    step_time: float
    peak_memory: float
    speedup: float | None  # None for serial.


def measurements_as_json(records: Iterable[CaseRecord]) -> bytes:
    cases = [MeasuredCase.of(record) for record in records if record.schedules]
    lines = ",\n".join(case.model_dump_json(exclude_defaults=True) for case in cases)
    return f"[\n{lines}\n]\n".encode()


def recorded_measurements() -> list[MeasuredCase]:
    return _MEASURED_CASES.validate_json(MEASUREMENTS_FILE.read_bytes())


def prediction_errors(case: MeasuredCase) -> Iterator[PredictionError]:
    """Predict the case as `lanework predict` does, and yield each schedule's errors."""
    for result in predict_run(load_benchmark_workload, case.settings).results:
        assert result.speedup and result.peak_memory_mib
        measured = case.steps[result.schedule]
        speedup = case.steps[BASELINE].step_ms / measured.step_ms
        yield PredictionError(
            settings=case.settings,
            schedule=result.schedule,
            step_time=result.step_ms / measured.step_ms - 1,
            peak_memory=result.peak_memory_mib / measured.peak_memory_mib - 1,
            speedup=None if result.schedule == BASELINE else result.speedup / speedup - 1,
        )


def summarize_errors(errors: Sequence[PredictionError]) -> HeldOutAccuracy:
    def error_range(signed: Iterable[float | None]) -> ErrorRange:
        absolute = [abs(error) for error in signed if error is not None]
        return ErrorRange(median=round(median(absolute), 3), worst=round(max(absolute), 3))

    return HeldOutAccuracy(
        speedup=error_range(error.speedup for error in errors),
        step_time=error_range(error.step_time for error in errors),
        peak_memory=error_range(error.peak_memory for error in errors),
        held_out_networks=tuple(dict.fromkeys(error.settings.network for error in errors)),
        fitted_networks=shipped_model().header.networks,
    )


def print_prediction_errors(networks: Sequence[str], out: Path | None) -> None:
    """Print the errors for the named held-out networks, or for all. `out` gets the file that predicted Runs quote."""
    cases = recorded_measurements()
    known = sorted({case.settings.network for case in cases})
    for network in set(networks).difference(known):
        raise unknown_name("held-out network", network, known)
    chosen = [case for case in cases if not networks or case.settings.network in networks]
    errors = [error for case in chosen for error in prediction_errors(case)]
    headers = ["Network", "Batch", "Precision", "Schedule", "Step time", "Speedup", "Peak memory"]
    terminal.print_table(headers, [_row(error) for error in errors])
    accuracy = summarize_errors(errors)
    ranges = {"Speedup": accuracy.speedup, "Step time": accuracy.step_time, "Peak memory": accuracy.peak_memory}
    rows = [[name, f"{found.median:.1%}", f"{found.worst:.1%}"] for name, found in ranges.items()]
    terminal.print_table(["Error", "Median", "Worst"], rows)
    if out:
        write_atomically(out / ACCURACY_FILE.name, accuracy.model_dump_json(indent=1).encode() + b"\n")


def _row(error: PredictionError) -> list[str]:
    settings = error.settings
    batch = f"{settings.batch} in {settings.accumulate}" if settings.accumulate > 1 else str(settings.batch)
    signed = ["" if value is None else f"{value:+.1%}" for value in (error.step_time, error.speedup, error.peak_memory)]
    return [settings.network, batch, settings.precision, error.schedule, *signed]
