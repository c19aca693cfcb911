"""`lanework bench --suite lessons --out FOLDER`: predict each value of the lessons' sliders. It needs no GPU."""

import gzip
from collections.abc import Sequence
from pathlib import Path

from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import Kernel, Run, ScheduleResult
from lanework.engine.spec.schedules import BASELINE

from ..present import terminal
from ..present.lessons.knobs import (
    KNOBS,
    PREDICTIONS_FILE,
    KnobPrediction,
    LessonPredictions,
    PredictedSpan,
    PredictedTimeline,
)
from ..present.wording import number

_SHORTEST_SPAN_SHARE = 1 / 200  # Of the step. A slide would draw a shorter bar under three pixels wide.


def predict_lessons(out: Path | None) -> None:
    """Make the predictions, write them into `out`, and print them."""
    from ..jobs.networks import predict_network

    knobs: dict[str, dict[int, KnobPrediction]] = {}
    rows = []
    for name, knob in KNOBS.items():
        for value, settings in knob.settings.items():
            run = predict_network(settings)
            prediction = knobs.setdefault(name, {})[value] = knob_prediction(run)
            parallel_ms = prediction.parallel.step_ms if prediction.parallel else None
            rows.append([name, str(value), number(prediction.serial.step_ms), number(parallel_ms)])
    assert run.predicted
    predictions = LessonPredictions(
        gpu=run.device.name,
        speedup_error=run.predicted.speedup_error,
        step_time_error=run.predicted.step_time_error,
        knobs=knobs,
    )
    if out:
        write_atomically(out / PREDICTIONS_FILE, gzip.compress(predictions.model_dump_json().encode(), mtime=0))
    terminal.print_table(["predicted", "value", "serial ms", "overlapped ms"], rows)


def knob_prediction(run: Run) -> KnobPrediction:
    """Return the part of a predicted Run that a slide shows."""
    timelines = {result.schedule: _timeline(result) for result in run.results}
    serial = timelines.pop(BASELINE)
    return KnobPrediction(serial=serial, parallel=next(iter(timelines.values()), None))


def _timeline(result: ScheduleResult) -> PredictedTimeline:
    return PredictedTimeline(
        step_ms=result.step_ms,
        lanes=result.lanes,
        operations=len(result.operations),
        waits=sum(len(launch.waits) for launch in result.plan),
        critical_path_ms=critical_path_of(result.operations).span_us / 1e3,
        spans=_spans(result.timeline or (), shortest_us=1e3 * result.step_ms * _SHORTEST_SPAN_SHARE),
    )


def _spans(kernels: Sequence[Kernel], shortest_us: float) -> tuple[PredictedSpan, ...]:
    """Return a span for each kernel, except that a short span takes in the kernels that follow it closely."""
    spans: list[PredictedSpan] = []
    for kernel in sorted(kernels, key=lambda kernel: (kernel.lane or 0, kernel.start_us)):
        span = PredictedSpan(
            lane=kernel.lane or 0,
            start_us=round(kernel.start_us, 1),
            end_us=round(kernel.end_us, 1),
            phase=kernel.phase or "",
            micro_batch=kernel.fragment,
        )
        if spans and _continues(spans[-1], span, shortest_us):
            spans[-1] = spans[-1].model_copy(update={"end_us": span.end_us})
        else:
            spans.append(span)
    return tuple(spans)


def _continues(previous: PredictedSpan, span: PredictedSpan, shortest_us: float) -> bool:
    alike = (previous.lane, previous.phase, previous.micro_batch) == (span.lane, span.phase, span.micro_batch)
    return alike and span.start_us - previous.start_us < shortest_us
