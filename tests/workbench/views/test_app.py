"""Start runs through the Streamlit app with AppTest. This needs no browser, so it also runs on a GPU machine."""

import subprocess
import sys
from importlib.resources import files

import pytest
from streamlit.testing.v1 import AppTest

from lanework.engine import Settings, load_run, save_run
from lanework.engine.runs import folders
from lanework.workbench import store
from lanework.workbench.server.gpus import gpu_names
from lanework.workbench.server.job_board import Board, board
from lanework.workbench.server.tickets import Ticket
from lanework.workbench.server.uploads import Upload
from lanework.workbench.views import compare, display, new_run, progress, traces
from tests.predicted import predicted
from tests.run_kinds import changed
from tests.traces import MIXED, trace_of
from tests.waiting import until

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
    return board().find(app.session_state["watched"])


def test_the_app_cancels_one_run_and_shows_the_next(device, forked, monkeypatch, tmp_path):
    monkeypatch.setattr(Board, "keep_a_worker_ready", lambda board: None)  # It would outlast the test.
    gpu_names.cache_clear()
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    app = AppTest.from_file(SCRIPT, default_timeout=60).run()
    cancelled = start(app, "lenet", 900_000)
    app.number_input(key="accumulate").set_value(2)
    app.text_input(key="save_weights").set_value(str(tmp_path / "trained.safetensors"))
    queued = start(app, "lenet", 5)
    until(lambda: board().job_of(cancelled).losses)
    assert (cancelled.state, queued.state) == ("running", "waiting")
    app.button(key=f"cancel {cancelled.id}").click().run()
    assert cancelled.state == "cancelled" and "was cancelled" in app.info[0].value
    job = board().job_of(queued)
    until(lambda: not queued.active)
    assert queued.state == "complete"
    app.run()
    (entry,) = store.saved_entries()
    assert not app.exception and not app.error
    assert [box.value for box in app.selectbox if box.label == "Run to show"] == [entry.id]
    run = entry.load()
    assert run.device.type == device and run.settings.accumulate == 2 and (tmp_path / "trained.safetensors").is_file()
    assert job.losses == {result.schedule: list(result.losses) for result in run.results}
    assert job.readings == {result.schedule: list(result.nvml.samples) for result in run.results if device == "cuda"}
    assert [bool(result.timeline and result.check.passed) for result in run.results] == [True] * 4


def test_the_first_page_imports_neither_torch_nor_pandas():
    program = (
        "import sys; from streamlit.testing.v1 import AppTest; import lanework.workbench.server.serve;"
        f"app = AppTest.from_file({SCRIPT!r}, default_timeout=60).run();"
        "assert not app.exception; assert not {'torch', 'pandas'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0


def test_run_again_fills_the_form_with_the_settings_of_the_run(monkeypatch):
    monkeypatch.setattr(Board, "keep_a_worker_ready", lambda board: None)
    submitted = []
    monkeypatch.setattr(progress, "start", lambda settings, **_: submitted.append(settings))
    run = store.recorded_run("branchy-depth-1-branches-3-b512")
    settings = Settings.parse(
        network=run.network,
        schedules=("pipelined", "auto+fused"),
        data="photos/",
        batch=12,
        accumulate=3,
        in_flight=3,
        input_shape=(3, 16, 16),
        lanes=5,
        budget=7,
        precision="bf16",
        lr=0.5,
        trimmed=True,
        device="cpu",
        save_weights="trained.pt",
    )
    save_run(run.model_copy(update={"settings": settings}), path := folders.new_run_path("mine"))
    app = AppTest.from_file(SCRIPT, default_timeout=60)
    app.query_params["run"] = store.id_of(path)
    app.run().button(key="run-again").click().run()
    assert "Left out: Save weights as" in app.toast[0].value and not submitted
    app.button(key="run-button").click().run()
    assert submitted == [settings.model_copy(update={"save_weights": None})] and not app.exception


def test_failures_can_be_told_apart_and_fold_away_after_a_success(monkeypatch):
    def ticket(batch, state, message):
        settings = Settings(network="lenet", batch=batch)
        return Ticket(path=folders.new_run_path("lenet"), owner="", settings=settings, state=state, message=message)

    tickets = [ticket(4, "failed", "Give --input-shape."), ticket(8, "failed", "It broke:\n  run --batch 2")]
    monkeypatch.setattr(progress, "own_tickets", lambda: tickets)
    app = AppTest.from_string("from lanework.workbench.views import progress; progress.show()").run()
    first, second = (error.value for error in app.error)
    assert "batch 4" in first and "“Input shape”" in first
    assert "batch 8" in second and "\n    run --batch 2" in second
    assert not app.get("popover")

    tickets += [ticket(16, "complete", "done"), ticket(32, "failed", "Out of memory.")]
    (folded,) = app.run().get("popover")
    assert len(folded.error) == 2 and len(app.error) == 3
    app.button(key="dismiss all").click().run()
    assert ["batch 32" in error.value for error in app.error] == [True]


def test_with_a_gpu_one_click_runs_a_prediction_and_shows_the_two_side_by_side(device, forked, monkeypatch, tmp_path):
    monkeypatch.setattr(Board, "keep_a_worker_ready", lambda board: None)
    gpu_names.cache_clear()
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        for module in (compare, new_run):
            monkeypatch.setattr(module, "gpu_names", lambda: ["NVIDIA H200"])
    pressed, shown = ["next"], []  # AppTest can neither read a view nor press its buttons.
    monkeypatch.setattr(display, "show", lambda html, **_: shown.append(html) or (pressed.pop() if pressed else None))
    run = predicted("lenet", ("branch-parallel",), batch=4, steps=2)
    from_a_stranger = changed(run.settings, save_weights=str(tmp_path / "precious.pt"))
    save_run(changed(run, settings=from_a_stranger), path := folders.new_run_path("lenet"))
    app = AppTest.from_file(SCRIPT, default_timeout=60)
    app.query_params["run"] = store.id_of(path)
    app.run()
    assert "Run it for real" in shown[0] and app.button(key="run-button").proto.type == "primary"
    ticket = board().find(app.session_state["watched"])
    assert ticket.settings == run.settings
    until(lambda: not ticket.active)
    assert load_run(ticket.path).device.type == device
    app.run()
    assert "A predicted step (ms)" in shown[-1] and not app.exception
    app.toggle(key="url beside").set_value(False).run()
    assert "Measured on" in shown[-1]


def test_no_visitors_trace_evicts_anothers(monkeypatch):
    def page():
        from lanework.workbench.views import traces

        traces.show()

    def read_trace(content, name, limit):
        names_read.append(name)
        return trace_of(*MIXED)

    names_read = []
    monkeypatch.setattr(traces, "read_trace", read_trace)
    tabs = [AppTest.from_function(page, default_timeout=60) for _ in range(4)]
    for number, tab in enumerate(tabs):
        tab.session_state["kept"] = {"trace file": Upload(f"id {number}", f"{number}.json", b"")}
    for tab in tabs * 2:
        assert not tab.run().exception
    assert names_read == ["0.json", "1.json", "2.json", "3.json"]
