import pytest
import torch

from lanework.engine import InputError
from lanework.workbench.bench import user_loops
from lanework.workbench.bench.loops import ACCELERATED, COMPILED, PLAIN, RUN, Trained, print_loops, run_loops
from lanework.workbench.bench.peers import settings_for


def test_the_tables_compare_accelerate_with_the_others(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    plain, fused = [2.0] * 25 + [1.0] * 25, [2.25] * 25 + [1.125] * 25
    ways = {PLAIN: (20.0, plain), COMPILED: (6.3, plain), RUN: (4.0, []), ACCELERATED: (4.2, fused)}
    print_loops([*(Trained("net", way, *own) for way, own in ways.items()), Trained("failed", PLAIN, 9.0, plain)])
    printed = capsys.readouterr().out
    assert all(figure in printed for figure in ("+5.0%", "1.50×", "1.1250", "0.2500")) and "nan" not in printed


def test_the_plain_loop_gives_a_loss_for_each_step():
    settings = settings_for("lenet", 4, device="cpu", steps=3)
    call, losses = user_loops.plain(user_loops.trainer_for(settings), settings, lambda sharing: None)
    assert len(set(losses)) == 3 and torch.isfinite(call())


def test_unknown_data_is_refused():
    with pytest.raises(InputError, match="expected images=PATH or text=PATH"):
        run_loops((), None, "cpu", ["mnist=here"], None)
