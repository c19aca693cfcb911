"""What `accelerate` reports while it works."""

import logging
import time

import pytest
import torch

from lanework.engine.activity import Activity
from lanework.engine.compiler.compiler import Compiler
from lanework.engine.loops import progress
from tests.loops import Loop, layers, train


def changes_dropout(device):
    model = layers(device, torch.nn.Dropout(0.1))
    return Loop(device, model, changes={4: lambda: setattr(model[1], "p", 0.5)})


def test_debug_level_says_why_a_call_missed_the_cache_and_prints_each_tape(caplog):
    with caplog.at_level(logging.DEBUG, "lanework"):
        train(changes_dropout, "cpu", 5, schedule="branch-parallel")
    assert "Call 5 misses cache entry 1: 'model.1.p' changes." in caplog.messages
    tapes = [message for message in caplog.messages if message.startswith("The tape after")]
    stages = [tape.partition(":")[0].removeprefix("The tape after ") for tape in tapes]
    assert stages == ["recording", "split_weight_gradients", "update_early"] and all("addmm" in tape for tape in tapes)
    activities = [record.activity for record in caplog.records if record.levelno == logging.INFO]
    assert activities == [Activity.CHECKING, Activity.PLANNING, Activity.CHECKING]


@pytest.mark.parametrize("is_slow", [False, True])
def test_only_a_slow_compile_shows_its_progress(monkeypatch, capsys, is_slow):
    compile_program = Compiler.compile

    def slowly(*args):
        time.sleep(0.2)
        return compile_program(*args)

    monkeypatch.setattr(progress, "_QUIET_S", 0.01 if is_slow else 600)
    monkeypatch.setattr(Compiler, "compile", slowly)
    train(changes_dropout, "cpu", 3, schedule="serial")
    printed = [line.rpartition("): ")[2] for line in capsys.readouterr().err.splitlines()]
    assert printed[-3:] == (["planning", "checking against the real call", "ready to replay"] if is_slow else [])
