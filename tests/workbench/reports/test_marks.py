import csv
import io

import pytest

from lanework.workbench.present.run_view import run_html
from lanework.workbench.present.two_runs_view import two_runs_html
from lanework.workbench.reports import RUN_FORMATS
from lanework.workbench.store import recorded_run

RUN = recorded_run("branchy-depth-1-branches-3-b512")


def csv_rows(run):
    return list(csv.DictReader(io.StringIO(RUN_FORMATS[".csv"].write(run).decode())))


@pytest.mark.parametrize("mark", ["disturbed", "cancelled", "failed"])
def test_a_run_that_cannot_be_trusted_is_marked_everywhere_and_has_no_winner(mark):
    run = RUN.model_copy(update={"disturbed": True} if mark == "disturbed" else {"status": mark})
    expected = ("complete", "True") if mark == "disturbed" else (mark, "False")
    assert {(row["status"], row["disturbed"]) for row in csv_rows(run)} == {expected}
    label = "machine was busy" if mark == "disturbed" else mark
    assert (label if mark == "disturbed" else f"marked as {mark}") in RUN_FORMATS[".md"].write(run).decode()
    assert f"B ({label}) step" in two_runs_html(RUN, run, "")
    assert ["lw-best" in run_html(shown, recorded=False, key="") for shown in (RUN, run)] == [True, False]


def test_a_runs_repr_is_short():
    assert len(repr(RUN)) < 200 and len(str(RUN)) < 200 and len(repr(RUN.results)) < 600
    assert RUN.network in repr(RUN) and "'serial': " in repr(RUN)
