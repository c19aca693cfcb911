import pytest

from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.speedup import factors, verdict
from lanework.engine.runs.run import Check
from lanework.workbench.store import recorded_run


def with_last(run, **changes):
    return run.model_copy(update={"results": (*run.results[:-1], run.results[-1].model_copy(update=changes))})


@pytest.mark.parametrize(
    ("name", "titles"),
    [
        ("googlenet-b8", ["Eager is launch-bound", "Limited by the critical path"]),
        ("vgg16-b32", ["The GPU is already full"]),
    ],
)
def test_findings_follow_from_the_run(name, titles):
    assert [finding.title for finding in diagnose(recorded_run(name))] == titles


def test_the_critical_path_names_layers():
    assert "conv1.conv" in diagnose(recorded_run("googlenet-b8"))[1].text


def test_three_factors_multiply_to_the_gain_over_eager():
    run = recorded_run("googlenet-b32")
    parts = factors(run, run.results[-1])
    assert parts.launch * parts.rewrites * parts.overlap == pytest.approx(
        run.results[0].step_ms / run.results[-1].step_ms
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "as fast as serial:"),
        ({"same_maths": False}, "but changes the maths"),
        ({"speedup_interval": (0.98, 1.6)}, "No schedule beats serial beyond noise"),
        ({"speedup_interval": (0.7, 0.9)}, "serial is fastest"),
        ({"check": Check(passed=False)}, "check failed"),
    ],
)
def test_the_verdict_claims_no_more_than_was_shown(changes, words):
    assert words in verdict(with_last(recorded_run("googlenet-b32"), **changes))


def test_a_win_on_a_busy_machine_is_not_claimed():
    assert verdict(recorded_run("googlenet-b32").model_copy(update={"disturbed": True})).startswith("No verdict")


def titles_of(run):
    return [finding.title for finding in diagnose(run)]


def with_noise(run, factor):
    results = [
        r if r is run.baseline else r.model_copy(update={"speedup_interval": (r.speedup / factor, r.speedup * factor)})
        for r in run.results
    ]
    return run.model_copy(update={"results": tuple(results)})


@pytest.mark.parametrize(
    "name", ["cifar-quick-b256-f2", "techniques/intra-layer-vgg16-at-224-224", "techniques/resources-googlenet"]
)
def test_no_cause_is_named_that_lies_within_noise(name):
    run = recorded_run(name)
    assert not any("noise" in title or "no measurable" in title for title in titles_of(run))
    noisy = titles_of(with_noise(run, 4))
    assert noisy and all("noise" in title or "no measurable" in title for title in noisy)
    assert titles_of(run.model_copy(update={"disturbed": True})) == ["No diagnosis: the machine was busy"]


def test_two_bounds_that_are_as_good_as_equal_are_both_named():
    assert "alike" in titles_of(recorded_run("resnet50-b32"))[-1]
