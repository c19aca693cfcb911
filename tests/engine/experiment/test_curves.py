import re

import pytest
import torch

from lanework.engine import Settings, run_experiment
from lanework.engine.device.hardware import using_cores
from lanework.engine.experiment.curves import explain_diverging_curves
from tests.training import make_workload, two_branches

SCHEDULES = ("eager", "branch-parallel", "pipelined+bucketed-casts")


@pytest.fixture(scope="module")
def run():
    torch.manual_seed(0)
    settings = Settings.parse(network="test", batch=8, steps=30, device="cpu", profile=False, schedules=SCHEDULES)
    with using_cores(1):
        return run_experiment(make_workload(two_branches()), settings)


def test_bit_identical_means_the_whole_curve(run):
    eager = run.result("eager")
    assert {r.schedule: (r.check.bit_identical, r.losses == eager.losses) for r in run.results} == {
        **dict.fromkeys(["eager", "serial", "branch-parallel"], (True, True)),
        SCHEDULES[-1]: (False, False),
    }
    assert any(f"For {SCHEDULES[-1]}, the gradient is added up over fragments." in note for note in run.notes)


def test_a_modifier_that_changes_nothing_gets_a_note(run):
    assert any("+bucketed-casts changes nothing" in note for note in run.notes)


def with_late_error(run, error, device_type="cpu"):
    *others, result, _ = run.results
    changed = result.model_copy(update={"losses": (*result.losses[:20], *(x + error for x in result.losses[20:]))})
    device = run.device.model_copy(update={"type": device_type, "cores": 4})
    return explain_diverging_curves(
        run.model_copy(update={"results": (*others, changed), "notes": (), "device": device})
    )


@pytest.mark.parametrize(("kind", "cause"), [("cpu", "fewer threads"), ("cuda", "no fixed order.*--deterministic")])
def test_a_curve_that_diverges_by_a_rounding_error_loses_the_label_and_says_why(run, kind, cause):
    explained = with_late_error(run, 1e-7, kind)
    check = explained.result("branch-parallel").check
    assert check.passed and not check.bit_identical and "bit-identical" not in check.message
    assert re.search(f"at step 21, by .*{cause}", check.message) and explained.status == "complete"
    assert re.search(f"For branch-parallel, .*{cause}", explained.notes[0]) and explained.baseline.check.bit_identical


def test_a_sudden_jump_is_not_blamed_on_rounding(run):
    explained = with_late_error(run, 0.5)
    assert explained.status == "failed" and "at step 21" in explained.error and "more than rounding" in explained.error
    assert not explained.result("branch-parallel").check.passed and not explained.notes
