"""Every report of a predicted Run says that it is one, for which GPU, and how far to trust it."""

import csv
import io
import json
import re
from html import unescape

import pytest

from lanework.engine.analysis.best_choice import best_choice
from lanework.engine.analysis.two_runs import regressions
from lanework.engine.errors import InputError
from lanework.workbench.present import terminal, two_runs, wording
from lanework.workbench.present.actions import MEASURE_PREDICTION
from lanework.workbench.present.file_names import file_stem
from lanework.workbench.present.run_table import run_row
from lanework.workbench.present.run_view import run_page
from lanework.workbench.present.summary import summarize
from lanework.workbench.present.two_runs_view import two_runs_html
from lanework.workbench.present.what_if_view import PlannedStep, Scenario, what_if_html
from lanework.workbench.reports import RUN_FORMATS
from lanework.workbench.reports.csv_table import csv_of_runs
from tests.predicted import ERRORS, FACTS, predicted
from tests.run_kinds import KINDS, SOUND, changed

SHAPES = {
    "plain": {},
    "serial only": {"schedules": ()},
    "a chain in micro-batches": {"network": "lenet", "accumulate": 2, "precision": "bf16"},
    "techniques": {"schedules": ("intra-layer", "resource-aware", "branch-parallel", "batch-parallel")},
    "sweeps": {"schedules": ("branch-parallel",), "over": ("lanes",), "values": (1, 4)},
    "a network's own option": {"schedules": (), "over": ("branches",), "values": (1, 2)},
}


def without_scripts(html):
    """Keep the charts' data and the tooltips, which a reader sees too."""
    return unescape(re.sub(r"<(script|style)>.*?</\1>|</?span[^>]*?(?<!\")>", "", html, flags=re.S))


def with_speedup(run, speedup):
    serial, parallel, *_ = run.results
    return changed(run, results=(serial, changed(parallel, speedup=speedup, step_ms=serial.step_ms / speedup)))


def texts_of(run, capsys):
    terminal.print_run(run)
    return {
        "terminal": capsys.readouterr().out,
        "page": without_scripts(run_page(run, recorded=False, key="").html),
        "comparison": without_scripts(two_runs_html(run, predicted(), "", as_report=True)),
        ".html": without_scripts(RUN_FORMATS[".html"].write(run).decode()),
        **{name: RUN_FORMATS[name].write(run).decode() for name in (".md", ".trace.json")},
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_every_report_is_labelled_and_claims_no_measurement(shape, capsys):
    run = predicted(**SHAPES[shape])
    for name, text in texts_of(run, capsys).items():
        assert re.search("[Pp]redicted for NVIDIA H200", text) and ERRORS in text, name
        assert not re.findall(
            r".{0,40}(?:[Mm]easure[dm]|95%. interval|within rounding|Last loss|NVML saw).{0,40}", text
        )
        assert '"predicted":false' not in text and "cannot predict" not in text, name


def test_every_report_warns_of_unfamiliar_operations(capsys):
    facts = changed(FACTS, unfamiliar_share=0.43, unfamiliar_operations=("fft", "sort"))
    for name, text in texts_of(changed(predicted(), predicted=facts), capsys).items():
        assert "43% of the predicted time is in operations that the cost" in text and "fft and sort" in text, name


def test_tables_and_file_names_tell_a_prediction_from_a_measurement():
    run = predicted()
    assert b"measured" not in csv_of_runs([run])
    first, *_, last = csv.DictReader(io.StringIO(csv_of_runs([SOUND, run]).decode()))
    assert (first["figures"], first["step_error_median"], first["check_passed"]) == ("measured", "", "True")
    assert (last["figures"], last["step_error_median"], last["check_passed"]) == ("predicted", "0.09", "")
    row = run_row("id", run, recorded=False)
    assert (row.status, row.speedup_note) == ("predicted", "±4%") and "-predicted-" in file_stem(run)
    events = json.loads(RUN_FORMATS[".trace.json"].write(run))["traceEvents"]
    assert all("predicted" in event["args"]["name"] for event in events if event["name"] == "process_name")


@pytest.mark.parametrize(
    ("speedup", "verdict", "choice"),
    [
        (1.5, "branch-parallel is predicted to train 1.50× as fast", "branch-parallel"),
        (1.03, "No schedule is predicted to beat serial by more than the prediction's error", "serial"),
        (0.8, "No schedule is predicted to beat serial: ", "serial"),
    ],
)
def test_a_predicted_gain_counts_only_beyond_the_typical_error(speedup, verdict, choice):
    run = with_speedup(predicted(), speedup)
    assert summarize(run).verdict.startswith(verdict) and best_choice(run).schedule == choice
    assert summarize(run, has_gpu=True).next_step.action == MEASURE_PREDICTION != summarize(run).next_step.action


def test_beside_its_measurement_a_prediction_is_judged_by_its_error():
    estimates = [changed(result, check=None, step_ms=1.08 * result.step_ms) for result in SOUND.results[1:]]
    run = changed(SOUND, predicted=FACTS, results=tuple(estimates), settings=changed(SOUND.settings, steps=7))
    for pair in ((run, SOUND), (SOUND, run)):
        assert two_runs.verdict(*pair).startswith("The predicted step is 8% longer than the measured one: ")
        assert [row[3] for row in two_runs.side_by_side(*pair).rows if row[0] != "eager"] == ["+8.0%"] * 2
        with pytest.raises(InputError, match="is a prediction"):
            regressions(*pair, percent=5)
    other_batch = changed(SOUND, settings=changed(SOUND.settings, batch=3))
    for measured in (KINDS["overlap loses"], other_batch):
        assert two_runs.verdict(run, measured).startswith("No verdict, because A is predicted and B is measured")
    assert all(ERRORS in two_runs_html(run, other, "") for other in (SOUND, KINDS["failed at once"]))


def test_what_if_and_a_predicted_sweep_give_one_time_for_one_case():
    run = predicted(**SHAPES["sweeps"])
    step = PlannedStep.of(run, "branch-parallel")
    for point in run.sweeps[0].points:
        scenario = Scenario(lanes=point.value, batch=32, accumulate=1, module="stem", speed=1)
        html = what_if_html(step, scenario, unchanged=step, resized=step, recorded=False, key="")
        assert (
            f"≈ {wording.number(point.step_ms, 'ms')}" in html.partition("With your changes")[2].partition("serial")[0]
        )
