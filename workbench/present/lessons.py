"""Short lessons on the recorded runs. Every figure, and every right answer, is worked out from the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import plotly.graph_objects as go

from lanework.engine.analysis.occupancy import fill
from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.analysis.paths import CriticalPath, critical_path_of
from lanework.engine.analysis.speedup import factors
from lanework.engine.runs.run import Run, ScheduleResult

from ..store import recorded_run
from .charts.bars import speedup_bars, utilization_bars
from .charts.network import network_payload
from .charts.timeline import Panel, end_to_end_panel, measured_panel, measured_panels, timeline_payload
from .render import render, standalone
from .wording import count, number, percent, times

PARALLEL, PIPELINED = "branch-parallel", "pipelined"


@dataclass(frozen=True)
class Sequel:
    """A second part, with the timelines of another run."""

    run: Run
    title: str
    explanation: Sequence[str]


@dataclass(frozen=True)
class Lesson:
    run: Run
    played: ScheduleResult  # The schedule that the lesson is about: its graph is drawn, and Play animates it.
    setting: str
    question: str
    choices: Sequence[str]
    answer: int
    explanation: Sequence[str]
    beside: Sequence[Panel] = ()
    chart: go.Figure | None = None
    colour: str = "phase"
    critical: bool = False
    played_title: str | None = None  # Over its timeline, if not its schedule's name.
    sequel: Sequel | None = None

    @property
    def panels(self) -> list[Panel]:
        return [*self.beside, replace(measured_panel(self.run, self.played, self.played_title), sets_range=True)]


def _result(run: Run, schedule: str) -> ScheduleResult:
    result = run.result(schedule)
    assert result, f"the recorded run of {run.network} has no {schedule}"
    return result


def _nearest(guesses: Sequence[float], truth: float | None) -> int:
    return min(range(len(guesses)), key=lambda index: abs(guesses[index] - (truth or 0)))


def _ms(result: ScheduleResult) -> str:
    return number(result.step_ms, "ms").replace(" ", "\xa0")


def _streams() -> Lesson:
    run = recorded_run("branchy-depth-1-branches-3-b512")
    serial, parallel = _result(run, "serial"), _result(run, PARALLEL)
    waits = sum(len(launch.waits) for launch in parallel.plan)
    kernels = [kernel for kernel in parallel.timeline or () if kernel.alone_us]
    stretch = sum(kernel.duration_us for kernel in kernels) / sum(kernel.alone_us or 0 for kernel in kernels)
    forward_lanes = {kernel.lane for kernel in kernels if kernel.phase == "forward"}
    guesses = (1.0, 1.5, 3.0)
    return Lesson(
        run,
        parallel,
        "A CUDA stream is a queue: its kernels run in order. Kernels in different streams may run at the same "
        "time, and an event makes one stream wait for a point in another. Lanework calls a stream a lane. This "
        f"network has three equal branches, and on one lane a training step takes {_ms(serial)}.",
        f"Now the step is spread over {parallel.lanes} lanes: the three branches run side by side, and so do their "
        "gradients. How much faster is it?",
        ["No faster: there is only one GPU", "About 1.5×", "About 3×: one for each branch"],
        _nearest(guesses, parallel.speedup),
        [
            f"{times(parallel.speedup)}: {_ms(parallel)}. Going forward, {len(forward_lanes)} lanes work. The others "
            "join in going back, where each branch has three gradients to compute. But the stem, the sum and the "
            "classifier are in no branch, and kernels that share the GPU slow each other down: their "
            f"durations add up to {percent(stretch - 1)} more than when each ran alone.",
            f"{waits} waits on events keep the order right; the host waits for none of them. Step through the "
            "timeline, and click a kernel just after a gap to see what it waited for.",
        ],
        [measured_panel(run, serial)],
        colour="lane",
    )


def _launch_overhead() -> Lesson:
    run = recorded_run("googlenet-b8")
    eager, serial, parallel = (_result(run, name) for name in ("eager", "serial", PARALLEL))
    launch, overlap = eager.step_ms / serial.step_ms, serial.step_ms / parallel.step_ms
    total, traced = f"{number(launch * overlap)}×", overlap_of(eager.timeline or ())
    return Lesson(
        run,
        parallel,
        f"GoogLeNet at batch {run.settings.batch} takes {_ms(eager)} a step in the plain PyTorch loop, and "
        f"{_ms(parallel)} as a CUDA graph on {parallel.lanes} lanes: {total} as "
        "fast. Two things changed. Python no longer launches each kernel, and kernels overlap.",
        "Which of the two gained more?",
        ["Not launching from Python", "Overlapping kernels"],
        int(overlap > launch),
        [
            f"Replaying its {len(serial.timeline or ()):,} kernels on one lane takes {_ms(serial)}, which already "
            f"gains {times(launch)}. Spreading them over lanes gains {times(overlap)} on top, and the two multiply "
            f"to the {total}. In eager's traced step the GPU sat idle {percent(1 - traced.busy_us / traced.span_us)} "
            "of the time, waiting for the next launch.",
            "That is why Lanework measures every speedup against serial, the one-lane graph. Measured against "
            "eager, overlap would get the credit for both. Press All to see eager to its end.",
        ],
        [measured_panel(run, eager), measured_panel(run, serial)],
    )


def _lit_ms(result: ScheduleResult, path: CriticalPath) -> str:
    """The critical path's kernels in the measured timeline."""
    on_path = set(path.operations)
    return number(sum(k.duration_us for k in result.timeline or () if k.operation in on_path) / 1e3, "ms")


