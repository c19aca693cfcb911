from dataclasses import replace

import pytest

from lanework.workbench.bench.script_processes import AS_WRITTEN, SCRIPTS_FOLDER
from lanework.workbench.bench.scripts import SCRIPTS, ScriptResult, print_script_results, steps_to_repay, time_scripts

PLAIN = ScriptResult("vae", AS_WRITTEN, 100, warm_up_s=1.0, step_ms=10.0, allocated_bytes=100, reserved_bytes=200)


def test_every_sample_script_is_in_the_suite():
    assert {path.stem for path in SCRIPTS_FOLDER.glob("*.py")} == {*SCRIPTS, "harness", "__init__"}


@pytest.mark.parametrize(
    ("warm_up_s", "step_ms", "steps"), [(4.0, 4.0, 600), (0.9, 4.0, 100), (4.0, 10.0, None), (4.0, 11.0, None)]
)
def test_set_up_is_repaid_when_the_total_times_meet(warm_up_s, step_ms, steps):
    assert steps_to_repay(PLAIN, replace(PLAIN, warm_up_s=warm_up_s, step_ms=step_ms)) == steps


def test_fusion_is_compared_with_the_better_mode_of_torch_compile(capsys):
    times_ms = {"train": 4.0, "train --fuse": 2.0, "default": 6.0, "reduce-overhead": 3.0}
    others = [replace(PLAIN, method=name, step_ms=value, allocated_bytes=110) for name, value in times_ms.items()]
    print_script_results([PLAIN, *others], predicted_ms={"vae": 3.0})
    printed = capsys.readouterr().out
    assert "train over python: geometric mean 2.50×" in printed
    assert "train --fuse over torch.compile: geometric mean 1.50×" in printed
    assert "memory: geometric mean 1.10×" in printed and "median error 25%" in printed


def test_a_script_is_timed_by_its_own_clock_and_a_missing_one_is_reported(tmp_path, capsys):
    (result,) = time_scripts(["gcn", "missing"], [AS_WRITTEN], "cpu", tmp_path, at_once=1)
    assert (result.script, result.warm_up_steps) == ("gcn", 100)
    assert 0 < result.step_ms < 1e3 * result.warm_up_s
    assert "digest" in (tmp_path / "gcn-python.log").read_text()
    assert "missing failed under python" in capsys.readouterr().err
