"""What a run shows of each technique, such as an ablation or a sweep, for the terminal, the page and reports alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from lanework.engine.analysis.ablation import ablation_of
from lanework.engine.analysis.convolution_pairs import convolution_title
from lanework.engine.analysis.scaling import scaling_of
from lanework.engine.analysis.speedup import best, title_of
from lanework.engine.analysis.step_model import measured_best, predicted_best, regret
from lanework.engine.runs.run import COMPILED_IN_GRAPH, Engine, Run, Sweep
from lanework.engine.spec.sweeps import SWEPT_SETTINGS

from .tables import Table
from .wording import DASH, check_word, count, interval, number, percent, times

_ROWS_SHOWN = 8
_MIB = 2**20


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    tables: tuple[Table, ...]
    subject: object = None  # What charts/techniques.py draws beside the first table.


def technique_sections(run: Run) -> list[Section]:
    return [
        *sweep_sections(run),
        *_peers(run),
        *_searches(run),
        *_ablation(run),
        *_scaling(run),
        *algorithm_sections(run),
    ]


def sweep_sections(run: Run) -> list[Section]:
    return [Section(f"{w.schedule} over {w.over}", _sweep_text(w), (_sweep_table(w),), w) for w in run.sweeps]


def _sweep_text(sweep: Sweep) -> str:
    first, last = sweep.points[0], sweep.points[-1]
    if sweep.over not in SWEPT_SETTINGS:
        return (
            f"Measured: {times(first.speedup)} over serial at {sweep.over} {first.value}, "
            f"and {times(last.speedup)} at {last.value}."
        )
    fastest, guess, lost = measured_best(sweep), predicted_best(sweep), regret(sweep)
    text = f"Measured best{' for each sample' if sweep.over == 'batch' else ''}: {fastest.value}."
    if guess:
        error = median(abs(point.predicted_ms / point.step_ms - 1) for point in sweep.points if point.predicted_ms)
        verdict = "the same" if guess is fastest else f"{guess.value}, which measured {percent(lost, 1)} slower"
        text += f" Predicted best: {verdict}. The predicted times are off by a median of {percent(error)}."
    return text + ("" if all(point.same_maths for point in sweep.points) else " Starred values change the maths.")


def _sweep_table(sweep: Sweep) -> Table:
    return Table(
        [sweep.over.capitalize(), "Predicted (ms)", "Measured (ms)", "Over serial", "95% interval", "Check"],
        [
            [
                f"{point.value}{'' if point.same_maths else '*'}",
                number(point.predicted_ms),
                number(point.step_ms),
                times(point.speedup),
                interval(point),
                check_word(point.check),
            ]
            for point in sweep.points
        ],
    )


def _peers(run: Run) -> Iterator[Section]:
    ours = best(run)
    if not (ours and run.peer(COMPILED_IN_GRAPH)):
        return
    rows = [
        [
            name,
            number(timing.step_ms),
            times(timing.speedup),
            interval(timing),
            DASH if timing is ours else times(timing.step_ms / ours.step_ms),
            number(timing.peak_memory_mib),
            number(timing.setup_s),
        ]
        for name, timing in ((title_of(ours), ours), *((peer.name, peer) for peer in run.peers))
    ]
    lead = f"{title_of(ours)} over it"
    headers = ["", "Step (ms)", "Over serial", "95% interval", lead, "Memory (MiB)", "Set-up (s)"]
    yield Section(
        "Against torch.compile",
        "Measured in the same rounds as the schedules, each with a fused optimizer. reduce-overhead launches "
        "its graphs and its optimizer from Python, so its time depends on the host too. Set-up is far shorter where "
        "the compiler's cache already held the network.",
        (Table(headers, rows),),
    )


def _searches(run: Run) -> Iterator[Section]:
    for result in run.results:
        if not (search := result.search):
            continue
        rows = [
            [
                one.schedule,
                str(one.lanes_used or DASH),
                number(one.step_ms),
                number(one.memory_mib),
                "chosen" if (one.schedule, one.lanes) == (search.chosen, search.lanes) else one.ruled_out or "",
            ]
            for one in search.attempts
        ]
        yield Section(
            f"What {title_of(result)} tried",
            f"{'An earlier run' if search.cached else 'It'} searched for {number(search.took_s, 's')}, on a budget of "
            f"{search.budget_s:g} s, and chose {search.chosen}. Each time is one short reading; "
            "a winner must then beat serial again, in paired rounds.",
            (Table(["Schedule", "Lanes", "Step (ms)", "Memory (MiB)", ""], rows),),
        )


def _ablation(run: Run) -> Iterator[Section]:
    if gains := ablation_of(run):
        rows = [[g.of, g.schedule, times(g.gain), "{:.2f}–{:.2f}".format(*g.spread)] for g in gains]
        yield Section(
            "What each part adds",
            "Each figure is the measured step without that part, over the step with all of them. "
            "The parts depend on each other, so the figures do not multiply.",
            (Table(["Part", "In", "Adds", "Range of rounds"], rows),),
            gains,
        )


def _scaling(run: Run) -> Iterator[Section]:
    if scaling := scaling_of(run):
        step_us = sum(scaling.shares_us.values()) or 1.0
        shares = [[name, number(cost / 1e3), percent(cost / step_us)] for name, cost in scaling.shares_us.items()]
        worth = ""
        if scaling.cores_worth:
            worth = f" On independent matrix products, these cores do {times(scaling.cores_worth)} one core's work."
        costliest = sorted(scaling.layers_us.items(), key=lambda item: -item[1][1])
        layers = [[n, number(whole), number(own), times(whole / own if own else None)] for n, (whole, own) in costliest]
        yield Section(
            "What limits batch-parallel's scaling",
            f"Over one thread, {count(scaling.workers, 'worker')} measured {times(scaling.over_one_thread)}, and "
            f"PyTorch's own {count(run.device.cores or 1, 'thread')} (serial) {times(scaling.serial_over_one_thread)}. "
            f"With no merge and no waiting, the workers' own speed would allow {times(scaling.ceiling)}.{worth}",
            (
                Table(["A worker's traced step", "Time (ms)", "Share"], shares),
                Table(
                    ["Layer", "One thread, whole batch (µs)", "A worker, its shard (µs)", "Speedup"],
                    _first_rows(layers),
                ),
            ),
            scaling,
        )


def algorithm_sections(run: Run) -> Iterator[Section]:
    for result in run.results:
        if not (found := result.algorithms):
            continue
        slower = [choice for choice in found.choices if choice.chosen != choice.fastest_alone]
        slower.sort(key=lambda choice: choice.fastest_alone.alone_us - choice.chosen.alone_us)
        text = (
            f"{count(len(found.choices), 'convolution')} got an engine, {len(found.choices) - len(slower)} of them "
            f"the one that is fastest alone. The lanes hold at most {number(found.workspace_mib, 'MiB')} of workspace "
            f"together, of a budget of {found.budget_mib:g} MiB."
        )
        if found.pairs:
            text += (
                f" Side by side, {count(len(found.pairs), 'overlapping pair')} measured "
                f"{number(sum(pair.fastest_alone_us for pair in found.pairs), 'µs')} with their fastest engines alone, "
                f"and {number(sum(pair.fastest_together_us for pair in found.pairs), 'µs')} with those chosen together."
            )
        rows = [
            [convolution_title(result.operations[c.operation]), *_engine(c.fastest_alone), *_engine(c.chosen)]
            for c in slower
        ]
        headers = ["Convolution", "Fastest alone", "µs", "MiB", "Chosen", "µs", "MiB"]
        tables = (Table(headers, _first_rows(rows)),) if rows else ()
        yield Section(f"Algorithms under {result.schedule}", text, tables)


def _first_rows(rows: list[list[str]]) -> list[list[str]]:
    if len(rows) <= _ROWS_SHOWN + 1:
        return rows
    return [*rows[:_ROWS_SHOWN], [f"and {len(rows) - _ROWS_SHOWN:,} more", *[""] * (len(rows[0]) - 1)]]


def _engine(engine: Engine) -> list[str]:
    size = number(engine.workspace_bytes / _MIB) if engine.workspace_bytes else DASH
    return [engine.name.partition("_")[0], number(engine.alone_us), size]
