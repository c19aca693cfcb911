import json
from itertools import groupby
from types import SimpleNamespace

import pytest

from lanework.engine import InputError
from lanework.workbench.bench.baselines import settings_for
from lanework.workbench.bench.loops import (
    ACCELERATED,
    COMPILED,
    PLAIN,
    RUN,
    LoopResult,
    measure_loop,
    print_loops,
    run_loops,
)


def test_the_tables_compare_accelerate_with_the_other_methods(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    plain_losses = [2.0] * 25 + [1.0] * 25
    fused_losses = [2.25] * 25 + [1.125] * 25
    print_loops(
        [
            LoopResult("net", PLAIN, 20.0, plain_losses),
            LoopResult("net", COMPILED, 6.3, plain_losses),
            LoopResult("net", RUN, 4.0, []),
            LoopResult("net", ACCELERATED, 4.2, fused_losses),
            LoopResult("failed", PLAIN, 9.0, plain_losses),
        ]
    )
    printed = capsys.readouterr().out
    assert all(figure in printed for figure in ("+5.0%", "1.50×", "1.1250", "0.2500"))
    assert "nan" not in printed


def measure(method, device, folder):
    """Return a method's losses, after checking that it goes through the phases that all workers expect."""
    settings = settings_for("lenet", 4, device=device, steps=6, schedules=("serial",))
    shared = [True]
    assert measure_loop(settings, method, folder / "result.json", SimpleNamespace(share=shared.append)) == 0
    assert [is_shared for is_shared, _ in groupby(shared)] == [True, False, True, False]
    return json.loads((folder / "result.json").read_text())["losses"]


def test_accelerate_trains_like_the_plain_loop(tmp_path):
    losses = measure(PLAIN, "cpu", tmp_path)
    assert len(set(losses)) == 6
    assert measure(ACCELERATED, "cpu", tmp_path) == pytest.approx(losses)


def test_the_step_of_lanework_run_is_only_timed(tmp_path):
    assert measure(RUN, "cpu", tmp_path) == []


@pytest.mark.gpu
def test_the_compiled_graph_trains_like_the_plain_loop(tmp_path):
    assert measure(COMPILED, "cuda", tmp_path) == pytest.approx(measure(PLAIN, "cuda", tmp_path), rel=1e-2)


def test_unknown_data_is_refused():
    with pytest.raises(InputError, match="expected images=PATH or text=PATH"):
        run_loops((), None, "cpu", ["mnist=here"], None)
