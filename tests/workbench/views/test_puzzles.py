"""Schedule it yourself, from the page to a checked run."""

import sys
import time

import pytest
from streamlit.testing.v1 import AppTest

from lanework.workbench import store
from lanework.workbench.present.puzzles import measured_html

FORKED = "3-4-5-6-7-8-9-11-12-13-17_0-2-14-10-16_1-15"


def page():
    from lanework.workbench.views import puzzles

    puzzles.show()


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there.
    return AppTest.from_function(page, default_timeout=60)


@pytest.mark.gpu
def test_run_it_runs_the_plan_on_cuda_streams(app):
    app.query_params.update(puzzle="fork-and-join", plan=FORKED)
    app.run().button(key="run-it").click().run()
    deadline = time.monotonic() + 120
    while not [entry for entry in store.saved_entries() if entry.header.status != "incomplete"]:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    run = store.saved_entries()[0].load()
    result = run.result("branch-parallel+by-hand")
    assert (run.status, run.device.type, result.check.passed) == ("complete", "cuda", True)
    assert {kernel.operation for kernel in result.timeline if kernel.lane == 2} == {1, 15}
    assert not app.run().exception and "was predicted" in measured_html("fork-and-join", run, "", current=True)
