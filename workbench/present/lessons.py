"""Short lessons on the recorded runs. Every figure, and every correct answer, is computed from the recorded data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import plotly.graph_objects as go

from lanework.engine.analysis.occupancy import fill
from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.analysis.speedup import factors
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL, EAGER

from ..store import recorded_run
from .charts.bars import speedup_bars, utilization_bars
from .charts.network import network_payload
from .charts.timeline import Panel, end_to_end_panel, measured_panel, measured_panels, timeline_payload
from .render import render, standalone
from .wording import count, number, percent, times

_PIPELINED = "pipelined"


@dataclass(frozen=True, kw_only=True)
class FollowUp:
    """A lesson's second part, which shows the timelines of another run."""

    run: Run
    title: str
    explanation: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class LessonPage:
    """A multiple-choice question about a recorded run, and the explanation that appears once it is answered."""

    run: Run
    featured: ScheduleResult  # The schedule whose layer graph is drawn, and whose timeline Play animates.
    introduction: str
    question: str
    choices: Sequence[str]
    answer: int  # An index into `choices`.
    explanation: Sequence[str]
    other_panels: Sequence[Panel] = ()  # Timelines to draw above the featured one.
    chart: go.Figure | None = None
    colour_by: str = "phase"
    show_critical_path: bool = False
    featured_title: str | None = None  # By default, the schedule's name.
    follow_up: FollowUp | None = None

    @property
    def panels(self) -> list[Panel]:
        featured = measured_panel(self.run, self.featured, self.featured_title)
        return [*self.other_panels, replace(featured, sets_range=True)]


def _result(run: Run, schedule: str) -> ScheduleResult:
    result = run.result(schedule)
    assert result, f"the recorded run of {run.network} has no {schedule}"
    return result


def _closest_choice(choices: Sequence[float], measured: float | None) -> int:
    return min(range(len(choices)), key=lambda index: abs(choices[index] - (measured or 0)))


def _step_time(result: ScheduleResult) -> str:
    """Format a step time with a non-breaking space before its unit."""
    return number(result.step_ms, "ms").replace(" ", "\xa0")


def _streams() -> LessonPage:
    run = recorded_run("branchy-depth-1-branches-3-b512")
    serial = _result(run, BASELINE)
    parallel = _result(run, BRANCH_PARALLEL)
    waits = sum(len(launch.waits) for launch in parallel.plan)
    kernels = [kernel for kernel in parallel.timeline or () if kernel.alone_us]
    slowdown = sum(kernel.duration_us for kernel in kernels) / sum(kernel.alone_us or 0 for kernel in kernels)
    forward_lanes = {kernel.lane for kernel in kernels if kernel.phase == "forward"}
    return LessonPage(
        run=run,
        featured=parallel,
        introduction="A CUDA stream is a queue whose kernels run in order. Kernels in different streams may run at "
        "the same time, and an event makes one stream wait until another has reached a given point. This network has "
        f"three equal branches. On one stream, a training step takes {_step_time(serial)}.",
        question=f"Now the step is spread over {parallel.lanes} streams, so the three branches run side by side, and "
        "so do their gradients. How much faster is it?",
        choices=["No faster: there is only one GPU", "About 1.5×", "About 3×: one for each branch"],
        answer=_closest_choice((1.0, 1.5, 3.0), parallel.speedup),
        explanation=[
            f"{times(parallel.speedup)}: {_step_time(parallel)}. The forward pass uses {len(forward_lanes)} streams. "
            "The others join in the backward pass, where each branch computes three gradients: of its input, weight "
            "and bias. But the stem, the sum and the classifier are outside the branches. Also, kernels that share "
            f"the GPU slow each other down: their durations add up to {percent(slowdown - 1)} more than when each "
            "ran alone.",
            f"Streams wait on events {waits} times to keep the order correct, and the CPU waits for none of them. Step "
            "through the timeline, and click a kernel just after a gap to see what it waited for.",
        ],
        other_panels=[measured_panel(run, serial)],
        colour_by="lane",
    )


