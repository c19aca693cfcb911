"""Most of a CUDA graph's gain over eager is not overlap."""

from dataclasses import replace

from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL, EAGER

from ....store import recorded_run
from ...charts.style import GREY, ORANGE
from ...wording import percent, provenance, times
from ..diagrams import Diagram, DiagramBar, DiagramPanel, SketchedKernel, launched_one_by_one, on_streams
from ..knobs import KnobFigure
from ..slides import (
    BarChart,
    Question,
    RecordedTrace,
    Slide,
    milliseconds,
    recap,
    result_of,
    sandbox,
    time_row,
    trace_panel,
)

_LAUNCH_DURATION = 2.5
_NETWORK = [
    SketchedKernel(name="stem", duration=1.5),
    SketchedKernel(name="left", duration=2, after=["stem"]),
    SketchedKernel(name="right", duration=2, after=["stem"], colour=ORANGE),
    SketchedKernel(name="join", duration=1.5, after=["left", "right"]),
]


def slides() -> list[Slide]:
    run = recorded_run("googlenet-b8")
    eager = result_of(run, EAGER)
    serial = result_of(run, BASELINE)
    parallel = result_of(run, BRANCH_PARALLEL)
    launch_speedup = eager.step_ms / serial.step_ms
    overlap_speedup = serial.step_ms / parallel.step_ms
    eager_trace = overlap_of(eager.timeline or ())
    parallel_title = f"Graph, {parallel.lanes} streams"
    eager_panel = trace_panel(run, eager, "Eager")
    return [
        Slide(
            title="A CUDA graph launches a whole step at once",
            text="Plain PyTorch is called eager: Python launches each kernel as it reaches it. A CUDA graph records "
            "the kernels once, and then replays them all from a single launch, on as many streams as you like.",
            figure=Diagram(
                graph=_NETWORK, panels=[launched_one_by_one("Eager", _NETWORK, _LAUNCH_DURATION), _replayed()]
            ),
        ),
        Slide(
            title="GoogLeNet in eager PyTorch",
            text=f"At batch {run.settings.batch}, a training step is {len(eager.timeline or ()):,} kernels, and takes "
            f"{milliseconds(eager.step_ms)}. Most of the network is blocks of four branches.",
            figure=RecordedTrace(run=run, result=eager, panels=[eager_panel]),
        ),
        Slide(
            title="Which change gained more?",
            text=f"As a CUDA graph on {parallel.lanes} streams, the step is {times(launch_speedup * overlap_speedup)} "
            "as fast. Two things changed: Python no longer launches each kernel, and kernels overlap.",
            question=Question(
                choices=["Not launching from Python", "Overlapping kernels"],
                answer=1 if overlap_speedup > launch_speedup else 0,
                feedback=f"The graph alone gains {times(launch_speedup)}, and overlap gains {times(overlap_speedup)} "
                "on top.",
            ),
            figure=BarChart(
                title="Time per step",
                rows=[
                    time_row("Eager", eager.step_ms),
                    time_row("Graph, one stream", serial.step_ms, is_answer=True),
                    time_row(parallel_title, parallel.step_ms),
                ],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="The GPU was waiting for Python",
            text=f"In eager's recording the GPU sat idle {percent(1 - eager_trace.busy_us / eager_trace.span_us)} of "
            "the time, waiting for the next launch. That is launch overhead. The graph runs the same "
            f"{len(serial.timeline or ()):,} kernels without those gaps.",
            figure=RecordedTrace(
                run=run,
                result=parallel,
                panels=[
                    eager_panel,
                    trace_panel(run, serial, "Graph, one stream"),
                    trace_panel(run, parallel, parallel_title),
                ],
            ),
        ),
        Slide(
            title="Add streams",
            text="Both timelines are CUDA graphs, so this speedup comes from overlap. Can any number of streams match "
            f"the {times(launch_speedup)} that was measured for the graph alone?",
            figure=KnobFigure(name="googlenet-streams", start=2, measured={parallel.lanes: parallel.speedup}),
        ),
        recap(
            "When kernels are short, the GPU finishes them faster than Python can launch them.",
            "A CUDA graph removes that wait, even on one stream.",
            "So Lanework measures every speedup against serial, a CUDA graph on one stream. Against eager, overlap "
            "would get the credit for both gains.",
            picture=launched_one_by_one("Eager", _NETWORK, _LAUNCH_DURATION),
            exercise=sandbox("See what overlap alone would gain for a network of your own."),
        ),
    ]


def _replayed() -> DiagramPanel:
    streams = {kernel.name: 1 for kernel in _NETWORK} | {"right": 2}
    panel = on_streams("A CUDA graph on two streams", _NETWORK, streams, earliest={"stem": _LAUNCH_DURATION})
    launch = DiagramBar(row=0, start=0, end=_LAUNCH_DURATION, colour=GREY, label="launch")
    return replace(panel, rows=["CPU", "stream 0", "stream 1"], bars=[*panel.bars, launch])
