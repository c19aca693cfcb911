"""The longest chain of operations limits every schedule."""

from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.runs.run import ScheduleResult
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL

from ....store import recorded_run
from ...charts.style import BLUE, GREY
from ...charts.timeline import end_to_end_panel
from ...wording import provenance, times
from ..diagrams import Diagram, SketchedKernel, chain, on_streams
from ..knobs import KnobFigure
from ..slides import (
    BarChart,
    ChartRow,
    Question,
    RecordedTrace,
    Slide,
    closest_choice,
    milliseconds,
    puzzle,
    recap,
    result_of,
    time_row,
    trace_panel,
)

_GRAPH = [
    *chain({"A": 1, "B": 2, "C": 3}),
    SketchedKernel(name="D", duration=4, after=["A"], colour=GREY),
    SketchedKernel(name="E", duration=3, after=["A"], colour=GREY),
    SketchedKernel(name="F", duration=1, after=["C", "D", "E"]),
]
_CHOICES = (1.3, 3.0, 10.0)


def slides() -> list[Slide]:
    run = recorded_run("resnet50-b32")
    parallel = result_of(run, BRANCH_PARALLEL)
    path = critical_path_of(parallel.operations)
    on_path = set(path.operations)
    measured_path_us = sum(kernel.duration_us for kernel in parallel.timeline or () if kernel.operation in on_path)
    googlenet = result_of(recorded_run("googlenet-b8"), BRANCH_PARALLEL)
    end_to_end = end_to_end_panel(run, parallel)
    three_streams = on_streams("Three streams", _GRAPH, {"D": 1, "E": 2})
    return [
        Slide(
            title="The longest chain is the critical path",
            text="A, B, C and F each need the result of the one before, so no two of them can overlap. No other chain "
            "takes as long. More streams can hide D and E, but can never make the step shorter than this chain.",
            figure=Diagram(
                graph=_GRAPH,
                panels=[on_streams("One stream", _GRAPH), three_streams],
                legend={"on the critical path": BLUE, "off it": GREY},
            ),
        ),
        Slide(
            title="The operations of ResNet-50",
            text=f"Its training step has {len(parallel.operations):,} operations, such as one convolution or one of "
            f"its gradients. Timed alone and laid end to end, they take {milliseconds(path.work_us / 1e3)}.",
            figure=RecordedTrace(run=run, result=parallel, panels=[end_to_end]),
        ),
        Slide(
            title="What is the limit?",
            text="With unlimited streams on an infinitely large GPU, what is the most that overlap could gain for "
            "ResNet-50?",
            question=Question(
                choices=[f"About {choice:g}×" for choice in _CHOICES],
                answer=closest_choice(_CHOICES, path.parallelism),
                feedback=f"The limit is all the work divided by the critical path: {times(path.parallelism)}.",
            ),
            figure=BarChart(
                title="Time per step",
                rows=[
                    time_row("All operations", path.work_us / 1e3),
                    time_row("The critical path", path.span_us / 1e3, is_answer=True),
                ],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="Most of the step is on the path",
            text=f"The bright bars are the critical path: {milliseconds(path.span_us / 1e3)}. The faint ones are "
            "mostly weight gradients and shortcuts. Running beside them slows the path's kernels to "
            f"{milliseconds(measured_path_us / 1e3)}, plus the gaps between them. The step gains "
            f"{times(parallel.speedup)} over serial's {milliseconds(result_of(run, BASELINE).step_ms)}.",
            figure=RecordedTrace(
                run=run, result=parallel, panels=[end_to_end, trace_panel(run, parallel)], shows_critical_path=True
            ),
        ),
        Slide(
            title="Branches raise the limit",
            text="GoogLeNet's blocks have four branches, so more of its work is off the critical path. Neither network "
            "reaches its limit, because a real GPU is not infinitely large.",
            figure=BarChart(
                title="Speedup over one stream, for ResNet-50 at batch 32 and GoogLeNet at batch 8",
                rows=[*_limit_rows("ResNet-50", parallel), *_limit_rows("GoogLeNet", googlenet)],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="Add streams",
            text="The dashed line is the length of ResNet-50's critical path. Can you make the step end before it?",
            figure=KnobFigure(
                name="resnet-streams", start=1, measured={parallel.lanes: parallel.speedup}, marks_critical_path=True
            ),
        ),
        recap(
            "The critical path is the longest chain of operations in which each needs the one before.",
            "No schedule of those operations is shorter than it.",
            "All the work divided by the critical path is the most that overlap can gain.",
            picture=three_streams,
            exercise=puzzle("frozen-blocks", "Try to speed up a network with three frozen blocks."),
        ),
    ]


def _limit_rows(network: str, result: ScheduleResult) -> list[ChartRow]:
    limit = critical_path_of(result.operations).parallelism
    return [
        ChartRow(label=f"{network}, limit", value=limit, text=times(limit), colour=GREY),
        ChartRow(label=f"{network}, measured", value=result.speedup or 0, text=times(result.speedup)),
    ]