def _launch_overhead() -> LessonPage:
    run = recorded_run("googlenet-b8")
    eager = _result(run, EAGER)
    serial = _result(run, BASELINE)
    parallel = _result(run, BRANCH_PARALLEL)
    launch_speedup = eager.step_ms / serial.step_ms
    overlap_speedup = serial.step_ms / parallel.step_ms
    total = f"{number(launch_speedup * overlap_speedup)}×"
    eager_trace = overlap_of(eager.timeline or ())
    idle_share = 1 - eager_trace.busy_us / eager_trace.span_us
    return LessonPage(
        run=run,
        featured=parallel,
        introduction=f"GoogLeNet at batch {run.settings.batch} takes {_step_time(eager)} per step in a plain (eager) "
        f"PyTorch loop, and {_step_time(parallel)} as a CUDA graph on {parallel.lanes} streams: {total} as fast. "
        "Two things changed: Python no longer launches each kernel, and kernels overlap.",
        question="Which of the two gained more?",
        choices=["Not launching from Python", "Overlapping kernels"],
        answer=1 if overlap_speedup > launch_speedup else 0,
        explanation=[
            f"Replaying its {len(serial.timeline or ()):,} kernels on one stream takes {_step_time(serial)}, which "
            f"already gains {times(launch_speedup)}. Spreading them over streams gains {times(overlap_speedup)} on "
            f"top, and the two multiply to the {total}. In eager's traced step the GPU sat idle {percent(idle_share)} "
            "of the time, waiting for the next launch.",
            "That is why Lanework measures every speedup against serial, a CUDA graph on one stream. Measured against "
            "eager, overlap would get the credit for both. Press All to see the whole of eager's step.",
        ],
        other_panels=[measured_panel(run, eager), measured_panel(run, serial)],
    )


def _critical_path() -> LessonPage:
    run = recorded_run("resnet50-b32")
    parallel = _result(run, BRANCH_PARALLEL)
    path = critical_path_of(parallel.operations)
    on_path = set(path.operations)
    measured_path_us = sum(kernel.duration_us for kernel in parallel.timeline or () if kernel.operation in on_path)
    hrnet = _result(recorded_run("hrnet-w18-b16"), BRANCH_PARALLEL)
    hrnet_path = critical_path_of(hrnet.operations)
    choices = (1.3, 3.0, 10.0)
    return LessonPage(
        run=run,
        featured=parallel,
        introduction=f"A training step of ResNet-50 has {len(parallel.operations):,} operations, which take "
        f"{number(path.work_us / 1e3, 'ms')} one after another. Many of them need the result of the one before. "
        "The longest such chain is called the critical path.",
        question="With unlimited streams on an infinitely large GPU, what is the most that overlap could gain?",
        choices=[f"About {choice:g}×" for choice in choices],
        answer=_closest_choice(choices, path.parallelism),
        explanation=[
            f"{times(path.parallelism)}. The critical path, highlighted in the first timeline, takes "
            f"{number(path.span_us / 1e3, 'ms')} however many streams there are. The only work off it is the "
            "shortcuts, some casts and counters, and the weight gradients and updates, except for the very last ones, "
            "which end the step.",
            "The second timeline is from a real GPU. Sharing it slows the highlighted kernels to "
            f"{number(measured_path_us / 1e3, 'ms')}, and the step gained {times(parallel.speedup)}. More independent "
            "branches raise the limit. For HRNet, which keeps four resolutions side by side, the limit is "
            f"{times(hrnet_path.parallelism)}, and the measured gain is {times(hrnet.speedup)}.",
        ],
        other_panels=[end_to_end_panel(run, parallel)],
        show_critical_path=True,
    )


def _bubble_share(result: ScheduleResult) -> float:
    """Return the share of the step for which the average pipeline stage is idle."""
    kernels = result.timeline or ()
    stages = [[kernel for kernel in kernels if kernel.lane == lane] for lane in range(result.lanes)]
    mean_busy_us = fmean(overlap_of(stage).busy_us for stage in stages)
    return 1 - mean_busy_us / overlap_of(kernels).span_us


