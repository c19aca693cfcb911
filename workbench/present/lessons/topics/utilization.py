"""A GPU at 100% utilization can have most of its SMs idle."""

from lanework.engine.runs.run import ScheduleResult
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL

from ....store import recorded_run
from ...charts.style import BLUE, GREEN, GREY, ORANGE, PINK
from ...wording import number, percent, provenance, times
from ..diagrams import Diagram, chain, on_sms, on_streams
from ..knobs import KnobFigure, shipped_predictions
from ..slides import (
    BarChart,
    ChartRow,
    Question,
    Slide,
    closest_choice,
    milliseconds,
    recap,
    result_of,
    sandbox,
    time_row,
    trace,
)

_SIZE_COLOURS = {"56×56": BLUE, "28×28": ORANGE, "14×14": GREEN, "7×7": PINK}
_BRANCHES = [kernel for size, colour in _SIZE_COLOURS.items() for kernel in chain({size: 3}, colour=colour)]
_MODULE = [*_BRANCHES, *chain({"exchange": 2}, after=list(_SIZE_COLOURS), colour=GREY)]


def slides() -> list[Slide]:
    run = recorded_run("hrnet-w18-b16")
    serial = result_of(run, BASELINE)
    parallel = result_of(run, BRANCH_PARALLEL)
    before = serial.nvml
    after = parallel.nvml
    streams = f"{parallel.lanes} streams"
    readings = [
        ("Utilization, one stream", before.utilization_percent, GREY),
        (f"Utilization, {streams}", after.utilization_percent, GREY),
        ("SM activity, one stream", before.sm_activity_percent, BLUE),
        (f"SM activity, {streams}", after.sm_activity_percent, BLUE),
    ]
    own_streams = {size: stream for stream, size in enumerate(_SIZE_COLOURS)}
    one_at_a_time = on_sms(on_streams("One stream: 100% utilization, 25% SM activity", _BRANCHES), 4)
    return [
        Slide(
            title="A GPU that is never idle",
            text="HRNet keeps an image at up to four resolutions, which exchange their results from time to time. As a "
            "CUDA graph on one stream, each kernel follows the last with hardly a gap.",
            figure=Diagram(graph=_MODULE, panels=[on_streams("", _MODULE)]),
        ),
        Slide(
            title="HRNet on a real GPU",
            text=f"A training step is {len(serial.timeline or ()):,} kernels, and takes "
            f"{milliseconds(serial.step_ms)}. Meanwhile NVML, the library behind `nvidia-smi`, shows "
            f"{number(before.utilization_percent)}% GPU utilization.",
            figure=trace(run, BASELINE),
        ),
        Slide(
            title="Is there anything left to gain?",
            text=f"Utilization is already {number(before.utilization_percent)}%. How much faster can the same step run "
            "on the same GPU?",
            question=Question(
                choices=["No faster: it is fully used", "About 1.5×", "About 4×"],
                answer=closest_choice((1.0, 1.5, 4.0), parallel.speedup),
                feedback=f"It is {times(parallel.speedup)} as fast on {streams}.",
            ),
            figure=BarChart(
                title="Time per step",
                rows=[time_row("One stream", serial.step_ms), time_row(streams, parallel.step_ms, is_answer=True)],
                recorded=provenance(run, recorded=True),
            ),
        ),
        Slide(
            title="There was room all along",
            text=f"On {streams} the step takes {milliseconds(parallel.step_ms)}. Utilization cannot tell the "
            f"difference: it now reads {number(after.utilization_percent)}%.",
            figure=trace(run, BASELINE, BRANCH_PARALLEL),
        ),
        Slide(
            title="Utilization counts time, not SMs",
            text="It is the share of the time in which any kernel at all is running, even on one of the GPU's "
            f"{run.device.sm_count} SMs. Both of these steps have 100% utilization. SM activity is the share of the "
            "SMs at work.",
            figure=Diagram(
                panels=[
                    one_at_a_time,
                    on_sms(on_streams("Four streams: 100% utilization, 100% SM activity", _BRANCHES, own_streams), 4),
                ]
            ),
        ),
        Slide(
            title="SM activity tells them apart",
            text=f"With more SMs at work, the power rose from {number(before.power_w, 'W')} to "
            f"{number(after.power_w, 'W')}. But a step ends so much sooner that its energy fell from "
            f"{number(before.energy_j_per_step, 'J')} to {number(after.energy_j_per_step, 'J')}.",
            figure=BarChart(
                title="NVML's readings while HRNet trains",
                rows=[
                    ChartRow(label=label, value=reading or 0, text=f"{number(reading)}%", colour=colour)
                    for label, reading, colour in readings
                ],
                recorded=provenance(run, recorded=True),
                full_scale=100,
            ),
        ),
        Slide(
            title="Add streams",
            text=_compare_with_prediction(parallel),
            figure=KnobFigure(name="hrnet-streams", start=2, measured={parallel.lanes: parallel.speedup}),
        ),
        recap(
            "Utilization only says that some kernel was running, however small.",
            "SM activity says how much of the GPU was at work.",
            "High utilization with low SM activity means that there is room for overlap.",
            picture=one_at_a_time,
            exercise=sandbox("Give a network more branches, and see how much room it has."),
        ),
    ]


def _compare_with_prediction(measured: ScheduleResult) -> str:
    """Return the slider's text, which says how far its prediction is from the measurement."""
    assert measured.speedup
    predictions = shipped_predictions()
    predicted = predictions.knobs["hrnet-streams"][measured.lanes].speedup
    error = predicted / measured.speedup - 1
    comparison = (
        f"For {measured.lanes} streams the predictor says {times(predicted)}, and the GPU gave "
        f"{times(measured.speedup)}. The prediction is {percent(abs(error))} too {'low' if error < 0 else 'high'}"
    )
    if abs(error) > predictions.speedup_error.worst:
        return f"{comparison}, worse than the worst error below. Only measuring can tell how many streams HRNet needs."
    return f"{comparison}. How many streams does it expect HRNet to need for most of its gain?"
