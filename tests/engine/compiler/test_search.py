"""auto, on a clock that the test sets. All else is real: the candidates start, and the paired rounds decide."""

import sys
from itertools import count
from types import SimpleNamespace

import pytest
from torch import nn

from lanework.engine.compiler import search
from lanework.engine.compiler.compiled_segment import CompiledSegment
from lanework.engine.compiler.memory_limits import MemoryLimits, OverMemoryCeiling
from lanework.engine.measure import timing
from lanework.engine.rewrites.rewrite import rewrite
from lanework.engine.schedules import resource_aware
from lanework.engine.schedules.recipe import Options
from lanework.engine.spec.schedules import SCHEDULES, ScheduleComponent, ScheduleSpec
from tests.training import Net, assert_trains_like_eager, compile_for, conv, head, make_trainer, tape_of, two_branches


def choose(monkeypatch, model, gains, *, memory=(), card_mib=2500, again_ms=None, **changes):
    """A step takes 10 ms, less the gain of each word in its name. `again_ms` gives the winner's later rounds.

    It needs 1,000 MiB, or 2,000 if a word of its name is in `memory`.
    """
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
        patch.setattr(search, "reserved_memory_mib", lambda _: 2000 if set(started[-1].words) & set(memory) else 1000)
        patch.setattr(search, "available_memory_mib", lambda _: card_mib)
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
    assert "resource-aware" in found.memory_note and "needs 2,000 MiB in place of 1,000" in found.memory_note


@pytest.mark.parametrize(
    ("gain_ms", "chosen", "note"),
    [(5, "resource-aware", "the GPU has ample room"), (1.3, "branch-parallel", "Memory decided auto's choice")],
)
def test_on_an_ample_gpu_only_a_clear_gain_may_cost_more_memory(monkeypatch, gain_ms, chosen, note):
    gains = {"branch-parallel": 1, "resource-aware": gain_ms}
    found = choose(monkeypatch, two_branches(), gains, memory=["resource-aware"], card_mib=80_000)
    assert found.chosen == chosen and note in found.memory_note


def test_it_says_nothing_of_memory_that_made_no_difference(monkeypatch):
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2}, memory=["resource-aware"])
    assert found.chosen == "branch-parallel" and found.memory_note is None


def test_a_remembered_choice_must_still_fit_beside_other_programs(monkeypatch):
    def on_card(card_mib):
        gains = {"branch-parallel": 5}
        found = choose(monkeypatch, two_branches(), gains, memory=["branch-parallel"], card_mib=card_mib, budget=0.001)
        return found.chosen, found.cached

    found = [on_card(80_000), on_card(70_000), on_card(3000)]
    assert found == [("branch-parallel", False), ("branch-parallel", True), ("serial", False)]


@pytest.mark.parametrize(
    ("loop_mib", "card_mib", "ceiling_mib"),
    [(800, 80_000, 1312), (800, 1100, 976), (20_000, 80_000, 24_400), (100, 80_000, 612)],
)
def test_a_small_loop_on_an_ample_gpu_may_try_a_few_hundred_mib_more(loop_mib, card_mib, ceiling_mib):
    limits = MemoryLimits.of(serial_mib=loop_mib, available_mib=card_mib, loop_peak_mib=loop_mib)
    assert limits.ceiling_mib == pytest.approx(ceiling_mib)


@pytest.mark.parametrize(
    ("card_mib", "predicted_ms", "chosen", "passed_ceiling"),
    [(80_000, 2, "branch-parallel", True), (80_000, 9, "serial", False), (2500, 2, "serial", False)],
    ids=["much faster", "hardly faster", "no room"],
)
def test_in_a_users_loop_it_passes_the_ceiling_only_for_a_large_predicted_gain(
    monkeypatch, card_mib, predicted_ms, chosen, passed_ceiling
):
    measure, ceilings_mib = search.Searcher._measure, []

    def measure_under_ceiling(searcher, candidate, compiled, ceiling_mib=None):
        if ceiling_mib:
            ceilings_mib.append(ceiling_mib)
            if ceiling_mib < 2000:
                raise OverMemoryCeiling(f"it needs more than {ceiling_mib:,.0f} MiB")
        return measure(searcher, candidate, compiled)

    monkeypatch.setattr(search.Searcher, "_measure", measure_under_ceiling)
    limits = MemoryLimits.of(serial_mib=1000, available_mib=card_mib, loop_peak_mib=1000)
    monkeypatch.setattr(search.Searcher, "_memory_limits", lambda *_: limits)
    monkeypatch.setattr(search, "rough_step_ms", lambda _, plan: predicted_ms if plan.lanes > 1 else 10)
    gains = {"branch-parallel": 8}
    found = choose(monkeypatch, two_branches(), gains, memory=["branch-parallel"], card_mib=card_mib, budget=0.001)
    assert found.chosen == chosen and (max(ceilings_mib) > 2000) == passed_ceiling
    assert ("ample room" if passed_ceiling else "could not time branch-parallel") in found.memory_note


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


def test_a_rewrite_of_kernels_that_crashes_is_ruled_out_with_its_cause(monkeypatch):
    @rewrite(changes_rounding=True)
    def use_broken_kernels(tape):
        raise ValueError("no reader")

    module = SimpleNamespace(extend=lambda recipe, options: recipe.rewriting(use_broken_kernels))
    monkeypatch.setitem(sys.modules, "lanework.engine.schedules.novel", module)
    monkeypatch.setitem(SCHEDULES, "novel", ScheduleComponent("novel", "A schedule that only this test knows."))
    found = choose(monkeypatch, two_branches(), {"branch-parallel": 2, "novel": 3})
    assert found.chosen == "branch-parallel"
    assert "Lanework's use_broken_kernels failed with ValueError: no reader" in {
        one.ruled_out for one in found.attempts
    }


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
