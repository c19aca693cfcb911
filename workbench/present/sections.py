"""Builds the optional sections of a report, such as a sweep or an ablation, for the terminal, pages and files."""

from collections.abc import Iterator

from lanework.engine.analysis.ablation import ablation_of
from lanework.engine.analysis.convolution_pairs import convolution_title
from lanework.engine.analysis.scaling import scaling_of
from lanework.engine.analysis.speedup import best, title_of
from lanework.engine.runs.run import COMPILED_IN_GRAPH, Run, TimedEngine, Timing

from .report_section import ReportSection
from .sweep_sections import sweep_sections
from .tables import Table
from .wording import DASH, count, interval, lane_noun, number, percent, times

_MAX_ROWS = 8
_BYTES_PER_MIB = 2**20


def technique_sections(run: Run) -> list[ReportSection]:
    """Return every section that the run has measurements for."""
    return [
        *sweep_sections(run),
        *_torch_compile_sections(run),
        *_search_sections(run),
        *_ablation_sections(run),
        *_scaling_sections(run),
        *algorithm_sections(run),
    ]


def _torch_compile_sections(run: Run) -> Iterator[ReportSection]:
    """Compare the fastest schedule with the torch.compile baselines, if they were timed."""
    fastest = best(run)
    if not (fastest and run.peer(COMPILED_IN_GRAPH)):
        return
    timings: list[tuple[str, Timing]] = [(title_of(fastest), fastest)]
    timings += [(baseline.name, baseline) for baseline in run.peers]
    rows = [
        [
            name,
            number(timing.step_ms),
            times(timing.speedup),
            interval(timing),
            DASH if timing is fastest else times(timing.step_ms / fastest.step_ms),
            number(timing.peak_memory_mib),
            number(timing.setup_s),
        ]
        for name, timing in timings
    ]
    speedup_header = f"Speedup of {title_of(fastest)}"
    headers = ["", "Step (ms)", "Over serial", "95% interval", speedup_header, "Memory (MiB)", "Set-up (s)"]
    yield ReportSection(
        title="Against torch.compile",
        text="These baselines were timed in the same rounds as the schedules, each with a fused optimizer. "
        "reduce-overhead launches its graphs and its optimizer from Python, so its time also depends on the CPU. "
        "Set-up is much shorter when the network is already in the compiler's cache.",
        tables=(Table(headers, rows),),
    )


def _search_sections(run: Run) -> Iterator[ReportSection]:
    """List the schedules that `auto` tried."""
    for result in run.results:
        search = result.search
        if not search:
            continue
        rows = []
        for attempt in search.attempts:
            chosen = attempt.schedule == search.chosen and attempt.lanes == search.lanes
            rows.append(
                [
                    attempt.schedule,
                    str(attempt.lanes_used or DASH),
                    number(attempt.step_ms),
                    number(attempt.memory_mib),
                    "chosen" if chosen else attempt.ruled_out or "",
                ]
            )
        searcher = "An earlier run" if search.cached else "This run"
        headers = ["Schedule", f"{lane_noun(run).capitalize()}s", "Step (ms)", "Memory (MiB)", ""]
        yield ReportSection(
            title=f"What {title_of(result)} tried",
            text=f"{searcher} searched for {number(search.took_s, 's')}, with a budget of {search.budget_s:g} s, and "
            f"chose {search.chosen}. Each time below is a single short measurement, so the winner must then beat "
            "serial again in paired rounds.",
            tables=(Table(headers, rows),),
        )


def _ablation_sections(run: Run) -> Iterator[ReportSection]:
    """Show how much each part of a schedule contributes, if the run left parts out in turn."""
    gains = ablation_of(run)
    if not gains:
        return
    rows = [[gain.of, gain.schedule, times(gain.gain), f"{gain.spread[0]:.2f}–{gain.spread[1]:.2f}"] for gain in gains]
    yield ReportSection(
        title="What each part adds",
        text="Each figure is the step time without that part, divided by the step time with every part. "
        "The parts depend on each other, so the figures do not multiply.",
        tables=(Table(["Part", "Schedule", "Speedup", "Range over rounds"], rows),),
        chart_data=gains,
    )