def _critical_path() -> Lesson:
    run = recorded_run("resnet50-b32")
    parallel = _result(run, PARALLEL)
    path, wide = critical_path_of(parallel.operations), _result(recorded_run("hrnet-w18-b16"), PARALLEL)
    guesses = (1.3, 3.0, 10.0)
    return Lesson(
        run,
        parallel,
        f"A step of ResNet-50 is {len(parallel.operations):,} operations, which take "
        f"{number(path.work_us / 1e3, 'ms')} "
        f"one after another. Many need the result of the one before: the longest such chain is the critical path.",
        "With endless lanes on an endless GPU, what is the most that overlap could gain?",
        [f"About {guess:g}×" for guess in guesses],
        _nearest(guesses, path.parallelism),
        [
            f"{times(path.parallelism)}. The critical path, lit in the first timeline, takes "
            f"{number(path.span_us / 1e3, 'ms')} however many lanes there are. Off it lie only the shortcuts, some "
            "casts and counters, and the weight gradients and updates, but for the very last, which end the step.",
            f"The second timeline is a real, finite GPU. Sharing it stretches the lit kernels to "
            f"{_lit_ms(parallel, path)}, and the step gained {times(parallel.speedup)}. Width is what lifts the bound. "
            "For HRNet, which keeps four resolutions side by side, it is "
            f"{times(critical_path_of(wide.operations).parallelism)}, and the measured gain is {times(wide.speedup)}.",
        ],
        [end_to_end_panel(parallel)],
        critical=True,
    )


def _bubbles(result: ScheduleResult) -> str:
    """The share of the step in which a stage has nothing to run, on average."""
    kernels = result.timeline or ()
    busy_us = fmean(overlap_of(k for k in kernels if k.lane == lane).busy_us for lane in range(result.lanes))
    return percent(1 - busy_us / overlap_of(kernels).span_us)


