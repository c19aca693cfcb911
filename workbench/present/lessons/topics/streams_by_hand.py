"""The PyTorch code that overlaps two branches, and the race that a missing wait causes."""

from dataclasses import replace

from ...charts.style import BLUE, GREEN, GREY, ORANGE, RED
from ...wording import times
from ..diagrams import Diagram, DiagramArrow, DiagramBar, DiagramPanel, SketchedKernel, on_streams
from ..knobs import KnobFigure
from ..slides import BarChart, ChartRow, Listing, Question, Slide, milliseconds, puzzle, recap
from ..two_streams import FINAL_WAIT, HandWrittenVariant, module_source, shipped_recording

_STREAMS = ["main", "side"]
_NETWORK = [
    SketchedKernel(name="x", duration=1.5, colour=GREY),
    SketchedKernel(name="a = left(x)", duration=3, after=["x"], colour=BLUE),
    SketchedKernel(name="b = right(x)", duration=6, after=["x"], colour=ORANGE),
    SketchedKernel(name="a + b", duration=1.5, after=["a = left(x)", "b = right(x)"], colour=GREEN),
]
_NODES = {"left": _NETWORK[1], "right": _NETWORK[2], "add": _NETWORK[3]}


def slides() -> list[Slide]:
    recording = shipped_recording()
    recorded = f"Recorded on {recording.gpu}, {recording.created}"
    source = module_source()
    code = source[source.index("def overlap") :].rstrip()
    plan = on_streams("", _NETWORK, {"b = right(x)": 1}, event_names={"b = right(x)": "x_ready", "a + b": "b_ready"})
    plan = replace(plan, rows=_STREAMS)
    correct = _panel("Two streams", recording.two_streams, DiagramArrow(source=1, target=3, label="b_ready"))
    race = DiagramArrow(source=1, target=3, label="too late", is_race=True)
    trials = recording.trials
    racing = recording.without_wait

    def wrong_row(label: str, wrong: int) -> ChartRow:
        return ChartRow(label=label, value=wrong, text=f"{wrong} of {trials}", colour=RED)

    return [
        Slide(
            title="Two branches need two events",
            text="To compute `left(x) + right(x)` with overlap, move one branch to a side stream. It must not start "
            "before `x` is ready, and the sum must not start before `b` is. The two arrows between the streams "
            "are the events.",
            figure=Diagram(graph=_NETWORK, panels=[plan]),
        ),
        Slide(
            title="A dozen lines of PyTorch",
            text="The marked lines of `sample_nets/two_streams.py` record the events and wait for them, without "
            "stopping Python. `record_stream` is not a wait: it stops PyTorch from reusing the memory of `b` too "
            "early. `x` needs none, as its own stream, `main`, waits until `side` has finished with it.",
            figure=Listing(code=code, marked=["_event("]),
        ),
        Slide(
            title="That code on a real GPU",
            text="Here `left(x)` runs one slow kernel, a running sum, and `right(x)` runs two. On two streams the "
            "call is "
            f"{times(_length_ms(recording.one_stream) / _length_ms(recording.two_streams))} as fast, and all "
            f"{trials} test calls gave the same result as plain PyTorch.",
            figure=Diagram(
                graph=_NETWORK, panels=[_panel("One stream", recording.one_stream), correct], recorded=recorded
            ),
        ),
        Slide(
            title="What if you forget a wait?",
            question=Question(
                choices=["PyTorch raises an error", "PyTorch adds the wait itself", "No error, but wrong numbers"],
                answer=2,
                feedback=f"With no error, {racing.wrong_results} of {trials} calls returned wrong numbers.",
            ),
            figure=Listing(code=code, deleted=FINAL_WAIT),
        ),
        Slide(
            title="This is a race",
            text="Without the wait, `a + b` runs as soon as `left(x)` has finished. It reads the memory of `b` "
            "before `right(x)` has filled it, and so adds stale values.",
            figure=Diagram(
                graph=_NETWORK, panels=[correct, _panel("Without the wait", racing, race)], recorded=recorded
            ),
        ),
        Slide(
            title="A test can miss it",
            text="PyTorch reuses memory. If you repeat a call with the same input, the stale values in `b` can be "
            "the correct ones from the call before. So test with new inputs, or prove that every wait is there.",
            figure=BarChart(
                title="Calls with a wrong result",
                rows=[
                    wrong_row("With the wait", recording.two_streams.wrong_results),
                    wrong_row("No wait, new inputs", racing.wrong_results),
                    wrong_row("No wait, same input", racing.wrong_results_on_same_input),
                ],
                recorded=recorded,
                full_scale=trials,
            ),
        ),
        Slide(
            title="Let a planner place the waits",
            text="A training step has far more waits than two. Lanework places them, and checks that there is no race. "
            "Add streams to a network with four branches, and watch the number of waits.",
            figure=KnobFigure(name="branchy-streams", start=2),
        ),
        recap(
            "`with torch.cuda.stream(side)` launches kernels into another stream.",
            "A tensor that crosses from one stream to another needs a wait.",
            "`record_stream` is not a wait. It stops PyTorch from reusing a tensor's memory too early.",
            "A missing wait raises no error. It can give wrong numbers, and still pass a test.",
            picture=plan,
            exercise=puzzle(
                "fork-and-join", "Place the waits yourself, and export your plan as PyTorch.", own_waits=True
            ),
        ),
    ]


def _length_ms(variant: HandWrittenVariant) -> float:
    return max(kernel.end_us for kernel in variant.kernels) / 1e3


def _panel(title: str, variant: HandWrittenVariant, *arrows: DiagramArrow) -> DiagramPanel:
    bars = [
        DiagramBar(
            row=kernel.lane or 0,
            start=kernel.start_us,
            end=kernel.end_us,
            colour=_NODES[str(kernel.layer)].colour,
            label="+" if kernel.layer == "add" else str(kernel.layer),
            node=_NODES[str(kernel.layer)].name,
        )
        for kernel in variant.kernels
    ]
    rows = _STREAMS[: max(bar.row for bar in bars) + 1]
    return DiagramPanel(title=f"{title}: {milliseconds(_length_ms(variant))}", rows=rows, bars=bars, arrows=arrows)
