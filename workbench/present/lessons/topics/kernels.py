"""The four words that the other lessons need: kernel, launch, stream and event."""

from dataclasses import replace

from lanework.engine.spec.schedules import BASELINE

from ....store import recorded_run
from ...charts.style import GREEN, ORANGE, PINK
from ..diagrams import Diagram, DiagramBar, DiagramPanel, SketchedKernel, chain, launched_one_by_one, on_streams
from ..knobs import KnobFigure
from ..slides import Listing, Question, RecordedTrace, Slide, milliseconds, recap, result_of, sandbox, trace_panel

_NETWORK = chain({"conv": 4, "relu": 1.5, "pool": 2, "linear": 3})
_TWO_TOWERS = [
    *chain({"image 1": 3, "image 2": 2}),
    *chain({"text 1": 3, "text 2": 4}, colour=ORANGE),
    SketchedKernel(name="compare", duration=2, after=["image 2", "text 2"], colour=GREEN),
]
_TEXT_ON_STREAM_1 = {"text 1": 1, "text 2": 1}
_CODE = """\
x = x.cuda()
y = conv(x)
y = relu(y)
y = pool(y)
y = linear(y.flatten(1))"""


def slides() -> list[Slide]:
    run = recorded_run("cifar-quick-b256-f2")
    serial = result_of(run, BASELINE)
    with_event = on_streams("", _TWO_TOWERS, _TEXT_ON_STREAM_1, event_names={"compare": "event"})
    return [
        Slide(
            title="A kernel is one job for the GPU",
            text="A GPU does not run your Python. It runs kernels: small programs that each do one job, such as a "
            "convolution, for a whole batch. Here is a tiny network, and under it a timeline of its kernels. "
            "Press Play.",
            figure=Diagram(graph=_NETWORK, panels=[replace(on_streams("", _NETWORK), rows=["GPU"])]),
        ),
        Slide(
            title="A real training step",
            text=f"One step of a small image classifier is {len(serial.timeline or ())} kernels, and takes "
            f"{milliseconds(serial.step_ms)}. The forward pass computes the predictions, the backward pass the "
            "gradients, and the update changes the weights. Press Play, or click a bar.",
            figure=RecordedTrace(
                run=run, result=serial, panels=[replace(trace_panel(run, serial, "One step"), lanes=["GPU"])]
            ),
        ),
        Slide(
            title="When does the line return?",
            text="Python runs on the CPU. The marked line asks the GPU to run a kernel, which is called a launch. "
            "When does Python go on to the next line?",
            question=Question(
                choices=["When the kernel has finished", "When the kernel has started", "As soon as it has asked"],
                answer=2,
                feedback="A launch only puts the kernel in a queue. The values of `y` may not exist yet.",
            ),
            figure=Listing(code=_CODE, marked=["conv(x)"]),
        ),
        Slide(
            title="A launch puts a kernel in a queue",
            text="So the CPU and the GPU work at the same time, and the CPU can get ahead. Here it has launched all "
            "four kernels before the first has finished. It has to wait when it needs a value, as in `print(y)`.",
            figure=Diagram(graph=_NETWORK, panels=[_running_ahead()]),
        ),
        Slide(
            title="That queue is a stream",
            text="The kernels in a stream run in order. PyTorch uses one stream unless you make more. Kernels in "
            "different streams have no order, so they may overlap: run at the same time. Here one stream encodes an "
            "image, and another a text.",
            figure=Diagram(graph=_TWO_TOWERS[:-1], panels=[on_streams("", _TWO_TOWERS[:-1], _TEXT_ON_STREAM_1)]),
        ),
        Slide(
            title="An event makes one stream wait for another",
            text="The last kernel needs both results. So stream 1 records an event, a marker in its queue, and "
            "stream 0 waits until the GPU has reached that marker. Only the stream waits: the CPU carries on.",
            figure=Diagram(graph=_TWO_TOWERS, panels=[with_event]),
        ),
        Slide(
            title="Change the batch",
            text="Here the classifier is drawn as operations, such as a convolution. One operation can launch several "
            "kernels. A larger batch adds no operations, only work. Does twice the batch take twice the time?",
            figure=KnobFigure(name="chain-batch", start=256, measured={run.settings.batch: serial.step_ms}),
        ),
        recap(
            "A kernel is one job for the GPU.",
            "A launch puts a kernel in a queue, and does not wait for it.",
            "A stream is such a queue. Kernels in different streams may overlap.",
            "An event makes one stream wait for another.",
            picture=with_event,
            exercise=sandbox("Add a layer to a network, and find it in the predicted timeline."),
        ),
    ]


def _running_ahead() -> DiagramPanel:
    panel = launched_one_by_one("", _NETWORK, launch_duration=1.2)
    launched, finished = (max(bar.end for bar in panel.bars if bar.row == row) for row in (0, 1))
    waiting = DiagramBar(row=0, start=launched, end=finished, colour=PINK, label="print(y) waits for the GPU")
    return replace(panel, bars=[*panel.bars, waiting])
