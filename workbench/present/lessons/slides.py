"""What a lesson is made of."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from lanework.engine.runs.run import Run, ScheduleResult

from ..charts.style import BLUE
from ..charts.timeline import Panel, Payload, measured_panel
from ..wording import number
from .diagrams import Diagram, DiagramPanel
from .knobs import KnobFigure
from .layer_boxes import layer_boxes


@dataclass(frozen=True, kw_only=True)
class RecordedTrace:
    """Timelines of a recorded run, under its layer graph. Play moves through the last timeline."""

    run: Run
    result: ScheduleResult  # The last timeline's.
    panels: Sequence[Panel]
    colour_by: str = "phase"
    shows_critical_path: bool = False

    @property
    def boxes(self) -> list[Payload]:
        return [asdict(box) for box in layer_boxes(self.run, self.result)]


@dataclass(frozen=True, kw_only=True)
class ChartRow:
    label: str
    value: float
    text: str
    colour: str = BLUE
    is_answer: bool = False  # It is hidden until the slide's question has been answered.


@dataclass(frozen=True, kw_only=True)
class BarChart:
    title: str
    rows: Sequence[ChartRow]
    recorded: str  # Where the values were measured.
    full_scale: float | None = None  # By default, the largest value.


@dataclass(frozen=True, kw_only=True)
class Listing:
    code: str
    marked: Sequence[str] = ()  # Lines that contain one of these are highlighted.
    deleted: str | None = None  # The line that contains this is struck out.


@dataclass(frozen=True, kw_only=True)
class Exercise:
    """A link to the page on which to practise a lesson."""

    title: str
    task: str
    address: str  # Relative to the workbench's.


@dataclass(frozen=True, kw_only=True)
class Recap:
    points: Sequence[str]
    diagram: Diagram
    exercise: Exercise


@dataclass(frozen=True, kw_only=True)
class Question:
    choices: Sequence[str]
    answer: int  # An index into `choices`.
    feedback: str


@dataclass(frozen=True, kw_only=True)
class Slide:
    """A title, a short paragraph, and a figure that takes the rest of the screen. `Backticks` mark code."""

    title: str
    text: str = ""
    question: Question | None = None
    figure: Diagram | RecordedTrace | BarChart | Listing | KnobFigure | Recap


def recap(*points: str, picture: DiagramPanel, exercise: Exercise) -> Slide:
    """Return a lesson's last slide."""
    return Slide(
        title="What to remember", figure=Recap(points=points, diagram=Diagram(panels=[picture]), exercise=exercise)
    )


def puzzle(name: str, task: str, *, own_waits: bool = False) -> Exercise:
    address = f"schedule-it-yourself?puzzle={name}" + ("&waits=mine" if own_waits else "")
    return Exercise(title="Solve the puzzle", task=task, address=address)


def sandbox(task: str) -> Exercise:
    return Exercise(title="Open a network", task=task, address="caffe")


def result_of(run: Run, schedule: str) -> ScheduleResult:
    result = run.result(schedule)
    assert result, f"the recorded run of {run.network} has no {schedule}"
    return result


def trace_panel(run: Run, result: ScheduleResult, title: str | None = None) -> Panel:
    """Return a traced step with a heading that fits a slide. Its default title is its number of streams."""
    streams = "One stream" if result.lanes == 1 else f"{result.lanes} streams"
    return replace(measured_panel(run, result, title or streams, brief=True), sets_range=True, high_priority_lanes=())


def trace(run: Run, *schedules: str, colour_by: str = "phase") -> RecordedTrace:
    """Return a figure with the timelines of these schedules."""
    results = [result_of(run, schedule) for schedule in schedules]
    panels = [trace_panel(run, result) for result in results]
    return RecordedTrace(run=run, result=results[-1], panels=panels, colour_by=colour_by)


def milliseconds(value: float) -> str:
    """Format a time with a non-breaking space before its unit."""
    return number(value, "ms").replace(" ", "\xa0")


def time_row(label: str, time_ms: float, *, is_answer: bool = False) -> ChartRow:
    return ChartRow(label=label, value=time_ms, text=milliseconds(time_ms), is_answer=is_answer)


def closest_choice(choices: Sequence[float], measured: float | None) -> int:
    return min(range(len(choices)), key=lambda index: abs(choices[index] - (measured or 0)))
