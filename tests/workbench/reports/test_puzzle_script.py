"""A puzzle's plan, exported as PyTorch with streams and events."""

import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lanework.engine.errors import InputError
from lanework.sample_nets import puzzle as networks
from lanework.workbench.present.puzzles import PUZZLE_TEXTS, puzzle_named
from lanework.workbench.reports.puzzle_script import puzzle_script


class CheckedStream:
    """A stand-in for a CUDA stream, which knows the operations that have ended before its next one starts."""

    def __init__(self):
        self.ended = set()

    def record_event(self):
        return frozenset(self.ended)

    def wait_event(self, event):
        self.ended |= event

    def wait_stream(self, other):
        self.ended |= other.ended


class CheckedCuda(TorchDispatchMode):
    """A stand-in for torch.cuda, which finds accesses to one tensor that its streams and events leave unordered."""

    def __init__(self):
        super().__init__()
        self.current = CheckedStream()
        self.launches = []  # Each operator's stream, and its tensors, which are kept so that no address is reused.
        self.accesses = defaultdict(list)
        self.has_race = False

    def current_stream(self):
        return self.current

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.is_view:
            return result
        written = tree_leaves([result, args if operator._schema.name == "aten::_fused_sgd_" else ()])
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        index = len(self.launches)
        self.launches.append((self.current, tensors))
        self.current.ended.add(index)
        for tensor in tensors:
            writes = any(tensor is other for other in written)
            earlier = self.accesses[tensor.untyped_storage().data_ptr()]
            self.has_race |= any((writes or wrote) and other not in self.current.ended for other, wrote in earlier)
            earlier.append((index, writes))
        return result


def exported(name, plan, *, add_waits=False):
    script = {"__name__": "exported"}
    script["source"] = puzzle_script(name, puzzle_named(name).attempt(plan, add_waits=add_waits))
    exec(script["source"], script)
    return script


def new_network(name):
    return networks.puzzle(list(PUZZLE_TEXTS).index(name) + 1).model


def round_robin(name):
    """Return a plan that spreads the operations over all three streams, and so needs many waits."""
    puzzle = puzzle_named(name)
    lanes = tuple(tuple(range(lane, len(puzzle.operations), 3)) for lane in range(3))
    return puzzle.attempt(replace(puzzle.start, lanes=lanes), add_waits=True).written


def check_with_stand_ins(name, plan, model):
    """Run two steps of the exported plan. Return the stand-in for torch.cuda, and its streams."""
    script = exported(name, plan)
    script["cuda"] = cuda = CheckedCuda()
    streams = [CheckedStream() for _ in range(3)]
    momentum, x = script["new_momentum"](model), torch.randn(2, networks.WIDTH)
    with cuda:
        for _ in range(2):
            script["planned_step"](model, momentum, x, streams)
    return cuda, streams


@pytest.mark.parametrize("name", PUZZLE_TEXTS)
def test_the_script_gives_plain_pytorchs_results_for_the_puzzles_own_network(name, device, capsys, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script = exported(name, round_robin(name))
    script["main"]()
    output = capsys.readouterr().out
    assert "are the same as plain PyTorch's" in output
    assert ("us with the plan" in output) == (device == "cuda")
    built = re.search(r"plain_model = (.*)\.to", script["source"])
    ours, theirs = new_network(name), eval(built[1], script)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(2, networks.WIDTH)
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("name", PUZZLE_TEXTS)
def test_the_scripts_streams_and_events_are_the_plans(name):
    plan = round_robin(name)
    cuda, streams = check_with_stand_ins(name, plan, new_network(name))
    assert not cuda.has_race
    launched = [sum(stream is each for stream, _ in cuda.launches) for each in streams]
    assert launched == [2 * len(lane) for lane in plan.lanes]


def test_without_any_one_wait_the_script_really_races_and_says_so(capsys):
    puzzle = puzzle_named("weight-gradients")
    plan = puzzle.attempt(puzzle.planner_solution, add_waits=True).written
    model = new_network("weight-gradients")
    for wait in plan.waits:
        racy = replace(plan, waits=plan.waits - {wait})
        assert check_with_stand_ins("weight-gradients", racy, model)[0].has_race
        source = puzzle_script("weight-gradients", puzzle.attempt(racy, add_waits=False))
        assert "THIS PLAN HAS A RACE" in source and f"# RACE: {wait.operation} must come after" in source
    with pytest.raises(SystemExit, match="This plan has a race"):
        exported("weight-gradients", racy)["main"]()
    assert f"Race: {wait.operation} (" in capsys.readouterr().out


@pytest.mark.parametrize("name", PUZZLE_TEXTS)
def test_a_plan_that_runs_backwards_still_runs_and_gives_wrong_results(name, capsys):
    start = puzzle_named(name).start
    with pytest.raises(SystemExit, match=r"cannot be trusted\.$"):
        exported(name, replace(start, lanes=(start.lanes[0][::-1],)))["main"]()
    assert "DIFFER" in capsys.readouterr().out


def test_a_plan_with_a_deadlock_is_not_exported():
    start = puzzle_named("fork-and-join").start
    with pytest.raises(InputError, match="deadlock"):
        exported("fork-and-join", replace(start, lanes=(start.lanes[0][::-1],)), add_waits=True)