def _pipelines() -> Lesson:
    runs = {pieces: recorded_run(f"squeezenet1-1-b64-f{pieces}") for pieces in (1, 2, 4, 8)}
    results = {pieces: _result(run, PIPELINED) for pieces, run in runs.items()}
    fastest = max(results, key=lambda pieces: results[pieces].speedup or 0)
    whole, shown, most = results[1], results[4], results[8]
    parts = factors(runs[8], most)
    return Lesson(
        runs[4],
        shown,
        f"A pipeline cuts SqueezeNet's layers into {shown.lanes} stages, a lane each, and its batch of "
        f"{runs[4].settings.batch} into fragments. While one stage works on a fragment, the stage before it starts "
        "on the next. A stage with nothing to do is a bubble, and more fragments should leave fewer bubbles.",
        "How many fragments train fastest?",
        [count(pieces, "fragment") for pieces in results],
        list(results).index(fastest),
        [
            f"{count(fastest, 'fragment')}, at {times(results[fastest].speedup)} over serial. Even uncut, each stage "
            "computes its weight gradients while the stage before it goes on.",
            f"Cutting does remove bubbles. Below, a stage is idle {_bubbles(whole)} of the time with one fragment, and "
            f"{_bubbles(shown)} with four, which move down the stages and back up, a colour each.",
            f"But small kernels waste the GPU. Eight fragments reach only {times(most.speedup)}: overlap gains "
            f"{times(parts.overlap)} there, but on one lane that step takes {times(1 / (parts.rewrites or 1))} as "
            "long as serial's.",
        ],
        [measured_panel(runs[4], _result(runs[4], "serial")), measured_panel(runs[1], whole, "1 fragment")],
        speedup_bars({str(pieces): result for pieces, result in results.items()}, "fragments"),
        colour="fragment",
        played_title="4 fragments",
        sequel=_accumulation(),
    )


def _accumulation() -> Sequel:
    run = recorded_run("resnet50-b32-a4-in-flight-2")
    serial, piped, settings = _result(run, "serial"), _result(run, PIPELINED), run.settings
    return Sequel(
        run,
        "Where a pipeline pays: gradient accumulation",
        [
            "A batch that does not fit in memory is cut anyway, into micro-batches whose gradients are added up for "
            "one update. Now serial pays for the cutting too, so the overlap is all gain. ResNet-50 in "
            f"{settings.accumulate} micro-batches of {settings.batch // settings.accumulate} takes {_ms(serial)} on "
            f"one lane, and {_ms(piped)} on {piped.lanes} stages: {times(piped.speedup)} as fast.",
            "The price is memory, since each micro-batch under way holds its own activations. So this pipeline lets "
            f"only {settings.in_flight} in at once, and peaks at {number(piped.peak_memory_mib, 'MiB')} against "
            f"serial's {number(serial.peak_memory_mib, 'MiB')}.",
        ],
    )


def _large_batches() -> Lesson:
    runs = {batch: recorded_run(f"googlenet-b{batch}") for batch in (8, 32, 128)}
    results = {batch: _result(run, PARALLEL) for batch, run in runs.items()}
    small, large = results[8], results[128]

    def full_share(run: Run) -> str:
        kernels = _result(run, "serial").timeline or ()
        full_us = sum(kernel.duration_us for kernel in kernels if fill(kernel, run.device) == 1)
        return percent(full_us / sum(kernel.duration_us for kernel in kernels))

    ratio = (large.speedup or 1) / (small.speedup or 1)
    return Lesson(
        runs[128],
        large,
        f"At batch 8, running GoogLeNet's branches side by side gains {times(small.speedup)}. A larger batch leaves "
        f"the graph as it is: the same {len(small.operations)} operations, with the same dependencies.",
        "What does the same schedule gain at batch 128?",
        ["Less", "About the same", "More: there is more work to overlap"],
        0 if ratio < 0.9 else 1 if ratio < 1.1 else 2,
        [
            f"{times(large.speedup)}. Overlap only uses the room that kernels leave. At batch 8, kernels that fill the "
            f"GPU by themselves take {full_share(runs[8])} of serial's time; at batch 128 they take "
            f"{full_share(runs[128])}.",
            f"Kernels still run side by side {percent(large.overlap_share)} of the time, but each then runs slower. "
            "Click one in a crowded stretch to see by how much. Overlap on a timeline is not speedup.",
        ],
        [measured_panel(runs[128], _result(runs[128], "serial"))],
        speedup_bars({str(batch): result for batch, result in results.items()}, "batch size"),
    )


