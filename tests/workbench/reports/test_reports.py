import csv
import io

import pytest
import torch
from markdown_it import MarkdownIt

from lanework.engine.runs import folders
from lanework.engine.runs.run import Nvml
from lanework.workbench import store
from lanework.workbench.present.charts.curves import loss_figure
from lanework.workbench.present.run_view import run_html
from lanework.workbench.present.sections import technique_sections
from lanework.workbench.present.snippet import snippet_for
from lanework.workbench.reports import RUN_FORMATS
from tests.hostile import MARKUP, hostile_run


def report(run, extension):
    return RUN_FORMATS[extension].write(run).decode()


def test_csv_has_the_unrounded_figures_and_no_formula():
    run = hostile_run()
    rows = list(csv.DictReader(io.StringIO(report(run, ".csv"))))
    assert [float(row["speedup"]) for row in rows] == [result.speedup for result in run.results]
    assert rows[0]["run"] == f"'{MARKUP}" and rows[0]["overlap_factor"] == ""


def test_csv_gives_each_figure_in_its_own_column():
    run = store.recorded_run("googlenet-b32")
    rows = {row["schedule"]: row for row in csv.DictReader(io.StringIO(report(run, ".csv")))}
    eager, serial, parallel = (run.result(name) for name in ("eager", "serial", "branch-parallel"))
    expected = {
        "batch": 32,
        "lanes": parallel.lanes,
        "step_ms": parallel.step_ms,
        "speedup": serial.step_ms / parallel.step_ms,
        "speedup_low": parallel.speedup_interval[0],
        "speedup_high": parallel.speedup_interval[1],
        "rewrite_factor": serial.step_ms / parallel.one_lane_step_ms,
        "overlap_factor": parallel.one_lane_step_ms / parallel.step_ms,
        "samples_per_s": 32_000 / parallel.step_ms,
        "peak_memory_mib": parallel.peak_memory_mib,
        "power_w": parallel.nvml.power_w,
        "last_loss": parallel.losses[-1],
    }
    row = rows["branch-parallel"]
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected)
    assert float(rows["serial"]["launch_factor"]) == pytest.approx(eager.step_ms / serial.step_ms)
    assert (row["network"], row["precision"], row["check_passed"]) == ("torchvision:googlenet", "bf16", "True")


def test_markdown_keeps_names_as_text():
    tokens = MarkdownIt("commonmark").enable("table").parse(report(hostile_run(), ".md"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert inline[0].content == MARKUP
    assert sum(token.type == "table_open" for token in tokens) == 3


@pytest.mark.parametrize("extension", [".html", ".md"])
def test_a_missing_measurement_is_shown_as_not_available(extension):
    run = store.recorded_run("vgg16-b32")
    missing = {"timeline": None, "timeline_note": "no CUPTI", "nvml": Nvml(unavailable={"power_w": "no sensor"})}
    text = report(
        run.model_copy(update={"results": tuple(r.model_copy(update=missing) for r in run.results)}), extension
    )
    assert "Power: not available (no sensor)" in text and f"{run.results[-1].speedup:.2f}×" in text
    assert extension == ".md" or "not available: no CUPTI" in text


@pytest.mark.parametrize("extension", [".html", ".md", ".csv"])
@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_run_that_ended_early_still_reports(extension, kept):
    run = store.recorded_run("vgg16-b32")
    untimed = {
        "speedup": None,
        "speedup_interval": None,
        "rounds_ms": (),
        "one_lane_step_ms": None,
        "timeline": None,
    }
    results = tuple(result.model_copy(update=untimed) for result in run.results[:kept])
    text = report(run.model_copy(update={"results": results, "status": "cancelled", "peers": ()}), extension)
    if extension == ".csv":
        rows = [(row["schedule"], float(row["step_ms"]), row["speedup"]) for row in csv.DictReader(io.StringIO(text))]
        assert rows == [(result.schedule, result.step_ms, "") for result in results]
    else:
        assert "ended before" in text


def test_a_damaged_run_file_does_not_hide_the_others():
    kept = store.add(store.recorded_entries()[0].path.read_bytes(), "upload").id
    (folders.runs_folder() / "zz.json.gz").write_bytes(b"\x1f\x8b broken")
    broken, intact = store.saved_entries()
    assert (broken.header, intact.id) == (None, kept) and "damaged" in broken.damage
    renamed = intact.load().model_copy(update={"title": "mine"})
    store.rename(intact, "mine")
    assert store.saved_entries()[1].load() == renamed


def test_each_recorded_technique_renders_as_markdown_and_html():
    for entry in store.recorded_entries():
        if entry.header.title and "googlenet" not in entry.header.network:  # Browser tests cover those large runs.
            run = entry.load()
            text = RUN_FORMATS[".md"].write(run).decode()
            assert all(f"## {section.title}" in text for section in technique_sections(run))
            assert "Use it in your own training loop" in run_html(run, recorded=True, key="")


def test_the_winner_is_compared_with_the_torch_compile_baselines():
    run = store.recorded_run("techniques/fusion-and-auto-googlenet")
    (table,) = next(s for s in technique_sections(run) if s.title == "Against torch.compile").tables
    gains = {row[0]: row[table.headers.index("Speedup of auto+fused")] for row in table.rows}
    winner_ms = run.result("auto+fused").step_ms
    assert gains == {"auto+fused": "–"} | {peer.name: f"{peer.step_ms / winner_ms:.2f}×" for peer in run.peers}


def test_no_two_schedules_of_a_run_share_a_colour():
    lines = loss_figure(store.recorded_run("techniques/resources-googlenet")).data
    assert len({line.line.color for line in lines}) == len(lines) > 4


def test_the_snippet_fuses_only_if_the_winner_was_fused():
    run = store.recorded_run("techniques/fusion-and-auto-googlenet")
    fused = snippet_for(run)
    unfused_name = run.result("auto+fused").effective_spec.without("fused")
    assert (
        f'schedule="{unfused_name}"' in fused.code and "fuse=True" in fused.code and "round differently" in fused.text
    )
    others = [result for result in run.results if not result.fused]
    code = snippet_for(run.model_copy(update={"results": others})).code
    assert f'schedule="{min(others, key=lambda result: result.step_ms).effective_spec}"' in code and "fuse=" not in code


def test_the_snippet_runs_unchanged():
    run = store.recorded_run("mini-inception-b32-f2")
    model = torch.nn.Linear(3, 2)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loss_function": torch.nn.MSELoss()}
    exec(snippet_for(run).code, names)
    losses = [names["train_step"](torch.ones(4, 3), torch.ones(4, 2)) for _ in range(5)]
    assert names["train_step"].schedule == "branch-parallel" and losses == sorted(losses, reverse=True)
