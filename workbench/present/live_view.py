"""Renders a run in progress: the losses and NVML readings so far, and a provisional card for each schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lanework.engine.analysis.speedup import title_of
from lanework.engine.runs.run import NvmlSample, Run, ScheduleResult
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.spec.settings import Settings

from . import wording
from .charts import curves
from .render import render
from .run_view import with_charts
from .schedule_cards import SketchBar, describe, sketch_of
from .sweep_sections import sweep_sections

_LIVE_METRICS = (curves.UTILIZATION, curves.SM_ACTIVITY, curves.POWER)


@dataclass(frozen=True)
class _LiveCard:
    """One schedule's progress. `result` is None until the schedule has been timed."""

    schedule: str
    title: str
    description: str
    sketch: Sequence[SketchBar]
    result: ScheduleResult | None
    losses: Sequence[float]


def live_html(
    settings: Settings,
    place: str | None,
    so_far: Run | None,
    losses: Mapping[str, Sequence[float]],
    readings: Mapping[str, Sequence[NvmlSample]],
    *,
    script: bool,
) -> str:
    """Return the HTML for a run that is queued or running.

    `place` is the run's position in the queue, or None once it has started. `so_far` is the Run as last saved.
    `script` is true when profiling a script, which chooses its own batch, precision and steps.
    """
    on_cpu = so_far is not None and so_far.device.type == "cpu"
    cards = []
    for schedule in settings.schedules:
        result = so_far.result(schedule) if so_far else None
        title = title_of(result) if result else schedule
        spec = ScheduleSpec.parse(schedule)
        description = describe(spec, on_cpu=on_cpu)
        cards.append(_LiveCard(schedule, title, description, sketch_of(spec), result, losses.get(schedule, ())))
    nvml_charts = {metric.field: curves.readings_figure(readings, metric) for metric in _LIVE_METRICS}
    return render(
        "live",
        settings=settings,
        network=wording.network_name(settings.network),
        hardware=wording.hardware(so_far) if so_far else None,
        on_cpu=on_cpu,
        place=place,
        script=script,
        steps=wording.count(settings.steps, "step"),
        cards=cards,
        loss_chart=curves.losses_figure(losses, settings.steps) if losses else None,
        nvml_charts={field: chart for field, chart in nvml_charts.items() if chart},
        sections=with_charts(sweep_sections(so_far)) if so_far else [],
    )
