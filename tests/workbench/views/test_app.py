"""The Streamlit app itself drives a run. This needs no browser, so it runs on a GPU machine too."""

import subprocess
import sys
from importlib.resources import files

import pytest
from streamlit.testing.v1 import AppTest

from lanework.workbench import store
from lanework.workbench.server import job_board

SCRIPT = str(files("lanework.workbench") / "views" / "app.py")


@pytest.fixture(autouse=True)
def main_module(monkeypatch):
    """Streamlit leaves its script as `__main__`, which a later test's spawned process would run again."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def start(app, network, steps):
    app.selectbox(key="network").select(network)
    app.number_input(key="steps").set_value(steps)
    app.button(key="run-button").click().run()
    assert not app.exception
    return job_board.find(app.session_state["job"])


def test_the_app_runs_a_network_and_shows_it(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    app = AppTest.from_file(SCRIPT, default_timeout=60).run()
    assert start(app, "lenet", 5).wait(180).state == "complete"
    app.run()
    (entry,) = store.saved_entries()
    assert not app.exception and not app.error
    assert app.selectbox(key="picker").value == entry.id
    run = entry.load()
    assert run.device.type == device
    assert [bool(result.timeline and result.check.passed) for result in run.results] == [True] * 4


def test_the_app_never_imports_torch():
    program = (
        "import sys; from streamlit.testing.v1 import AppTest; import lanework.workbench.server.serve;"
        f"app = AppTest.from_file({SCRIPT!r}, default_timeout=60).run();"
        "assert not app.exception; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0
