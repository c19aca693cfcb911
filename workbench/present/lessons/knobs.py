"""The setting that each lesson lets a student turn, and the predictions for its values.

The predictions ship with Lanework, so that a slider needs no server. `lanework bench --suite lessons` writes them.
"""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from lanework.engine.analysis.figures import count
from lanework.engine.runs.run import ErrorRange, Record
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL
from lanework.engine.spec.settings import Settings
from lanework.sample_nets import RECORDED_LESSONS

from ..charts.style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY
from ..charts.timeline import Payload
from ..wording import number, percent, times
from .diagrams import DiagramBar, DiagramPanel

PREDICTIONS_FILE = "predictions.json.gz"
PHASE_COLOURS = {"input": GREY, "forward": BLUE, "loss": PINK, "backward": ORANGE, "update": GREEN}
PIECE_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)  # For the fragments or micro-batches of a batch.


@dataclass(frozen=True, kw_only=True)
class LessonKnob:
    label: str
    subject: str  # The network, and the settings that stay fixed.
    settings: Mapping[int, Settings]  # For each value.


def _varying(
    label: str, subject: str, setting: str, values: Sequence[int], schedule: str = BRANCH_PARALLEL, **fixed: Any
) -> LessonKnob:
    settings = {value: Settings.parse(schedules=(schedule,), **fixed, **{setting: value}) for value in values}
    return LessonKnob(label=label, subject=subject, settings=settings)


_AS_RECORDED: dict[str, Any] = {"precision": "bf16", "trimmed": True}
KNOBS = {
    "chain-batch": _varying(
        "Batch", "cifar-quick", "batch", (16, 32, 64, 128, 256, 512), BASELINE, network="cifar-quick"
    ),
    "branches": LessonKnob(
        label="Branches",
        subject="branchy at batch 512",
        settings={
            branches: Settings.parse(
                network=f"branchy:depth=1,branches={branches}", schedules=(BRANCH_PARALLEL,), batch=512
            )
            for branches in (2, 3, 4, 6, 8)
        },
    ),
    "branchy-streams": _varying(
        "Streams", "four branches at batch 32", "lanes", (1, 2, 3, 4), network="branchy:depth=1,branches=4"
    ),
    "googlenet-streams": _varying(
        "Streams",
        "GoogLeNet at batch 8",
        "lanes",
        (1, 2, 3, 4, 6, 8),
        network="torchvision:googlenet",
        batch=8,
        **_AS_RECORDED,
    ),
    "transformer-streams": _varying(
        "Streams", "mini-transformer at batch 32", "lanes", (1, 2, 3, 4, 5), network="mini-transformer"
    ),
    "resnet-streams": _varying(
        "Streams", "ResNet-50 at batch 32", "lanes", (1, 2, 3, 5, 8), network="torchvision:resnet50", **_AS_RECORDED
    ),
    "micro-batches": _varying(
        "Micro-batches",
        "ResNet-50 at batch 32, 2 in flight",
        "accumulate",
        (2, 4, 8),
        "pipelined",
        network="torchvision:resnet50",
        **_AS_RECORDED,
    ),
    "googlenet-batch": _varying(
        "Batch", "GoogLeNet", "batch", (4, 8, 16, 32, 64, 128, 256), network="torchvision:googlenet", **_AS_RECORDED
    ),
    "hrnet-streams": _varying(
        "Streams", "HRNet at batch 16", "lanes", (1, 2, 4, 8, 12), network="timm:hrnet_w18", batch=16, **_AS_RECORDED
    ),
}


class PredictedSpan(Record):
    """One operation, or several short ones in a row, on a stream."""

    lane: int
    start_us: float
    end_us: float
    phase: str
    micro_batch: int | None


class PredictedTimeline(Record):
    step_ms: float
    lanes: int
    operations: int
    waits: int
    critical_path_ms: float
    spans: tuple[PredictedSpan, ...]


class KnobPrediction(Record):
    """The predictions for one value of a knob."""

    serial: PredictedTimeline
    parallel: PredictedTimeline | None  # None if the knob's schedule is serial.

    @property
    def speedup(self) -> float:
        return self.serial.step_ms / (self.parallel or self.serial).step_ms


