"""auto, on a clock that the test sets. All else is real: the candidates start, and the paired rounds decide."""

import sys
from itertools import count
from types import SimpleNamespace

import pytest
from torch import nn

from lanework.engine.compiler import search
from lanework.engine.compiler.compiled_segment import CompiledSegment
from lanework.engine.measure import timing
from lanework.engine.schedules import resource_aware
from lanework.engine.schedules.recipe import Options
from lanework.engine.spec.schedules import SCHEDULES, ScheduleComponent, ScheduleSpec
from tests.training import Net, assert_trains_like_eager, compile_for, conv, head, make_trainer, tape_of, two_branches


def choose(monkeypatch, model, gains, *, memory=(), again_ms=None, **changes):
    """A step takes 10 ms, less the gain of each word in its name. `again_ms` gives the winner's later rounds."""
    specs, started, blocks = {}, [], count()
    compile_candidate, start = search.Searcher._compile, CompiledSegment.start

    def compiling(searcher, candidate):
        compiled = compile_candidate(searcher, candidate)
        specs[id(compiled)] = candidate.spec
        return compiled

    def starting(compiled, before_launch=None):
        executor = start(compiled, before_launch)
        executor.spec = specs[id(compiled)]
        started.append(executor.spec)
        return executor

    def first_ms(work, steps, device):
        return 10 - sum(gains.get(word, -1) for word in work.__self__.spec.words if word != "serial")

    def later_ms(work, steps, device):
        if again_ms and "serial" not in work.__self__.spec:
            return again_ms[next(blocks) % len(again_ms)]
        return first_ms(work, steps, device)

    with monkeypatch.context() as patch:
        patch.setattr(search.Searcher, "_compile", compiling)
        patch.setattr(CompiledSegment, "start", starting)
        patch.setattr(search, "time_block_ms", first_ms)
        patch.setattr(timing, "time_block_ms", later_ms)
        patch.setattr(search, "_memory_mib", lambda _: 2000 if any(word in started[-1] for word in memory) else 1000)
        trainer, settings = make_trainer(model, "cpu", **{"budget": 60} | changes)
        return compile_for(trainer, "auto", settings).search


def test_it_keeps_each_change_that_helps_and_shows_the_rest(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2, "no-split": 1})
    assert found.chosen == "branch-parallel+no-split" and not found.cached
    assert {"serial", "resource-aware+no-split", "pipelined+no-split"} <= {one.schedule for one in found.attempts}


def test_it_cuts_the_batch_only_if_that_keeps_the_result(monkeypatch):
    gains = {"branch-parallel": 1, "batch-parallel": 5}
    assert choose(monkeypatch, two_branches(), gains).chosen == "batch-parallel"
    found = choose(monkeypatch, nn.Sequential(conv(2), nn.BatchNorm2d(4), head()), gains)
    assert found.chosen == "branch-parallel"
    assert {one.ruled_out for one in found.attempts if one.schedule == "batch-parallel"} == {
        "it would change the result"
    }


def test_it_never_cuts_a_batch_into_more_pieces_than_it_has_samples(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"pipelined": 5}, batch=3, fragments=4, schedules=("auto",))
    assert not any("pipelined" in one.schedule for one in found.attempts)


def test_too_much_memory_rules_a_schedule_out(monkeypatch):
    gains = {"branch-parallel": 1, "resource-aware": 5}
    found = choose(monkeypatch, two_branches(), gains, memory=["resource-aware"])
    assert found.chosen == "branch-parallel" and any("1,250 MiB" in (one.ruled_out or "") for one in found.attempts)


@pytest.mark.parametrize(
    ("again_ms", "chosen"),
    [([9, 9.2], "branch-parallel"), ([10.5], "serial"), ([4, 19], "serial")],
    ids=["wins again", "was lucky", "faster on average, but within noise"],
)
def test_serial_stands_unless_the_winner_wins_again(monkeypatch, again_ms, chosen):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2}, again_ms=again_ms, budget=0.001)
    assert found.chosen == chosen
    assert [(one.schedule, one.step_ms) for one in found.attempts] == [("serial", 10), ("branch-parallel", 8)]


