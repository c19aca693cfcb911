import pytest

from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.paths import critical_path_of
from lanework.engine.analysis.speedup import factors, verdict
from lanework.engine.runs.run import Check
from lanework.workbench.store import recorded_run


def with_last(run, **changes):
    return run.model_copy(update={"results": (*run.results[:-1], run.results[-1].model_copy(update=changes))})


def with_bounds(run, work_over_path):
    """Set the last schedule's SM activity so that the work bound is `work_over_path` times the critical path."""
    result = run.results[-1]
    activity = 100 * work_over_path * critical_path_of(result.operations).span_us / 1e3 / result.step_ms
    return with_last(run, nvml=result.nvml.model_copy(update={"sm_activity_percent": activity}))


@pytest.mark.parametrize(
    ("work_over_path", "title"),
    [
        (0.9, "Limited by the critical path"),
        (1.0, "Limited by the critical path and the amount of work alike"),
        (1.1, "The GPU is already full"),
    ],
)
def test_the_larger_bound_is_named_and_both_if_they_are_nearly_equal(work_over_path, title):
    assert titles_of(with_bounds(recorded_run("resnet50-b32"), work_over_path))[-1] == title


def test_eager_is_launch_bound_only_if_it_is_far_behind_serial():
    run = recorded_run("googlenet-b8")
    eager, *others = run.results
    close = eager.model_copy(update={"step_ms": 1.1 * run.baseline.step_ms})
    assert titles_of(run)[0] == "Eager is launch-bound"
    assert titles_of(run.model_copy(update={"results": (close, *others)})) == titles_of(run)[1:]


def test_the_critical_path_names_its_costliest_layer():
    run = with_bounds(recorded_run("resnet50-b32"), 0.9)
    layers_us = critical_path_of(run.results[-1].operations).layers_us
    assert f"Its costliest layers: {max(layers_us, key=layers_us.get)} (" in diagnose(run)[-1].text


def test_more_micro_batches_in_flight_are_advised_only_while_some_are_held_back():
    run = with_bounds(recorded_run("resnet50-b32-a4-in-flight-2"), 0.9)
    assert "4 micro-batches in flight" in diagnose(run)[0].advice and diagnose(run)[0].changes == {"in_flight": 4}
    all_in = run.model_copy(update={"settings": run.settings.model_copy(update={"in_flight": 4})})
    assert not any("in flight" in finding.advice for finding in diagnose(all_in))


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
        ({"same_maths": False}, "but changes the result"),
        ({"speedup_interval": (0.98, 1.6)}, "No schedule beats serial beyond noise"),
        ({"speedup_interval": (0.7, 0.9)}, "No parallel schedule beats serial"),
        ({"check": Check(passed=False)}, "check failed"),
    ],
)
def test_the_verdict_claims_no_more_than_was_shown(changes, words):
    assert words in verdict(with_last(recorded_run("googlenet-b32"), **changes))


def test_serial_is_not_called_fastest_if_eager_is_faster():
    run = with_last(recorded_run("googlenet-b32"), speedup_interval=(0.7, 0.9))
    eager = run.results[0].model_copy(update={"step_ms": 0.01})
    assert verdict(run.model_copy(update={"results": (eager, *run.results[1:])})).startswith("No schedule beats eager")


def test_a_win_on_a_busy_machine_is_not_claimed():
    assert verdict(recorded_run("googlenet-b32").model_copy(update={"disturbed": True})).startswith("No verdict")


def titles_of(run):
    return [finding.title for finding in diagnose(run)]


def with_noise(run, factor):
    results = []
    for result in run.results:
        interval = (result.speedup / factor, result.speedup * factor)
        results.append(result if result is run.baseline else result.model_copy(update={"speedup_interval": interval}))
    return run.model_copy(update={"results": tuple(results)})


@pytest.mark.parametrize(
    "name", ["cifar-quick-b256-f2", "techniques/intra-layer-vgg16-at-224-224", "techniques/resources-googlenet"]
)
def test_no_cause_is_named_that_lies_within_noise(name):
    run = recorded_run(name)
    assert not any("noise" in title or "no measurable" in title for title in titles_of(with_noise(run, 1)))
    widest_gap = max(1 / result.speedup for result in run.results)  # Eager's depends on the host that recorded it.
    noisy = titles_of(with_noise(run, max(4, 1.1 * widest_gap)))
    assert noisy and all("noise" in title or "no measurable" in title for title in noisy)
    assert titles_of(run.model_copy(update={"disturbed": True})) == ["No diagnosis: the machine was busy"]
