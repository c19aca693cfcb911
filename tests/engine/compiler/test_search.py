"""auto, with the clock replaced, so that the test decides which schedule is fastest."""

import pytest
from torch import nn

from lanework.engine.compiler import search
from lanework.engine.compiler.compiler import prepare
from lanework.engine.runs.run import Attempt
from tests.training import assert_trains_like_eager, conv, head, make_trainer, two_branches


def choose(monkeypatch, model, gains, *, memory=(), wins=True, **changes):
    def measure(self, name, lanes, prepared):
        step_ms = 10 - sum(gains.get(part, -1) for part in name.split("+") if part != "serial")
        memory_mib = 2000 if set(memory) & set(name.split("+")) else 1000
        return Attempt(schedule=name, lanes=lanes, step_ms=step_ms, memory_mib=memory_mib)

    monkeypatch.setattr(search.Searcher, "_measure", measure)
    monkeypatch.setattr(search.Searcher, "_beats", lambda *_: wins)
    trainer, settings = make_trainer(model, "cpu", **{"budget": 60} | changes)
    return prepare(trainer, "auto", settings).search


def test_it_keeps_each_change_that_helps_and_shows_the_rest(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2, "no-split": 1})
    assert found.chosen == "branch-parallel+no-split" and not found.cached
    assert {"serial", "resource-aware+no-split", "pipelined+no-split"} <= {one.schedule for one in found.attempts}


def test_it_cuts_the_batch_only_if_that_keeps_the_maths(monkeypatch):
    gains = {"branch-parallel": 1, "batch-parallel": 5}
    assert choose(monkeypatch, two_branches(), gains).chosen == "batch-parallel"
    found = choose(monkeypatch, nn.Sequential(conv(2), nn.BatchNorm2d(4), head()), gains)
    assert found.chosen == "branch-parallel"
    assert {one.ruled_out for one in found.attempts if one.schedule == "batch-parallel"} == {
        "it would change the maths"
    }


def test_it_never_cuts_a_batch_into_more_pieces_than_it_has_samples(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"pipelined": 5}, batch=3, fragments=4, schedules=("auto",))
    assert not any("pipelined" in one.schedule for one in found.attempts)


def test_too_much_memory_rules_a_schedule_out(monkeypatch):
    gains = {"branch-parallel": 1, "resource-aware": 5}
    found = choose(monkeypatch, two_branches(), gains, memory=["resource-aware"])
    assert found.chosen == "branch-parallel" and any("1,250 MiB" in (one.ruled_out or "") for one in found.attempts)


def test_serial_stands_unless_the_winner_wins_again(monkeypatch):
    assert choose(monkeypatch, two_branches(), {"branch-parallel": 2}, wins=False, budget=0.01).chosen == "serial"


def test_the_budget_ends_the_search(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2, "no-split": 1}, budget=0.001)
    assert [one.schedule for one in found.attempts] == ["serial", "branch-parallel"]


@pytest.mark.parametrize(("changes", "cached"), [({}, True), ({"batch": 4}, False), ({"precision": "bf16"}, False)])
def test_the_choice_is_remembered_for_the_same_step_only(monkeypatch, changes, cached):
    choose(monkeypatch, two_branches(), {"branch-parallel": 2}, budget=0.001)
    found = choose(monkeypatch, two_branches(), {}, budget=0.001, **changes)
    assert (found.cached, found.chosen) == (cached, "branch-parallel" if cached else "serial")


def test_a_damaged_cache_is_searched_anew(monkeypatch, home):
    choose(monkeypatch, two_branches(), {}, budget=0.001)
    for path in (home / "cache").iterdir():
        path.write_text('{"chosen": "gone", "budget_s": 1, "took_s": 1}')
    assert not choose(monkeypatch, two_branches(), {}, budget=0.001).cached


def test_what_it_really_chooses_trains_like_eager(device, without_tf32):
    _, prepared = assert_trains_like_eager(
        two_branches(), device, "auto", budget=2 if device == "cpu" else 20, lanes=None
    )
    assert prepared.search.chosen in {one.schedule for one in prepared.search.attempts}