def _utilization() -> Lesson:
    run = recorded_run("hrnet-w18-b16")
    serial, parallel = _result(run, "serial"), _result(run, PARALLEL)
    guesses = (1.0, 1.5, 4.0)
    return Lesson(
        run,
        parallel,
        f"HRNet is training on one lane, and NVML, which nvidia-smi reads, shows "
        f"{number(serial.nvml.utilization_percent)}% GPU utilization. "
        f"The card has {run.device.sm_count} streaming multiprocessors (SMs).",
        "How much faster can the same kernels run on the same card?",
        ["No faster: it is fully used", "About 1.5×", "About 4×"],
        _nearest(guesses, parallel.speedup),
        [
            f"{times(parallel.speedup)}, on {parallel.lanes} lanes. "
            "Utilization is the share of time in which any kernel "
            f"at all was running, even on one SM. It reads {number(parallel.nvml.utilization_percent)}% now, too.",
            f"SM activity counts the SMs at work, and tells the two apart: {number(serial.nvml.sm_activity_percent)}% "
            f"and {number(parallel.nvml.sm_activity_percent)}%. Power rose from {number(serial.nvml.power_w, 'W')} to "
            f"{number(parallel.nvml.power_w, 'W')}, yet a step's energy went from "
            f"{number(serial.nvml.energy_j_per_step, 'J')} to {number(parallel.nvml.energy_j_per_step, 'J')}.",
        ],
        [measured_panel(run, serial)],
        utilization_bars([serial, parallel]),
    )


def _transformer() -> Lesson:
    run = recorded_run("techniques/not-a-cnn-mini-transformer")
    parallel = _result(run, PARALLEL)
    path = critical_path_of(parallel.operations)
    off_path = [node for index, node in enumerate(parallel.operations) if index not in path.operations]
    gradients_us = sum(node.cost_us for node in off_path if node.name in ("mm", "sum"))
    guesses = (1.0, 1.5, 3.0)
    return Lesson(
        run,
        parallel,
        "This small transformer has no branches: its shortcuts do no work, and each layer needs the result of the "
        f"one before. On one lane, a step takes {_ms(_result(run, 'serial'))}.",
        f"How much faster is it on {parallel.lanes} lanes?",
        ["No faster: nothing can run side by side", "About 1.5×", "About 3×"],
        _nearest(guesses, parallel.speedup),
        [
            f"{times(parallel.speedup)}. Going forward there is indeed nothing to overlap: all of it is on the "
            "critical path, lit below. But going back, each linear layer forks. The layer before it waits for the "
            "gradient of its input, and only the update waits for those of its weight and bias.",
            f"The faint bars are off the path: {percent(1 - path.span_us / path.work_us)} of the work, and "
            f"{percent(gradients_us / (path.work_us - path.span_us))} of that is those gradients. They find room, as "
            f"one lane keeps the SMs only {number(_result(run, 'serial').nvml.sm_activity_percent)}% active. A large "
            "transformer has the same forks, but leaves less room.",
        ],
        [end_to_end_panel(parallel)],
        critical=True,
    )


LESSONS: dict[str, Callable[[], Lesson]] = {
    "Streams and events": _streams,
    "Launch overhead": _launch_overhead,
    "The critical path": _critical_path,
    "Pipelines and bubbles": _pipelines,
    "Large batches": _large_batches,
    "Why utilization misleads": _utilization,
    "Why a transformer gains": _transformer,
}


def lesson_html(title: str, large: bool) -> str:
    position, lesson = list(LESSONS).index(title) + 1, LESSONS[title]()
    timeline = timeline_payload(lesson.panels, f"lesson-{position}", colour=lesson.colour, critical=lesson.critical)
    graph = network_payload(lesson.run, lesson.played, f"lesson-graph-{position}")
    sequel = lesson.sequel and timeline_payload(
        measured_panels(lesson.sequel.run), f"lesson-{position}-sequel", colour=lesson.colour
    )
    drawings = {"timeline": timeline, "graph": graph, "sequel_timeline": sequel}
    return render("lesson", lesson=lesson, title=title, position=position, large=large, **drawings)


def export(titles: Sequence[str], large: bool) -> bytes:
    """Lessons as one HTML file that opens offline."""
    return standalone(titles[0] if len(titles) == 1 else "Lessons", "".join(lesson_html(t, large) for t in titles))