def _scaling_sections(run: Run) -> Iterator[ReportSection]:
    """Explain why batch-parallel on a CPU falls short of linear scaling."""
    scaling = scaling_of(run)
    if not scaling:
        return
    text = (
        f"Compared with one thread, the speedup is {times(scaling.over_one_thread)} with "
        f"{count(scaling.workers, 'worker')}, and {times(scaling.serial_over_one_thread)} with PyTorch's own "
        f"{count(run.device.cores or 1, 'thread')} (serial). "
        f"Without merging gradients or waiting, the workers would reach {times(scaling.ceiling)}."
    )
    if scaling.cores_worth:
        text += f" On independent matrix multiplications, these cores do {times(scaling.cores_worth)} the work of one."

    step_us = sum(scaling.shares_us.values()) or 1.0
    share_rows = [
        [name, number(cost_us / 1e3), percent(cost_us / step_us)] for name, cost_us in scaling.shares_us.items()
    ]
    layer_rows = []
    for layer in sorted(scaling.layers_us, key=lambda name: scaling.layers_us[name][1], reverse=True):
        batch_us, shard_us = scaling.layers_us[layer]
        layer_rows.append([layer, number(batch_us), number(shard_us), times(batch_us / shard_us if shard_us else None)])
    layer_headers = ["Layer", "One thread, whole batch (µs)", "One worker, its shard (µs)", "Speedup"]
    yield ReportSection(
        title="What limits batch-parallel's scaling",
        text=text,
        tables=(
            Table(["Part of a worker's step", "Time (ms)", "Share"], share_rows),
            Table(layer_headers, _truncated(layer_rows)),
        ),
        chart_data=scaling,
    )


def algorithm_sections(run: Run) -> Iterator[ReportSection]:
    """Yield a section for each schedule that chose cuDNN's convolution engines itself."""
    for result in run.results:
        algorithms = result.algorithms
        if not algorithms:
            continue
        slower = [choice for choice in algorithms.choices if choice.chosen != choice.fastest_alone]
        slower.sort(key=lambda choice: choice.chosen.alone_us - choice.fastest_alone.alone_us, reverse=True)
        text = (
            f"Lanework chose a cuDNN engine for {count(len(algorithms.choices), 'convolution')}. For "
            f"{len(algorithms.choices) - len(slower)} of them, it is the engine that is fastest alone. Together, the "
            f"streams use at most {number(algorithms.workspace_mib, 'MiB')} of workspace, out of a budget of "
            f"{algorithms.budget_mib:g} MiB."
        )
        if algorithms.pairs:
            chosen_alone_us = sum(pair.fastest_alone_us for pair in algorithms.pairs)
            chosen_together_us = sum(pair.fastest_together_us for pair in algorithms.pairs)
            text += (
                f" Run side by side, {count(len(algorithms.pairs), 'overlapping pair')} took "
                f"{number(chosen_alone_us, 'µs')} with the engines that are fastest alone, "
                f"and {number(chosen_together_us, 'µs')} with those chosen together."
            )
        rows = [
            [
                convolution_title(result.operations[choice.operation]),
                *_engine_cells(choice.fastest_alone),
                *_engine_cells(choice.chosen),
            ]
            for choice in slower
        ]
        headers = ["Convolution", "Fastest alone", "µs", "MiB", "Chosen", "µs", "MiB"]
        tables = (Table(headers, _truncated(rows)),) if rows else ()
        yield ReportSection(title=f"Algorithms under {result.schedule}", text=text, tables=tables)


def _truncated(rows: list[list[str]]) -> list[list[str]]:
    """Return the first rows of a long table, and a last row that counts the rest."""
    if len(rows) <= _MAX_ROWS + 1:
        return rows
    empty_cells = [""] * (len(rows[0]) - 1)
    return [*rows[:_MAX_ROWS], [f"and {len(rows) - _MAX_ROWS:,} more", *empty_cells]]


def _engine_cells(engine: TimedEngine) -> list[str]:
    """Return a cuDNN engine's short name, time and workspace size."""
    workspace_mib = number(engine.workspace_bytes / _BYTES_PER_MIB) if engine.workspace_bytes else DASH
    return [engine.name.partition("_")[0], number(engine.alone_us), workspace_mib]
