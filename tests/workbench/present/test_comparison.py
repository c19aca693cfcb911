import json
import re

import pytest

from lanework.engine.analysis.two_runs import layer_changes
from lanework.workbench.present.two_runs import verdict
from lanework.workbench.present.two_runs_view import two_runs_html
from lanework.workbench.store import recorded_run
from tests.run_kinds import KINDS, PARALLEL, SOUND, changed, slowed

TWICE_THE_BATCH = changed(SOUND, settings=changed(SOUND.settings, batch=1024))


def payloads(html, widget):
    found = re.findall(rf'data-widget="{widget}"[^>]*><script type="application/json">(.*?)</script>', html)
    return list(map(json.loads, found))


@pytest.mark.parametrize(
    ("second", "answer"),
    [
        (SOUND, "A and B train equally fast, within noise"),
        (slowed(SOUND, 2), "A trains 2.00× as fast as B"),
        (slowed(SOUND, 1 / 1.05), "B trains 5.0% faster than A"),
        (TWICE_THE_BATCH, "B trains 2.00× as fast as A"),
        (
            changed(slowed(SOUND, 2), device=changed(SOUND.device, name="Other card")),
            "A trains 2.00× as fast as B, on other hardware",
        ),
        (
            changed(slowed(SOUND, 2), workload=changed(SOUND.workload, parameters=1)),
            "A trains 2.00× as fast as B, but the networks differ",
        ),
        (KINDS["disturbed"], "No verdict, because the machine was busy during B"),
        (KINDS["cancelled"], "No verdict, because B is marked as cancelled"),
    ],
)
def test_the_verdict_compares_the_best_schedules_per_sample(second, answer):
    assert verdict(SOUND, second).partition(": ")[0] == answer


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_run_can_be_on_either_side(kind):
    run = KINDS[kind]
    is_sound = run.status == "complete" and kind not in ("disturbed", "check failed", "trained untimed")
    for pair in ((SOUND, run), (run, SOUND), (run, run)):
        assert ("<h1>No verdict" not in two_runs_html(*pair, "key")) == is_sound


def test_timelines_come_in_pairs_with_the_best_schedules_first():
    timelines = payloads(two_runs_html(SOUND, KINDS["overlap loses"], "key"), "timeline")
    assert [[panel["title"] for panel in timeline["panels"]] for timeline in timelines] == [
        ["A: branch-parallel", "B: serial"],
        ["A: serial", "B: serial"],
        ["A: branch-parallel", "B: branch-parallel"],
    ]


def test_losses_of_different_batch_sizes_are_aligned_by_samples():
    (chart,) = payloads(two_runs_html(SOUND, TWICE_THE_BATCH, "key"), "figure")
    assert [trace["x"][:2] for trace in chart["data"]] == [[512, 1024], [1024, 2048]]
    assert [trace["y"] for trace in chart["data"]] == [list(PARALLEL.losses)] * 2


def test_the_layer_that_changed_most_comes_first():
    timeline = [
        changed(kernel, duration_us=(6 if kernel.layer == "stem" else 2) * kernel.duration_us)
        for kernel in PARALLEL.timeline
    ]
    stem, *others = layer_changes(SOUND, PARALLEL, TWICE_THE_BATCH, changed(PARALLEL, timeline=timeline))
    assert (stem.layer, stem.second_us / stem.first_us) == ("stem", pytest.approx(3))
    assert others and all(other.difference_us == pytest.approx(0) for other in others)


def test_a_layer_of_only_one_network_is_named_as_such():
    html = two_runs_html(SOUND, recorded_run("unet-b32"), "key")
    assert "only in B" in html and "layers are matched only by name" in html
