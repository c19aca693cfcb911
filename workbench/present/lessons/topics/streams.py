"""Three branches do not make a step three times as fast."""

from dataclasses import replace

from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL

from ....store import recorded_run
from ...charts.style import BLUE, GREEN, GREY, ORANGE
from ...wording import provenance, times
from ..diagrams import Diagram, SketchedKernel, chain, on_streams
from ..knobs import KnobFigure
from ..slides import (
    BarChart,
    Question,
    Slide,
    closest_choice,
    milliseconds,
    puzzle,
    recap,
    result_of,
    time_row,
    trace,
)

_BRANCH_COLOURS = {"branch A": BLUE, "branch B": ORANGE, "branch C": GREEN}
_NETWORK = [
    SketchedKernel(name="stem", duration=2, colour=GREY),
    *(SketchedKernel(name=name, duration=3, after=["stem"], colour=colour) for name, colour in _BRANCH_COLOURS.items()),
    *chain({"sum": 1, "classifier": 2}, after=list(_BRANCH_COLOURS), colour=GREY),
]


def slides() -> list[Slide]:
    run = recorded_run("branchy-depth-1-branches-3-b512")
    serial = result_of(run, BASELINE)
    parallel = result_of(run, BRANCH_PARALLEL)
    waits = sum(len(launch.waits) for launch in parallel.plan)
    kernels = [kernel for kernel in parallel.timeline or () if kernel.alone_us]
    slowdown = sum(kernel.duration_us for kernel in kernels) / sum(kernel.alone_us or 0 for kernel in kernels)
    one_stream = on_streams("One stream", _NETWORK)
    slowed = [replace(kernel, duration=5) if kernel.name in _BRANCH_COLOURS else kernel for kernel in _NETWORK]
    three_streams = on_streams("Three streams", slowed, {"branch B": 1, "branch C": 2})
    return [
        Slide(
            title="Three branches, one stream",
            text="This network has three equal branches. Each reads the stem's output, and none needs another's "
            "result. On one stream they still have to take turns. Press Play.",
            figure=Diagram(graph=_NETWORK, panels=[one_stream]),
        ),
        Slide(
            title="The same network on a real GPU",
            text="Branches A, B and C are the layers `block1.0`, `block1.1` and `block1.2`. A training step runs "
            f"forwards and then backwards, and takes {milliseconds(serial.step_ms)} on one stream. Press Play, and "
            "watch the branches take turns.",
            figure=trace(run, BASELINE, colour_by="layer"),
        ),
        Slide(
            title="How much faster?",
            text=f"Now the step is spread over {parallel.lanes} streams, so the three branches can run side by side, "
            "and so can their gradients. How much faster is it?",
            question=Question(
                choices=["No faster: there is only one GPU", "About 1.5×", "About 3×: one for each branch"],
                answer=closest_choice((1.0, 1.5, 3.0), parallel.speedup),
                feedback=f"It is {times(parallel.speedup)} as fast.",
            ),
            figure=BarChart(
                title="Time per step",
                rows=[
                    time_row("One stream", serial.step_ms),
                    time_row(f"{parallel.lanes} streams", parallel.step_ms, is_answer=True),
                ],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="The branches overlap",
            text=f"Streams wait on events {waits} times to keep the order correct. Click a gap to see why that stream "
            "was idle. In some it was waiting for another stream. In others its next kernel was ready, but had not "
            "yet started.",
            figure=trace(run, BASELINE, BRANCH_PARALLEL, colour_by="layer"),
        ),
        Slide(
            title="Why not three times as fast?",
            text="The stem, the sum and the classifier are outside the branches. Also, kernels that share the GPU slow "
            f"each other down: in the real step, their durations add up to {times(slowdown)} what they take alone.",
            figure=Diagram(graph=_NETWORK, panels=[one_stream, three_streams]),
        ),
        Slide(
            title="Add branches",
            text="More branches mean more work that can overlap, but there is still only one GPU. Do twice the "
            "branches give twice the speedup?",
            figure=KnobFigure(name="branches", start=3, measured={3: parallel.speedup}),
        ),
        recap(
            "Branches that do not need each other's results can run on different streams.",
            "The layers before and after the branches still take their time.",
            "Kernels that overlap share one GPU, and slow each other down.",
            picture=three_streams,
            exercise=puzzle("fork-and-join", "Drag the operations of three branches onto streams yourself."),
        ),
    ]
