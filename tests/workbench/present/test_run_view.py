"""A run's view gives the answer, its cause and a next step, for every kind of run."""

import math
import re

import pytest

from lanework.engine.analysis import simulator
from lanework.engine.analysis.script_gain import script_notes, split_step
from lanework.engine.analysis.script_parts import step_parts
from lanework.engine.analysis.speedup import best
from lanework.engine.runs.run import LineToChange, QuotedLine, ScriptFacts
from lanework.engine.runs.run_file import load_run, save_run
from lanework.workbench import store
from lanework.workbench.present.actions import PREDICT_RUN, RUN_AGAIN, FillForm, OpenRecordedRun
from lanework.workbench.present.caveats import run_caveats
from lanework.workbench.present.charts.bars import gain_bars
from lanework.workbench.present.controls import naming_controls
from lanework.workbench.present.glossary import mark_terms
from lanework.workbench.present.notices import notices_of
from lanework.workbench.present.run_view import run_html, run_page
from lanework.workbench.present.summary import summarize
from lanework.workbench.present.sweep_sections import sweep_sections, sweep_verdict
from tests.hostile import MARKUP

RUN = store.recorded_run("branchy-depth-1-branches-3-b512")
EAGER, SERIAL, PARALLEL = RUN.results


def changed(record, **changes):
    return record.model_copy(update=changes)


def text_of(html):
    return " ".join(re.sub(r"<script.*?</script>|<[^>]+>", "", html, flags=re.DOTALL).split())


def profiled(step_ms, data_ms, python_ms, lines=()):
    eager = changed(EAGER, step_ms=step_ms, data_wait_ms=data_ms, speedup=SERIAL.step_ms / step_ms, timeline=None)
    results = tuple(changed(result, losses=()) for result in (eager, SERIAL, PARALLEL))
    run = changed(RUN, network="train.py", wrapped=True, profiled=True, results=results)
    script = ScriptFacts(split=split_step(run, python_ms), lines_to_change=lines, output=f"--batch 8 {MARKUP}")
    run = changed(run, script=script)
    return changed(run, notes=script_notes(run))


@pytest.mark.parametrize(
    ("name", "sources", "cause"),
    [
        ("mini-inception-b32-f2", ["removing launch overhead", "overlap"], "32% of the GPU's SMs busy"),
        ("hf-gpt2-small-b4", ["fusion", "overlap"], "2.42×, comes from fusion"),
        ("squeezenet1-1-b64-f8", ["splitting the batch", "overlap"], "wins back only 2.43×"),
        ("techniques/batch-parallel-cifar-quick-cpu", ["splitting the batch", "overlap"], "each of 16 processes"),
    ],
)
def test_the_gains_are_named_and_multiply_to_the_whole(name, sources, cause):
    run = store.recorded_run(name)
    summary = summarize(run)
    first, *later = summary.stages
    assert [stage.source for stage in later] == sources
    assert math.prod(stage.gain for stage in later) == pytest.approx(first.step_ms / best(run).step_ms)
    assert cause in summary.cause


def test_a_cpu_run_in_which_overlap_loses_says_why_and_points_to_a_gpu():
    slower = changed(PARALLEL, step_ms=2 * SERIAL.step_ms, speedup=0.5, speedup_interval=(0.45, 0.55))
    run = changed(RUN, device=changed(RUN.device, type="cpu", cores=4), results=(SERIAL, slower))
    summary = summarize(run)
    assert summary.verdict.startswith("No parallel schedule beats") and "all 4 cores" in summary.cause
    assert summary.next_step.action == PREDICT_RUN
    assert isinstance(summarize(changed(run, wrapped=True)).next_step.action, OpenRecordedRun)  # No network to predict.


def test_a_disturbed_run_claims_no_gain():
    summary = summarize(changed(RUN, disturbed=True))
    assert [stage.gain for stage in summary.stages] == [None] * 3 and summary.next_step.action == RUN_AGAIN