def test_a_new_schedule_is_one_module_and_one_line(monkeypatch):
    def extend(recipe, options):
        return resource_aware.extend(recipe, SimpleNamespace(lanes=1))

    monkeypatch.setitem(sys.modules, "lanework.engine.schedules.novel", SimpleNamespace(extend=extend))
    monkeypatch.setitem(SCHEDULES, "novel", ScheduleComponent("novel", "A schedule that only this test knows."))
    assert choose(monkeypatch, two_branches(), {"novel": 3}).chosen == "novel"
    assert_trains_like_eager(two_branches(), "cpu", "novel+barriers")


def test_the_budget_ends_the_search(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2, "no-split": 1}, budget=0.001)
    assert [one.schedule for one in found.attempts] == ["serial", "branch-parallel"]


@pytest.mark.parametrize(("changes", "cached"), [({}, True), ({"batch": 4}, False), ({"precision": "bf16"}, False)])
def test_the_choice_is_remembered_for_the_same_step_only(monkeypatch, changes, cached):
    choose(monkeypatch, two_branches(), {"branch-parallel": 2}, budget=0.001)
    found = choose(monkeypatch, two_branches(), {}, budget=0.001, **changes)
    assert (found.cached, found.chosen) == (cached, "branch-parallel" if cached else "serial")


def test_a_remembered_choice_must_still_keep_the_result(monkeypatch):
    def net(share):
        return Net(lambda m, x: m.head(m.stem(x - share * x.mean(0))), stem=conv(2), head=head())

    gains = {"branch-parallel": 1, "batch-parallel": 5}
    assert choose(monkeypatch, net(0.0), gains).chosen == "batch-parallel"
    assert choose(monkeypatch, net(0.0), gains).cached
    found = choose(monkeypatch, net(1.0), gains)
    assert (found.cached, found.chosen) == (False, "branch-parallel")


def test_a_damaged_cache_is_searched_anew(monkeypatch, home):
    choose(monkeypatch, two_branches(), {}, budget=0.001)
    for path in (home / "cache").iterdir():
        path.write_text('{"chosen": "gone", "budget_s": 1, "took_s": 1}')
    assert not choose(monkeypatch, two_branches(), {}, budget=0.001).cached


def test_what_it_really_chooses_trains_like_eager(device, without_tf32):
    _, compiled = assert_trains_like_eager(
        two_branches(), device, "auto", budget=2 if device == "cpu" else 20, lanes=None
    )
    assert compiled.search.chosen in {one.schedule for one in compiled.search.attempts}


@pytest.mark.parametrize(
    ("fuse", "own_kernels", "first"),
    [
        (False, False, ["branch-parallel", "branch-parallel+own-pooling"]),
        (False, True, ["branch-parallel+own-kernels", "branch-parallel+own-kernels+fastest-alone"]),
        (True, False, ["branch-parallel+fused", "branch-parallel+own-kernels", "branch-parallel+fused+fastest-alone"]),
    ],
)
def test_on_a_gpu_it_tries_the_likeliest_gains_first_and_other_bits_only_if_asked(
    monkeypatch, fuse, own_kernels, first
):
    trainer, settings = make_trainer(two_branches(), "cpu", fuse=fuse)
    monkeypatch.setattr(search.Searcher, "_on_gpu", True)
    monkeypatch.setattr(search, "find_spec", lambda name: name)
    searcher = search.Searcher(tape_of(trainer), None, Options.of(settings, trainer.device), 8, own_kernels)
    leader = search._ScheduleCandidate(ScheduleSpec.parse(first[0]))
    tried = [str(change(leader).spec) for change in searcher._changes(lambda: 60.0)]
    assert tried[: len(first)] == first
    words = {word for name in tried for word in name.split("+")}
    assert not words & {"barriers", "partitioned", "intra-layer"}
    assert fuse or own_kernels or not words & {"own-kernels", "fastest-alone", "fastest-together"}
