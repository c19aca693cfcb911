"""A chain of layers forks in its backward pass."""

from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL

from ....store import recorded_run
from ...charts.style import BROWN, ORANGE
from ...wording import percent, provenance, times
from ..diagrams import Diagram, SketchedKernel, chain, on_streams
from ..knobs import PHASE_COLOURS, KnobFigure
from ..slides import BarChart, ChartRow, Question, Slide, milliseconds, puzzle, recap, result_of, trace

_FORWARD = chain({"embed": 2, "attention 1": 3, "MLP 1": 2, "attention 2": 3, "MLP 2": 2, "classifier": 2.5})
_BACKWARD = [
    *chain({"loss": 1.5, "input 3": 3, "input 2": 3, "input 1": 3}, colour=ORANGE),
    SketchedKernel(name="weight 3", duration=3, after=["loss"], colour=BROWN),
    SketchedKernel(name="weight 2", duration=3, after=["input 3"], colour=BROWN),
    SketchedKernel(name="weight 1", duration=3, after=["input 2"], colour=BROWN),
]


def slides() -> list[Slide]:
    run = recorded_run("techniques/not-a-cnn-mini-transformer")
    serial = result_of(run, BASELINE)
    parallel = result_of(run, BRANCH_PARALLEL)
    kernels = parallel.timeline or ()
    moved = [kernel for kernel in kernels if kernel.lane]
    # A linear layer's weight gradient is an `mm`, and its bias gradient is a `sum`.
    gradients = [kernel for kernel in moved if parallel.operations[kernel.operation or 0].name in ("mm", "sum")]
    work_us, moved_us, gradients_us = (sum(each.alone_us or 0 for each in part) for part in (kernels, moved, gradients))
    shares = {
        phase: overlap_of(kernel for kernel in kernels if kernel.phase == phase).share or 0.0
        for phase in ("forward", "backward")
    }
    rows = [
        ChartRow(
            label=f"{phase.capitalize()} pass",
            value=share,
            text=percent(share),
            colour=PHASE_COLOURS[phase],
            is_answer=True,
        )
        for phase, share in shares.items()
    ]
    weights_on_stream_1 = {kernel.name: 1 for kernel in _BACKWARD if kernel.colour == BROWN}
    forked = on_streams("The backward pass of three layers", _BACKWARD, weights_on_stream_1)
    return [
        Slide(
            title="A transformer has no branches",
            text="Each layer needs the result of the one before. The residual connections, which are not drawn, only "
            "carry a tensor past a layer: they have no kernels of their own to run beside it.",
            figure=Diagram(graph=_FORWARD, panels=[on_streams("The forward pass", _FORWARD)]),
        ),
        Slide(
            title="A small transformer on a real GPU",
            text=f"On one stream, its training step is {len(serial.timeline or ())} kernels, and takes "
            f"{milliseconds(serial.step_ms)}. Press Play to follow it through the layers and back.",
            figure=trace(run, BASELINE),
        ),
        Slide(
            title="Where is the overlap?",
            text=f"Yet on {parallel.lanes} streams it is {times(parallel.speedup)} as fast. Where does it find kernels "
            "to run side by side?",
            question=Question(
                choices=["In the forward pass", "In the backward pass", "In both, between the attention heads"],
                answer=list(shares.values()).index(max(shares.values())),
                feedback="The forward pass has nothing to overlap, as one kernel computes all of a layer's heads.",
            ),
            figure=BarChart(
                title="Share of the time with two or more kernels running",
                rows=rows,
                recorded=provenance(run, recorded=True),
                full_scale=1.0,
            ),
        ),
        Slide(
            title="Going backwards, each layer forks",
            text="A linear layer computes the gradient of its input, which the layer before it needs next. It also "
            "computes the gradient of its weight, which only the update needs. That one can go to another stream.",
            figure=Diagram(
                graph=_BACKWARD,
                panels=[forked],
                legend={"gradient of a layer's input": ORANGE, "gradient of its weight": BROWN},
            ),
        ),
        Slide(
            title="The forks in the real step",
            text=f"Stream 0 runs the chain. The other streams take {percent(moved_us / work_us)} of the work off it, "
            f"and {percent(gradients_us / moved_us)} of that is the gradients of the linear layers' weights and "
            "biases.",
            figure=trace(run, BRANCH_PARALLEL),
        ),
        Slide(
            title="Add streams",
            text="The forward pass stays on one stream, however many you offer. Which stream brings most of the gain?",
            figure=KnobFigure(name="transformer-streams", start=2, measured={parallel.lanes: parallel.speedup}),
        ),
        recap(
            "A chain of layers has nothing to overlap in its forward pass.",
            "In the backward pass, only the gradients of the inputs form a chain.",
            "The gradients of the weights can run beside that chain, even in a network with no branches.",
            picture=forked,
            exercise=puzzle("weight-gradients", "Speed up a chain of four linear layers."),
        ),
    ]
