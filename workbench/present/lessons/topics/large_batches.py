"""Overlap can only use the room that kernels leave."""

from lanework.engine.analysis.occupancy import fill
from lanework.engine.runs.run import Run
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL

from ....store import recorded_run
from ...charts.style import BLUE, GREEN, GREY, ORANGE, PINK
from ...wording import percent, provenance, times
from ..diagrams import Diagram, SketchedKernel, on_sms, on_streams
from ..knobs import KnobFigure
from ..slides import BarChart, ChartRow, Question, Slide, closest_choice, recap, result_of, sandbox, trace

_BRANCHES = [
    SketchedKernel(name="branch A", duration=2, after=["input"], colour=BLUE),
    SketchedKernel(name="branch B", duration=3, after=["input"], colour=ORANGE),
    SketchedKernel(name="branch C", duration=3, after=["input"], colour=GREEN),
    SketchedKernel(name="branch D", duration=3, after=["input"], colour=PINK),
]
_STREAMS = {branch.name: stream for stream, branch in enumerate(_BRANCHES)}
_BLOCK = [
    SketchedKernel(name="input", duration=1, colour=GREY),
    *_BRANCHES,
    SketchedKernel(name="concat", duration=1, after=list(_STREAMS), colour=GREY),
]


def slides() -> list[Slide]:
    runs = {batch: recorded_run(f"googlenet-b{batch}") for batch in (8, 32, 128)}
    results = {batch: result_of(run, BRANCH_PARALLEL) for batch, run in runs.items()}
    speedups = {batch: result.speedup or 0.0 for batch, result in results.items()}
    branches = [SketchedKernel(name=each.name, duration=each.duration, colour=each.colour) for each in _BRANCHES]
    full = on_sms(on_streams("A large batch: each kernel fills the GPU", branches), 4, sms_per_kernel=4)
    return [
        Slide(
            title="A block of GoogLeNet",
            text="Four branches read the same input, and their outputs are concatenated. Each branch can have its own "
            "stream. The graph is the same for a batch of any size.",
            figure=Diagram(graph=_BLOCK, panels=[on_streams("", _BLOCK, _STREAMS)]),
        ),
        Slide(
            title="GoogLeNet at batch 8",
            text=f"Its {len(results[8].operations)} operations run {times(speedups[8])} as fast on "
            f"{results[8].lanes} streams as on one.",
            figure=trace(runs[8], BASELINE, BRANCH_PARALLEL),
        ),
        Slide(
            title="What does overlap gain at batch 128?",
            text=f"The step has the same {len(results[128].operations)} operations, with the same dependencies.",
            question=Question(
                choices=["Less", "About the same", "More: there is more work to overlap"],
                answer=closest_choice((0.8, 1.0, 1.2), speedups[128] / speedups[8]),
                feedback=f"It gains {times(speedups[128])}.",
            ),
            figure=BarChart(
                title="Speedup over one stream",
                rows=[
                    ChartRow(label=f"Batch {batch}", value=speedup, text=times(speedup), is_answer=batch > 8)
                    for batch, speedup in speedups.items()
                ],
                recorded=provenance(runs[128], recorded=True),
                full_scale=3.0,  # A first bar of full length would give the answer away.
            ),
        ),
        Slide(
            title="Large kernels leave no room",
            text=f"A GPU is made of streaming multiprocessors (SMs): this one has {runs[8].device.sm_count}. Overlap "
            "needs room on them. At batch 8, kernels that fill the GPU by themselves take "
            f"{percent(_full_gpu_share(runs[8]))} of the time on one stream. At batch 128 they take "
            f"{percent(_full_gpu_share(runs[128]))}.",
            figure=Diagram(
                panels=[
                    on_sms(on_streams("A small batch: the four kernels fit side by side", branches, _STREAMS), 4),
                    full,
                ]
            ),
        ),
        Slide(
            title="Much overlap, little speedup",
            text=f"At batch 128, kernels still run side by side {percent(results[128].overlap_share)} of the time, but "
            "they compete for the SMs, and so run slower. Click one in a crowded part to see by how much.",
            figure=trace(runs[128], BASELINE, BRANCH_PARALLEL),
        ),
        Slide(
            title="Change the batch",
            text="At which batch does overlap stop being worth the trouble? The time axis follows the batch.",
            figure=KnobFigure(name="googlenet-batch", start=8, measured=speedups, rescales=True),
        ),
        recap(
            "Overlap can only use the part of the GPU that a kernel leaves free.",
            "A larger batch makes larger kernels, and so leaves less to gain.",
            "Bars above one another on a timeline do not prove a speedup. The step's time does.",
            picture=full,
            exercise=sandbox("Make a network's layers wider, and see what is left of its speedup."),
        ),
    ]


def _full_gpu_share(run: Run) -> float:
    """Return the share of serial's kernel time that is spent in kernels which fill the whole GPU."""
    kernels = result_of(run, BASELINE).timeline or ()
    full_us = sum(kernel.duration_us for kernel in kernels if fill(kernel, run.device) == 1)
    return full_us / sum(kernel.duration_us for kernel in kernels)
