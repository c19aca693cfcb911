"""What kernels ask of the device, and why two convolutions did or did not overlap."""

from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.convolution_pairs import Pair, convolution_pairs
from lanework.engine.analysis.speedup import challengers

from ..present.charts.resources import room_figure, strain_figure
from ..present.charts.timeline import pair_timeline
from ..present.render import render
from ..present.resource_tables import bounds, causes, footprints, longest_kernels
from ..present.run_view import with_charts
from ..present.sections import algorithm_sections
from ..store import Entry
from . import display, picker


def show() -> None:
    entry = picker.pick(resets=("schedule", "pair"))
    run = entry.load()
    names = [result.schedule for result in (*challengers(run), run.baseline) if result and result.operations]
    if not names:
        st.info("This run recorded no operations. Choose another above.")
        return
    left, right = st.columns([1, 2])
    with left:
        schedule = display.url_control(
            st.selectbox, "Schedule", "schedule", names, names[0], resets=("pair",), help="Whose kernels."
        )
    pairs = _pairs(entry, schedule)
    chosen = None
    if pairs:
        with right:
            chosen = display.url_control(
                st.selectbox,
                "Two independent convolutions",
                "pair",
                range(len(pairs)),
                max(range(len(pairs)), key=lambda index: pairs[index].overlap_us),
                format_func=lambda n: f"{n + 1}. {pairs[n].first.title} and {pairs[n].second.title} · {pairs[n].cause}",
                help="Each convolution, with the next to start that does not depend on it.",
            )
    display.show(_view(entry, schedule, chosen))


@lru_cache(maxsize=4)
def _pairs(entry: Entry, schedule: str) -> list[Pair]:
    result = entry.load().result(schedule)
    return convolution_pairs(result, entry.load().device) if result else []


@lru_cache(maxsize=16)
def _view(entry: Entry, schedule: str, chosen: int | None) -> str:
    run, pairs = entry.load(), _pairs(entry, schedule)
    result, pair, key = run.result(schedule), None if chosen is None else pairs[chosen], f"{entry.id}-{schedule}-pair"
    assert result
    return render(
        "resources",
        run=run,
        recorded=entry.recorded,
        result=result,
        pairs=pairs,
        pair=pair,
        causes=causes(pairs),
        room_chart=pair and room_figure(pair),
        pair_footprints=pair and footprints([(one.title, one.kernel) for one in (pair.first, pair.second)], run.device),
        timeline=pair and pair_timeline(run, result, pair, f"{key}-{chosen}"),
        strain_chart=run.peaks and strain_figure(result, run.peaks),
        bounds=bounds(result),
        longest=footprints(longest_kernels(result), run.device),
        sections=with_charts(algorithm_sections(run)),
    )