def test_a_failed_check_is_the_cause_and_its_schedule_is_not_charted():
    wrong = changed(PARALLEL, check=changed(PARALLEL.check, passed=False))
    summary = summarize(changed(RUN, status="failed", results=(EAGER, SERIAL, wrong)))
    assert summary.cause.startswith("branch-parallel did not compute")
    assert [stage.title for stage in summary.stages] == ["eager", "serial"]


@pytest.mark.parametrize("finished", [0, 2])
def test_a_cancelled_run_offers_to_run_again(finished):
    untimed = [changed(result, speedup=None, speedup_interval=None, rounds_ms=()) for result in RUN.results]
    run = changed(RUN, status="cancelled", error="The run was cancelled.", results=tuple(untimed[:finished]))
    page = run_page(run, recorded=False, key="")
    assert page.actions == {"next": RUN_AGAIN}
    assert text_of(page.html).count("cancelled") == 1 and 'data-name="speedup"' not in page.html


def test_an_eager_only_run_says_nothing_of_speedups_but_that_it_has_none():
    old_note = "Other programs kept 2 cores busy, so these speedups may be far too high."
    eager = changed(EAGER, speedup=None, speedup_interval=None)
    run = changed(RUN, status="failed", error="No.", disturbed=True, results=(eager,), peers=())
    run = changed(run, notes=(old_note,), warning_notes=(old_note,))
    text = text_of(run_html(run, recorded=False, key="")) + " ".join(run_caveats(run))
    assert re.findall(r"\w+ speedups?", text) == ["no speedup"]


def test_only_a_real_problem_is_amber():
    assert notices_of(RUN).problems == [] and len(notices_of(RUN).about_losses) == 1
    (problem,) = notices_of(store.recorded_run("inception-v3-b32")).problems
    assert "wrong gradient" in problem
    assert notices_of(changed(RUN, notes=("The data has one class.",))).remarks == ["The data has one class."]


def test_a_note_keeps_the_severity_that_it_was_saved_with_whatever_it_says(tmp_path):
    notes = ("Other programs call this layer a stem.", "The GPU was hot.")
    save_run(changed(RUN, notes=notes, warning_notes=notes[1:], loss_notes=()), tmp_path / "run.json")
    notices = notices_of(load_run(tmp_path / "run.json"))
    assert (*notices.remarks, *notices.problems) == notes


def test_a_page_names_controls_and_has_buttons_while_a_report_has_neither():
    run = store.recorded_run("squeezenet1-1-b64-f2")
    run = changed(run, notes=RUN.notes, loss_notes=RUN.loss_notes)
    page, report = run_page(run, recorded=False, key=""), run_html(run, recorded=False, key="")
    assert "“Deterministic” picks" in text_of(page.html) and "--deterministic picks" in text_of(report)
    assert page.actions["finding-0"] == FillForm("Turn on Fuse kernels", {"fuse": True})
    assert 'data-action="finding-0"' in page.html and "<button" not in report


def test_flags_in_code_and_flags_without_a_control_stay():
    message = "Give --in-flight or --plan, or run `lanework run --batch 2`.\n  train.py --lr 3"
    assert naming_controls(message) == message.replace("--in-flight", "“Micro-batches in flight”")


@pytest.mark.parametrize(
    ("step_ms", "data_ms", "python_ms", "largest", "advice"),
    [
        (20, 15, 1, "waiting for data", "num_workers"),
        (20, None, 15, "Python code", "DataLoader"),
        (20, 1, 1, "launch overhead", "accelerate"),
        (0.6, 0, 0, "the GPU's own work", "branch-parallel"),
        (0.3, 0, 0, "the GPU's own work", "No schedule"),  # The script is faster than every replay.
    ],
)
def test_a_script_gets_advice_for_the_largest_part_of_its_step(step_ms, data_ms, python_ms, largest, advice):
    run = profiled(step_ms, data_ms, python_ms)
    summary = summarize(run)
    assert sum(part.time_ms for part in step_parts(run)) == pytest.approx(step_ms)
    assert largest in summary.cause and advice in summary.next_step.text