def _pipelines() -> LessonPage:
    runs = {fragments: recorded_run(f"squeezenet1-1-b64-f{fragments}") for fragments in (1, 2, 4, 8)}
    results = {fragments: _result(run, _PIPELINED) for fragments, run in runs.items()}
    fastest = max(results, key=lambda fragments: results[fragments].speedup or 0)
    factors_at_eight = factors(runs[8], results[8])
    return LessonPage(
        run=runs[4],
        featured=results[4],
        featured_title="4 fragments",
        introduction=f"A pipeline splits SqueezeNet's layers into {results[4].lanes} stages, each on its own stream, "
        f"and splits its batch of {runs[4].settings.batch} into fragments. While one stage works on a fragment, the "
        "stage before it starts on the next. A stage's idle time is called a bubble, and more fragments should mean "
        "fewer bubbles.",
        question="How many fragments train fastest?",
        choices=[count(fragments, "fragment") for fragments in results],
        answer=list(results).index(fastest),
        explanation=[
            f"{count(fastest, 'fragment')}, at {times(results[fastest].speedup)} over serial. Even with the batch "
            "whole, each stage computes its weight gradients while the stage before it continues the backward pass.",
            f"Splitting does remove bubbles. Below, a stage is idle {percent(_bubble_share(results[1]))} of the time "
            f"with one fragment, and {percent(_bubble_share(results[4]))} with four. Each fragment has its own colour, "
            "and moves down the stages and back up.",
            f"But small kernels use the GPU poorly. Eight fragments reach only {times(results[8].speedup)}: overlap "
            f"gains {times(factors_at_eight.overlap)} there, but on one stream that step takes "
            f"{times(1 / (factors_at_eight.rewrites or 1))} as long as serial's.",
        ],
        other_panels=[
            measured_panel(runs[4], _result(runs[4], BASELINE)),
            measured_panel(runs[1], results[1], "1 fragment"),
        ],
        chart=speedup_bars({str(fragments): result for fragments, result in results.items()}, "fragments"),
        colour_by="fragment",
        follow_up=_gradient_accumulation(),
    )


def _gradient_accumulation() -> FollowUp:
    run = recorded_run("resnet50-b32-a4-in-flight-2")
    serial = _result(run, BASELINE)
    pipelined = _result(run, _PIPELINED)
    settings = run.settings
    return FollowUp(
        run=run,
        title="Where a pipeline pays off: gradient accumulation",
        explanation=[
            "A batch that does not fit in memory has to be split anyway, into micro-batches whose gradients are summed "
            "for one update. Now serial pays for the splitting too, so the overlap is pure gain. ResNet-50 in "
            f"{settings.accumulate} micro-batches of {settings.batch // settings.accumulate} takes "
            f"{_step_time(serial)} on one stream, and {_step_time(pipelined)} on {pipelined.lanes} stages: "
            f"{times(pipelined.speedup)} as fast.",
            "The cost is memory, because each micro-batch in flight holds its own activations. So this pipeline allows "
            f"only {settings.in_flight} in flight at once, and peaks at {number(pipelined.peak_memory_mib, 'MiB')} "
            f"against serial's {number(serial.peak_memory_mib, 'MiB')}.",
        ],
    )


def _full_gpu_share(run: Run) -> float:
    """Return the share of serial's kernel time that is spent in kernels which fill the whole GPU."""
    kernels = _result(run, BASELINE).timeline or ()
    full_us = sum(kernel.duration_us for kernel in kernels if fill(kernel, run.device) == 1)
    return full_us / sum(kernel.duration_us for kernel in kernels)


def _large_batches() -> LessonPage:
    runs = {batch: recorded_run(f"googlenet-b{batch}") for batch in (8, 32, 128)}
    results = {batch: _result(run, BRANCH_PARALLEL) for batch, run in runs.items()}
    small = results[8]
    large = results[128]
    return LessonPage(
        run=runs[128],
        featured=large,
        introduction=f"At batch 8, running GoogLeNet's branches side by side gains {times(small.speedup)}. A larger "
        f"batch does not change the graph: it has the same {len(small.operations)} operations, with the same "
        "dependencies.",
        question="What does the same schedule gain at batch 128?",
        choices=["Less", "About the same", "More: there is more work to overlap"],
        answer=_closest_choice((0.8, 1.0, 1.2), (large.speedup or 1) / (small.speedup or 1)),
        explanation=[
            f"{times(large.speedup)}. Overlap can only use the part of the GPU that a kernel leaves free. At batch 8, "
            f"kernels that fill the GPU by themselves take {percent(_full_gpu_share(runs[8]))} of serial's time. At "
            f"batch 128 they take {percent(_full_gpu_share(runs[128]))}.",
            f"Kernels still run side by side {percent(large.overlap_share)} of the time, but each of them then runs "
            "slower. Click one in a crowded part of the timeline to see by how much. Overlap on a timeline does not "
            "always mean a speedup.",
        ],
        other_panels=[measured_panel(runs[128], _result(runs[128], BASELINE))],
        chart=speedup_bars({str(batch): result for batch, result in results.items()}, "batch size"),
    )