class LessonPredictions(Record):
    """The output of `lanework bench --suite lessons`."""

    gpu: str
    speedup_error: ErrorRange
    step_time_error: ErrorRange
    knobs: dict[str, dict[int, KnobPrediction]]


@cache
def shipped_predictions() -> LessonPredictions:
    return LessonPredictions.model_validate_json(gzip.decompress((RECORDED_LESSONS / PREDICTIONS_FILE).read_bytes()))


@dataclass(frozen=True, kw_only=True)
class KnobFigure:
    """A slider, with the predicted result and timelines at each of its values."""

    name: str  # A key of KNOBS.
    start: int
    measured: Mapping[int, float | None] = field(default_factory=dict)  # The results that a recorded run has.
    rescales: bool = False  # Each value has its own time axis, as the steps' lengths differ too much to share one.
    marks_critical_path: bool = False

    @property
    def knob(self) -> LessonKnob:
        return KNOBS[self.name]

    @property
    def provenance(self) -> str:
        return f"Predicted for {shipped_predictions().gpu}"

    @property
    def error_range(self) -> str:
        """How far the predictor was off for networks that it was not fitted on."""
        predictions = shipped_predictions()
        error = predictions.speedup_error if self._has_speedups else predictions.step_time_error
        return f"Median error on other networks: {percent(error.median)}, worst: {percent(error.worst)}."

    @property
    def _has_speedups(self) -> bool:
        return shipped_predictions().knobs[self.name][self.start].parallel is not None

    def payload(self) -> Payload:
        """Return the JSON for web/lesson/knob.js."""
        predictions = shipped_predictions().knobs[self.name]
        colours = _colours(predictions)
        lanes = max((prediction.parallel or prediction.serial).lanes for prediction in predictions.values())
        return {
            "label": self.knob.label,
            "quantity": "Speedup over serial" if self._has_speedups else "Time per step",
            "start": list(predictions).index(self.start),
            "rescales": self.rescales,
            "legend": colours,
            "stops": [self._stop(value, prediction, lanes, colours) for value, prediction in predictions.items()],
        }

    def _stop(self, value: int, prediction: KnobPrediction, lanes: int, colours: Mapping[str, str]) -> Payload:
        serial = prediction.serial
        parallel = prediction.parallel
        measured = self.measured.get(value)
        panels = [_panel(f"Serial, 1 stream: {number(serial.step_ms, 'ms')} predicted", serial, 1, colours)]
        if parallel is None:
            result = serial.step_ms
            text = number(result, "ms")
            measured_text = number(measured, "ms")
            facts = count(serial.operations, "operation")
        else:
            result = prediction.speedup
            text = times(result)
            measured_text = times(measured)
            facts = f"{count(parallel.waits, 'wait')} between streams"
            if parallel.lanes == 1 and parallel.operations > serial.operations:
                facts = f"{count(parallel.operations - serial.operations, 'more operation')} than serial"
            title = f"Plan, {count(parallel.lanes, 'stream')}: {number(parallel.step_ms, 'ms')} predicted"
            panels.append(_panel(title, parallel, lanes, colours))
        return {
            "value": value,
            "result": result,
            "text": text,
            "measured": measured_text if measured else None,
            "facts": facts,
            "criticalPathUs": 1e3 * parallel.critical_path_ms if parallel and self.marks_critical_path else None,
            "panels": [asdict(panel) for panel in panels],
        }


def _colours(predictions: Mapping[int, KnobPrediction]) -> dict[str, str]:
    """Return the legend: the micro-batches if there are any, and otherwise the phases."""
    spans = [span for prediction in predictions.values() for span in prediction.serial.spans]
    if any(span.micro_batch for span in spans):
        return {"even micro-batches": BLUE, "odd micro-batches": ORANGE}
    return PHASE_COLOURS


def _panel(title: str, timeline: PredictedTimeline, lanes: int, colours: Mapping[str, str]) -> DiagramPanel:
    def colour(span: PredictedSpan) -> str:
        if span.phase in colours or span.micro_batch is None:
            return colours.get(span.phase, GREY)
        return PIECE_COLOURS[span.micro_batch % 2]

    bars = [
        DiagramBar(row=span.lane, start=span.start_us, end=span.end_us, colour=colour(span)) for span in timeline.spans
    ]
    return DiagramPanel(title=title, rows=[f"stream {lane}" for lane in range(lanes)], bars=bars)
