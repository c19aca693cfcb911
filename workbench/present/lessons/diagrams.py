"""Small labelled timelines, which web/lesson/stream_chart.js draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..charts.style import BLUE, GREY


@dataclass(frozen=True, kw_only=True)
class DiagramBar:
    row: int
    start: float
    end: float
    colour: str
    label: str = ""
    node: str | None = None  # The box of the graph that lights up while it runs.
    height: int = 1  # In rows.


@dataclass(frozen=True, kw_only=True)
class DiagramArrow:
    """An arrow from the end of one bar to the start of another. Both are indices into the panel's bars."""

    source: int
    target: int
    label: str = ""
    is_race: bool = False


@dataclass(frozen=True, kw_only=True)
class DiagramPanel:
    title: str
    rows: Sequence[str]
    bars: Sequence[DiagramBar]
    arrows: Sequence[DiagramArrow] = ()


@dataclass(frozen=True, kw_only=True)
class SketchedKernel:
    """A kernel in a schematic, with a made-up duration."""

    name: str
    duration: float
    after: Sequence[str] = ()
    colour: str = BLUE


@dataclass(frozen=True, kw_only=True)
class Diagram:
    """Timelines on one axis, under the graph of their kernels. Play moves both, and the graph follows the last one."""

    panels: Sequence[DiagramPanel]
    graph: Sequence[SketchedKernel] = ()
    legend: Mapping[str, str] = field(default_factory=dict)  # Each entry's colour.
    recorded: str | None = None  # Where it was measured, in µs. Without this it is a schematic, and has no scale.


def chain(durations: Mapping[str, float], *, after: Sequence[str] = (), colour: str = BLUE) -> list[SketchedKernel]:
    """Return kernels that each need the one before."""
    kernels = []
    for name, duration in durations.items():
        kernels.append(SketchedKernel(name=name, duration=duration, after=after, colour=colour))
        after = [name]
    return kernels


def on_streams(
    title: str,
    kernels: Sequence[SketchedKernel],
    streams: Mapping[str, int] | None = None,
    *,
    earliest: Mapping[str, float] | None = None,
    event_names: Mapping[str, str] | None = None,
) -> DiagramPanel:
    """Start each kernel when its stream is free and its inputs are ready, and draw an arrow for each wait.

    The mappings are by a kernel's name. `streams` places the kernels that are not on stream 0, `earliest` holds a
    kernel back, and `event_names` labels the arrow into a kernel.
    """
    positions = {kernel.name: position for position, kernel in enumerate(kernels)}
    bars: list[DiagramBar] = []
    arrows = []
    for position, kernel in enumerate(kernels):
        row = (streams or {}).get(kernel.name, 0)
        inputs = [positions[name] for name in kernel.after]
        ends = [bar.end for index, bar in enumerate(bars) if bar.row == row or index in inputs]
        start = max([(earliest or {}).get(kernel.name, 0.0), *ends])
        end = start + kernel.duration
        bars.append(
            DiagramBar(row=row, start=start, end=end, colour=kernel.colour, label=kernel.name, node=kernel.name)
        )
        label = (event_names or {}).get(kernel.name, "")
        arrows += [DiagramArrow(source=each, target=position, label=label) for each in inputs if bars[each].row != row]
    rows = [f"stream {row}" for row in range(max(bar.row for bar in bars) + 1)]
    return DiagramPanel(title=title, rows=rows, bars=bars, arrows=arrows)


def launched_one_by_one(title: str, kernels: Sequence[SketchedKernel], launch_duration: float) -> DiagramPanel:
    """Return the CPU's launches in one row, and in a second the kernels, each of which starts after its launch."""
    launched = {kernel.name: (position + 1) * launch_duration for position, kernel in enumerate(kernels)}
    on_gpu = on_streams(title, kernels, dict.fromkeys(launched, 1), earliest=launched).bars
    launches = [
        DiagramBar(row=0, start=end - launch_duration, end=end, colour=GREY, label="launch")
        for end in launched.values()
    ]
    arrows = [DiagramArrow(source=position, target=len(kernels) + position) for position in range(len(kernels))]
    return DiagramPanel(title=title, rows=["CPU", "GPU"], bars=[*launches, *on_gpu], arrows=arrows)


def on_sms(panel: DiagramPanel, sm_count: int, sms_per_kernel: int = 1) -> DiagramPanel:
    """Redraw a panel of streams with a row for each SM. Each stream's kernels get `sms_per_kernel` of their own."""
    bars = [replace(bar, row=bar.row * sms_per_kernel, height=sms_per_kernel) for bar in panel.bars]
    return DiagramPanel(title=panel.title, rows=[f"SM {sm}" for sm in range(sm_count)], bars=bars)
