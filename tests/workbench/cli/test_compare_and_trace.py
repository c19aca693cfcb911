import csv
import io
import json
import sys

import pytest

from lanework.engine import save_run
from lanework.workbench.store import recorded_run
from tests.traces import MIXED, content_of

RUN = recorded_run("branchy-depth-1-branches-3-b512")


def slower(factor, noise=1.0, **changes):
    *others, last = RUN.results
    rounds_ms = tuple(last.step_ms * factor * noise**sign for sign in (1, -1) * 4)
    last = last.model_copy(update={"step_ms": last.step_ms * factor, "rounds_ms": rounds_ms})
    return RUN.model_copy(update={"results": (*others, last), **changes})


@pytest.mark.parametrize(
    ("second", "status", "message"),
    [
        (RUN, 0, "Passed"),
        (slower(0.5), 0, "faster"),
        (slower(1.04), 0, "+4.0%"),
        (slower(1.2), 1, "slower by more than 5%, beyond noise, under " + RUN.results[-1].schedule),
        (slower(1.2, noise=1.5), 0, "within noise"),
        (slower(1.2, disturbed=True), 2, "the machine was busy during B"),
        (slower(1, status="cancelled"), 2, "B is cancelled"),
        (slower(1, status="failed", error="It diverged."), 2, "B is marked as failed. It diverged."),
        (slower(1, results=()), 2, "no schedule was timed in both"),
        (slower(1, device=RUN.device.model_copy(update={"name": "T4"})), 0, "The hardware differs"),
    ],
    ids=range(10),
)
def test_compare_fails_only_for_a_clear_slowdown(lanework, tmp_path, second, status, message):
    save_run(RUN, tmp_path / "a.json")
    save_run(second, tmp_path / "b.json")
    exit_status, out, error = lanework("compare", "a.json", "b.json", "--fail-above", 5)
    assert exit_status == status and message in out + error
    assert lanework("compare", "a.json", "b.json")[0] == 0


def test_compare_refuses_a_limit_that_nothing_could_exceed(lanework):
    status, _, error = lanework("compare", "a.json", "b.json", "--fail-above", "nan")
    assert status == 2 and "must be a percentage" in error


def test_trace_writes_each_kind_of_report(lanework, tmp_path):
    (tmp_path / "t.json").write_bytes(content_of(*MIXED))
    estimate = "estimate: saves up to 2.00\xa0ms"
    assert estimate in lanework("trace", "t.json")[1]
    for name in ("r.md", "r.html"):
        assert lanework("trace", "t.json", "--out", name)[0] == 0
        text = (tmp_path / name).read_text()
        assert estimate in text
        assert "aten::mm" in text and "Card 9" in text
    printed = json.loads(lanework("trace", "t.json", "--json", "--out", "r.csv")[1])
    assert (printed["busy_us"], printed["breakdown"]["idle_us"], printed["gaps"][0]["cause"]) == (1000, 2000, "host")
    rows = [row for row in csv.DictReader((tmp_path / "r.csv").open()) if row["section"] == "time"]
    assert [float(row["time_us"]) for row in rows] == [600, 300, 100, 2000]
    assert lanework("trace", "t.json", "--out", "r.pdf")[0] == 2


def test_output_that_is_redirected_on_windows_survives_any_name(lanework, tmp_path, monkeypatch):
    save_run(slower(0.5, title="\u7f51\u7edc"), tmp_path / "b.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert lanework("compare", "b.json", "b.json")[0] == 0
    assert "b.json, ??" in written.getvalue().decode("cp1252")