def test_a_scripts_summary_predicts_the_whole_loop_with_its_wait_for_data():
    replayed_ms = PARALLEL.step_ms + 10
    assert f"{20 / (replayed_ms + 2):.2f}× to {20 / replayed_ms:.2f}× as fast" in summarize(profiled(20, 10, 2)).cause
    assert "predicted" not in summarize(profiled(0.3, 0, 0)).cause


def test_a_scripts_view_shows_its_lines_as_code_and_its_output_as_it_was():
    line = QuotedLine(path="/project/train.py", number=7, text="total += loss.item()")
    change = LineToChange(cause="It reads a tensor.", subject="the step", lines=(line,))
    html = run_page(profiled(20, 1, 1, lines=(change, change)), recorded=False, key="").html
    assert html.count("<code>total += loss.item()</code>") == 1 and "train.py, line 7" in html
    assert "<pre>--batch 8 " in html and MARKUP not in html
    assert "lw-note" not in html and 'data-name="loss"' not in html


def test_a_term_is_marked_once_and_never_inside_a_name():
    html = mark_terms("<b> Kernels on a stream, a kernel in encoder.loss, and SM activity in one run")
    assert re.findall(r'aria-description="([^:]+): [^>]+>([^<]+)<', html) == [
        ("Kernel", "Kernels"),
        ("Stream", "stream"),
        ("SM activity", "SM activity"),
    ]
    assert html.startswith("&lt;b&gt;")


def test_a_sweep_opens_with_its_best_values_and_calls_lanes_streams():
    run = store.recorded_run("techniques/sweeps-squeezenet")
    assert sweep_verdict(run).startswith("Measured best: 1 fragment, 8 streams and a batch of")
    assert sweep_verdict(changed(run, disturbed=True)).startswith("No verdict")
    assert sweep_sections(run)[1].title == "branch-parallel over streams"


def test_a_sweep_predicts_what_what_if_does_and_gives_the_formula_its_own_name():
    run = store.recorded_run("techniques/sweeps-mini-inception")
    fragments, streams, _ = (section.tables[0] for section in sweep_sections(run))
    step = simulator.with_lanes(simulator.step_of(run, run.result("branch-parallel")), 4)
    four = dict(zip(streams.headers, streams.rows[3], strict=True))
    assert four["Predicted (ms)"] == f"{simulator.simulate(step).step_ms:.3f}"
    assert (four["Measured (ms)"], four["Formula (ms)"]) == ("0.540", "0.764")
    assert "Predicted (ms)" not in fragments.headers


def test_the_chart_says_that_the_gains_multiply():
    stages = summarize(run := store.recorded_run("mini-inception-b32-f2")).stages
    labels = [text_of(annotation.text) for annotation in gain_bars(run, stages).layout.annotations]
    assert "23.1× from removing launch overhead" in labels
    assert labels[-1] == f"another 1.85× from overlap, so {stages[0].step_ms / stages[-1].step_ms:.1f}× over eager"


def test_a_profiled_script_shows_only_the_parts_that_take_time():
    text = text_of(run_html(profiled(step_ms=30, data_ms=0, python_ms=0), recorded=False, key=""))
    assert "Where the time goes:" in text and "0.000" not in text.partition("Lines to change")[0]


def test_a_run_saved_from_accelerate_advises_on_its_own_step():
    summary = summarize(changed(RUN, network="train_step", wrapped=True))
    assert "train_step" in summary.question and summary.verdict.startswith("branch-parallel")
    assert summary.next_step.text == "Keep branch-parallel for this step."
    # The form cannot run a user's own step again.
    assert summarize(changed(RUN, wrapped=True, disturbed=True)).next_step.action is None
