"""A run in progress: its losses and NVML's readings so far, and a provisional card for each schedule."""

from collections.abc import Mapping, Sequence

from lanework.engine.analysis.speedup import title_of
from lanework.engine.runs.run import NvmlSample, Run
from lanework.engine.spec.settings import Settings

from . import wording
from .charts import curves
from .render import render
from .run_view import with_charts
from .sections import sweep_sections


def live_html(
    settings: Settings,
    place: str | None,
    so_far: Run | None,
    losses: Mapping[str, Sequence[float]],
    readings: Mapping[str, Sequence[NvmlSample]],
    *,
    script: bool,
) -> str:
    """`place` is its place in line, while it waits. `so_far` is the Run as it was last saved.

    A `script` has its own batch, precision and steps, whatever `settings` holds.
    """
    results = {result.schedule: result for result in so_far.results} if so_far else {}
    nvml_charts = {metric.field: curves.readings_figure(readings, metric) for metric in curves.NVML_METRICS[:3]}
    return render(
        "live",
        settings=settings,
        network=wording.network_name(settings.network),
        hardware=so_far and wording.hardware(so_far),
        on_cpu=so_far and so_far.device.type == "cpu",
        place=place,
        script=script,
        steps=wording.count(settings.steps, "step"),
        cards=[
            (name, title_of(results[name]) if name in results else name, results.get(name), losses.get(name, ()))
            for name in settings.schedules
        ],
        loss_chart=curves.losses_figure(losses, settings.steps) if losses else None,
        nvml_charts={name: chart for name, chart in nvml_charts.items() if chart},
        sections=with_charts(sweep_sections(so_far)) if so_far else [],
    )
