"""The Resources page: how kernels use the device, and why two convolutions did or did not overlap."""

from functools import lru_cache

import streamlit as st

from lanework.engine.analysis.convolution_pairs import Pair, convolution_pairs
from lanework.engine.analysis.speedup import challengers

from ..present.charts.resources import shared_sm_figure, utilisation_figure
from ..present.charts.timeline import pair_timeline
from ..present.render import render
from ..present.resource_tables import (
    bounds_table,
    causes_table,
    footprints_table,
    longest_kernels,
    predicted_fills_table,
)
from ..present.run_view import with_charts
from ..present.sections import algorithm_sections
from ..store import Entry
from . import display, picker


def show() -> None:
    display.introduce("Why did two kernels overlap, or not?", "See how much of the GPU each one needs.")
    entry = picker.pick(resets=("schedule", "pair"))
    run = entry.load()
    names = [result.schedule for result in (*challengers(run), run.baseline) if result and result.operations]
    if not names:
        st.info("This run recorded no operations. Choose another above.")
        return
    left, right = st.columns([1, 2])
    with left:
        schedule = display.url_control(
            st.selectbox,
            "Schedule",
            "schedule",
            names,
            names[0],
            resets=("pair",),
            help="The schedule whose kernels are shown.",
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
                format_func=lambda index: _pair_label(index, pairs[index]),
                help="Each convolution is paired with the next one to start that does not depend on it.",
            )
    display.show(_render_body(entry, schedule, chosen))


def _pair_label(index: int, pair: Pair) -> str:
    return f"{index + 1}. {pair.first.title} and {pair.second.title} · {pair.cause}"


@lru_cache(maxsize=4)
def _pairs(entry: Entry, schedule: str) -> list[Pair]:
    result = entry.load().result(schedule)
    return convolution_pairs(result, entry.load().device) if result else []


@lru_cache(maxsize=16)
def _render_body(entry: Entry, schedule: str, chosen: int | None) -> str:
    """Render the page's body, for the pair of convolutions at index `chosen`."""
    run = entry.load()
    result = run.result(schedule)
    assert result
    pairs = _pairs(entry, schedule)
    pair = None if chosen is None else pairs[chosen]
    pair_kernels = [(pair.first.title, pair.first.kernel), (pair.second.title, pair.second.kernel)] if pair else []
    return render(
        "resources",
        run=run,
        recorded=entry.recorded,
        result=result,
        pairs=pairs,
        pair=pair,
        causes=causes_table(pairs),
        shared_sm_chart=shared_sm_figure(pair) if pair and pair.share_sms else None,
        pair_footprints=footprints_table(pair_kernels, run.device, result.partition_sms),
        timeline=pair_timeline(run, result, pair, f"{entry.id}-{schedule}-pair-{chosen}") if pair else None,
        utilisation_chart=utilisation_figure(result, run.peaks) if run.peaks else None,
        bounds=bounds_table(result),
        longest=footprints_table(longest_kernels(result), run.device, result.partition_sms),
        predicted_fills=predicted_fills_table(result) if run.predicted else None,
        sections=with_charts(algorithm_sections(run)),
    )
