"""The Runs page while its URL names two runs to compare, as `a` and `b`."""

from functools import lru_cache, partial

import streamlit as st

from ..present.file_names import comparison_file_stem
from ..present.two_runs_view import two_runs_html
from ..reports.csv_table import csv_of_runs
from ..reports.html_page import comparison_page
from ..store import Entry
from . import display, picker

_DEFAULT_PAIR = ("recorded-googlenet-b32", "recorded-googlenet-b128")


def is_requested() -> bool:
    return "a" in st.query_params or "b" in st.query_params


def request(one: Entry, other: Entry) -> None:
    """Go to the comparison of two runs. The older is A, the reference."""
    first, second = sorted((one, other), key=lambda entry: entry.header.created.timestamp() if entry.header else 0)
    _name_in_url(first, second)
    st.rerun()


def show() -> None:
    toolbar = st.container(horizontal=True, vertical_alignment="center")
    first, second = _pick_pair()
    with toolbar:
        st.button("All runs", icon=":material/arrow_back:", on_click=st.query_params.clear)
        st.button("Swap A and B", on_click=_name_in_url, args=(second, first))
        download_buttons(first, second)
    display.show(html_of(first, second))


def download_buttons(first: Entry, second: Entry) -> None:
    run_a, run_b = first.load(), second.load()
    stem = comparison_file_stem(run_a, run_b)
    display.download_button("Download comparison", partial(comparison_page, run_a, run_b), f"{stem}.html", "text/html")
    display.download_button("CSV", partial(csv_of_runs, [run_a, run_b]), f"{stem}.csv", "text/csv")


def _name_in_url(first: Entry, second: Entry) -> None:
    st.query_params.from_dict({"a": first.id, "b": second.id})


def _pick_pair() -> list[Entry]:
    """Draw a select box for each run. A run that the link names and that is missing gives way to a recorded one."""
    entries = picker.readable_entries()
    labels = picker.labels(entries)
    chosen = []
    for column, letter, default in zip(st.columns(2), "AB", _DEFAULT_PAIR, strict=True):
        name = letter.lower()
        with column:
            picker.warn_if_missing(st.query_params.get(name), entries)
            run_id = display.url_control(
                st.selectbox,
                f"Run {letter}",
                name,
                list(entries),
                default,
                format_func={run_id: f"{letter}: {label}" for run_id, label in labels.items()}.get,
                label_visibility="collapsed",
            )
            display.remember(name, run_id)  # Even a default stays in the URL, or the page would go back to the table.
            chosen.append(entries[run_id])
    return chosen


@lru_cache(maxsize=4)
def html_of(first: Entry, second: Entry) -> str:
    return two_runs_html(first.load(), second.load(), f"{first.id}+{second.id}")