def _utilization() -> LessonPage:
    run = recorded_run("hrnet-w18-b16")
    serial = _result(run, BASELINE)
    parallel = _result(run, BRANCH_PARALLEL)
    before = serial.nvml
    after = parallel.nvml
    return LessonPage(
        run=run,
        featured=parallel,
        introduction="HRNet is training on one stream. NVML, the library behind nvidia-smi, shows "
        f"{number(before.utilization_percent)}% GPU utilization. "
        f"The GPU has {run.device.sm_count} streaming multiprocessors (SMs).",
        question="How much faster can the same kernels run on the same GPU?",
        choices=["No faster: it is fully used", "About 1.5×", "About 4×"],
        answer=_closest_choice((1.0, 1.5, 4.0), parallel.speedup),
        explanation=[
            f"{times(parallel.speedup)}, on {parallel.lanes} streams. Utilization is the share of time in which any "
            f"kernel at all was running, even on one SM. It reads {number(after.utilization_percent)}% now, too.",
            "SM activity counts the SMs at work, so it tells the two schedules apart: "
            f"{number(before.sm_activity_percent)}% and {number(after.sm_activity_percent)}%. Power rose from "
            f"{number(before.power_w, 'W')} to {number(after.power_w, 'W')}, yet the energy per step went from "
            f"{number(before.energy_j_per_step, 'J')} to {number(after.energy_j_per_step, 'J')}.",
        ],
        other_panels=[measured_panel(run, serial)],
        chart=utilization_bars([serial, parallel]),
    )


def _transformer() -> LessonPage:
    run = recorded_run("techniques/not-a-cnn-mini-transformer")
    serial = _result(run, BASELINE)
    parallel = _result(run, BRANCH_PARALLEL)
    path = critical_path_of(parallel.operations)
    off_path = [operation for index, operation in enumerate(parallel.operations) if index not in path.operations]
    # A linear layer's weight gradient is an `mm`, and its bias gradient is a `sum`.
    gradients_us = sum(operation.cost_us for operation in off_path if operation.name in ("mm", "sum"))
    return LessonPage(
        run=run,
        featured=parallel,
        introduction="This small transformer has no branches: its residual connections do no work, and each layer "
        f"needs the result of the one before. On one stream, a step takes {_step_time(serial)}.",
        question=f"How much faster is it on {parallel.lanes} streams?",
        choices=["No faster: nothing can run side by side", "About 1.5×", "About 3×"],
        answer=_closest_choice((1.0, 1.5, 3.0), parallel.speedup),
        explanation=[
            f"{times(parallel.speedup)}. The forward pass indeed has nothing to overlap: all of it is on the critical "
            "path, highlighted below. But in the backward pass, each linear layer forks. The layer before it needs the "
            "gradient of its input, while only the update needs the gradients of its weight and bias.",
            f"The faint bars are off the path: {percent(1 - path.span_us / path.work_us)} of the work, and "
            f"{percent(gradients_us / (path.work_us - path.span_us))} of that is those gradients. There is room for "
            f"them, because one stream keeps the SMs only {number(serial.nvml.sm_activity_percent)}% active. A large "
            "transformer has the same forks, but leaves less room.",
        ],
        other_panels=[end_to_end_panel(run, parallel)],
        show_critical_path=True,
    )


LESSONS: dict[str, Callable[[], LessonPage]] = {
    "Streams and events": _streams,
    "Launch overhead": _launch_overhead,
    "The critical path": _critical_path,
    "Pipelines and bubbles": _pipelines,
    "Large batches": _large_batches,
    "Why utilization misleads": _utilization,
    "Why a transformer gains": _transformer,
}


def lesson_html(title: str, large: bool) -> str:
    """Return the HTML for one lesson. `large` enlarges the text for a projector."""
    position = list(LESSONS).index(title) + 1
    lesson = LESSONS[title]()
    key = f"lesson-{position}"
    follow_up_timeline = None
    if lesson.follow_up:
        panels = measured_panels(lesson.follow_up.run)
        follow_up_timeline = timeline_payload(panels, f"{key}-sequel", colour=lesson.colour_by)
    return render(
        "lesson",
        lesson=lesson,
        title=title,
        position=position,
        large=large,
        timeline=timeline_payload(lesson.panels, key, colour=lesson.colour_by, critical=lesson.show_critical_path),
        graph=network_payload(lesson.run, lesson.featured, f"lesson-graph-{position}"),
        follow_up_timeline=follow_up_timeline,
    )


def export(titles: Sequence[str], large: bool) -> bytes:
    """Return the given lessons as one HTML file that opens offline."""
    body = "".join(lesson_html(title, large) for title in titles)
    return standalone(titles[0] if len(titles) == 1 else "Lessons", body)
