"""Cutting a batch has a cost, so pipelines pay off under gradient accumulation."""

from statistics import fmean

from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.runs.run import ScheduleResult
from lanework.engine.spec.schedules import BASELINE

from ....store import recorded_run
from ...charts.style import GREY
from ...wording import count, number, percent, provenance, times
from ..diagrams import Diagram, DiagramBar, DiagramPanel, chain
from ..knobs import PIECE_COLOURS, KnobFigure
from ..slides import (
    BarChart,
    ChartRow,
    Question,
    RecordedTrace,
    Slide,
    milliseconds,
    puzzle,
    recap,
    result_of,
    time_row,
    trace,
    trace_panel,
)

_PIPELINED = "pipelined"
_STAGES = chain({"first layers": 1, "middle layers": 1, "last layers": 1}, colour=GREY)


def slides() -> list[Slide]:
    runs = {fragments: recorded_run(f"squeezenet1-1-b64-f{fragments}") for fragments in (1, 2, 4, 8)}
    results = {fragments: result_of(run, _PIPELINED) for fragments, run in runs.items()}
    labels = {fragments: count(fragments, "fragment") for fragments in results}
    fastest = max(results, key=lambda fragments: results[fragments].speedup or 0)
    one_stream_ms = {fragments: result.one_lane_step_ms or 0.0 for fragments, result in results.items()}
    run = runs[4]
    return [
        Slide(
            title="A pipeline overlaps pieces of the batch",
            text="A pipeline splits the layers into stages, each on its own stream, and the batch into fragments. "
            "While one stage works on a fragment, the stage before it starts on the next. A stage's idle time is "
            "called a bubble.",
            figure=Diagram(graph=_STAGES, panels=[_ideal_pipeline(1), _ideal_pipeline(4)]),
        ),
        Slide(
            title="SqueezeNet on one stream",
            text=f"With its batch of {run.settings.batch} in one piece, a training step takes "
            f"{milliseconds(result_of(run, BASELINE).step_ms)}. Next, its layers are split into {results[4].lanes} "
            "stages.",
            figure=trace(run, BASELINE),
        ),
        Slide(
            title="How many fragments train fastest?",
            text="More fragments should mean fewer bubbles.",
            question=Question(
                choices=list(labels.values()),
                answer=list(results).index(fastest),
                feedback="Even with the batch whole, each stage computes its weight gradients while the stage before "
                "it continues the backward pass.",
            ),
            figure=BarChart(
                title="Speedup over one stream",
                rows=[
                    ChartRow(label=labels[each], value=result.speedup or 0, text=times(result.speedup), is_answer=True)
                    for each, result in results.items()
                ],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="Splitting does shrink the bubbles",
            text=f"A stage is idle {percent(_bubble_share(results[1]))} of the time with one fragment, and "
            f"{percent(_bubble_share(results[4]))} with four. Each fragment moves down the stages and back up. Yet "
            "the step is longer.",
            figure=RecordedTrace(
                run=run,
                result=results[4],
                panels=[trace_panel(runs[each], results[each], labels[each]) for each in (1, 4)],
                colour_by="fragment",
            ),
        ),
        Slide(
            title="But it adds work",
            text="An eighth of the batch takes far more than an eighth of the time. With eight fragments there is "
            f"{times(one_stream_ms[8] / one_stream_ms[1])} as much to do, and overlap wins back only "
            f"{times(one_stream_ms[8] / results[8].step_ms)}.",
            figure=BarChart(
                title="Time per step, if the same fragments run on one stream",
                rows=[time_row(labels[each], time_ms) for each, time_ms in one_stream_ms.items()],
                recorded=provenance(run, recorded=True),
            ),
        ),
        *_accumulation_slides(),
        recap(
            "A pipeline overlaps different pieces of the batch in different layers.",
            "More pieces mean fewer bubbles, but more work in all.",
            "A pipeline pays off when the batch has to be split anyway, and it costs memory.",
            picture=_ideal_pipeline(4),
            exercise=puzzle("two-micro-batches", "Overlap two micro-batches by hand."),
        ),
    ]


def _accumulation_slides() -> list[Slide]:
    run = recorded_run("resnet50-b32-a4-in-flight-2")
    serial = result_of(run, BASELINE)
    pipelined = result_of(run, _PIPELINED)
    settings = run.settings
    return [
        Slide(
            title="Where a pipeline pays off",
            text="A batch that does not fit in memory is split anyway, into micro-batches. Now one stream pays for the "
            f"splitting too. With ResNet-50 in {settings.accumulate} micro-batches, the pipeline is "
            f"{times(pipelined.speedup)} as fast. It holds {settings.in_flight} at once, so it needs "
            f"{number(pipelined.peak_memory_mib, 'MiB')} instead of {number(serial.peak_memory_mib, 'MiB')}.",
            figure=trace(run, BASELINE, _PIPELINED, colour_by="fragment"),
        ),
        Slide(
            title="Change the micro-batches",
            text="Both timelines split the same batch in the same way. Watch the times as well as the speedup: is it "
            "worth splitting more than memory demands?",
            figure=KnobFigure(name="micro-batches", start=4, measured={settings.accumulate: pipelined.speedup}),
        ),
    ]


def _ideal_pipeline(fragments: int) -> DiagramPanel:
    """Return a forward pass in which a share of the batch takes the same share of the time."""
    bars = [
        DiagramBar(
            row=stage,
            start=(stage + fragment) / fragments,
            end=(stage + fragment + 1) / fragments,
            colour=PIECE_COLOURS[fragment],
            label=str(fragment) if fragments > 1 else "whole batch",
            node=layers.name,
        )
        for fragment in range(fragments)
        for stage, layers in enumerate(_STAGES)
    ]
    title = f"The forward pass in {count(fragments, 'fragment')}" + (", ideally" if fragments > 1 else "")
    return DiagramPanel(title=title, rows=[f"stream {stage}" for stage in range(len(_STAGES))], bars=bars)


def _bubble_share(result: ScheduleResult) -> float:
    """Return the share of the step for which the average pipeline stage is idle."""
    kernels = result.timeline or ()
    stages = [[kernel for kernel in kernels if kernel.lane == lane] for lane in range(result.lanes)]
    mean_busy_us = fmean(overlap_of(stage).busy_us for stage in stages)
    return 1 - mean_busy_us / overlap_of(kernels).span_us
