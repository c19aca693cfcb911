"""Loops whose batches change shape: further shapes are cheap, right, and captured only where that pays."""

import itertools
import random

import pytest
import torch
from torch import nn

from lanework.engine import RunError, accelerate
from lanework.engine.activity import Activity, observing
from lanework.engine.compiler import capture_budget
from lanework.engine.compiler.capture_budget import CaptureBudget
from lanework.engine.measure import stopwatch


def train(device, lengths, *, wrapped, forward=None, accumulate=1, zero_first=True, schedule="branch-parallel"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(x, starts, ends):
        if zero_first and starts:
            optimizer.zero_grad()
        loss = (forward(model, x) if forward else model(x)).square().mean()
        loss.backward()
        if ends:
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()
        return loss.detach()

    if wrapped:
        step = accelerate(step, optimizer=optimizer, schedule=schedule, lanes=2)
    data = torch.Generator().manual_seed(1)
    losses = []
    for call, length in enumerate(lengths):
        x = torch.randn(3, length, 4, generator=data).to(device)
        losses.append(step(x, call % accumulate == 0, (call + 1) % accumulate == 0))
    return [torch.stack(losses), *model.parameters(), *(p.grad for p in model.parameters())], step


def assert_trains_as_eager(device, lengths, **options):
    expected, _ = train(device, lengths, wrapped=False, **options)
    actual, step = train(device, lengths, wrapped=True, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    return step


@pytest.mark.parametrize("zero_first", [True, False])
def test_a_further_shape_takes_two_eager_calls_and_no_trial_steps(device, zero_first):
    activities = []
    with observing(lambda activity, _: activities.append(activity)):
        step = assert_trains_as_eager(device, [5, 5, 5, *list(range(6, 16)) * 5], zero_first=zero_first)
    assert step.replays == 30
    assert activities.count(Activity.PLANNING) == 1


@pytest.mark.parametrize(("lengths", "budget_s"), [([5, 4, 5, 5], 5.0), ([5, 4, 6, 5, 5], 1.5)])
def test_the_search_is_short_if_shapes_vary(lengths, budget_s):
    _, step = train("cpu", lengths, wrapped=True, schedule="auto")
    assert step._cache.entries[0].compiled.main.search.budget_s == budget_s


def test_shapes_vary_from_the_first_call_while_gradients_accumulate(device):
    lengths = random.Random(0).choices([4, 6], k=90)
    assert assert_trains_as_eager(device, lengths, accumulate=3).replays > 55


def test_a_shape_that_takes_another_path_is_captured_from_the_start(device):
    def long_path(model, x):
        return model(x).tanh() * scale[0]

    def lengths():
        scale[0] = 1.0
        yield from [4] * 3 + [9] * 8
        scale[0] = 3.0
        yield from [9, 4] * 5

    scale = [1.0]
    options = {"forward": lambda model, x: long_path(model, x) if x.shape[1] > 8 else model(x).tanh() * 1.0}
    expected, _ = train(device, lengths(), wrapped=False, **options)
    actual, step = train(device, lengths(), wrapped=True, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    assert step.replays >= 5


def test_python_state_that_only_a_further_shape_changes_is_refused(device):
    class Counter:
        long_batches = 0

    def forward(model, x):
        if x.shape[1] > 8:
            counter.long_batches += 1
        return model(x)

    counter = Counter()
    with pytest.raises(RunError, match="long_batches"):
        train(device, [4] * 3 + [9] * 12, wrapped=True, forward=forward)


@pytest.mark.gpu
def test_further_shapes_share_their_gradients_and_working_memory():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    reserved = []
    for rows in range(16, 8, -1):
        for _ in range(5):
            fast(torch.randn(rows, 4096, device="cuda"))
            fast(torch.randn(16, 4096, device="cuda"))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert fast.replays == 80 - 3 - 7 * 2
    assert reserved[-1] - reserved[1] < model[0].weight.nbytes


class Simulation:
    """Drives a CaptureBudget with a clock that advances by given costs."""

    def __init__(self, monkeypatch, eager_s, replay_s, capture_s, first_capture_s=0.0):
        self.now = 0.0
        self.costs = eager_s, replay_s, capture_s
        self.first_capture_s = first_capture_s or capture_s
        clock = type("Clock", (), {"perf_counter": staticmethod(lambda: self.now)})
        monkeypatch.setattr(capture_budget, "time", clock)
        monkeypatch.setattr(stopwatch, "time", clock)

    def run(self, shapes):
        """Return the share of calls that were replayed, and the time over the plain loop's."""
        eager_s, replay_s, capture_s = self.costs
        budget, captured, replayed = CaptureBudget(), set(), 0
        for shape in shapes:
            budget.begin_call(shape)
            if shape in captured:
                replayed += 1
                block, cost_s = budget.replaying(), replay_s
            elif budget.allows_capture():
                block, cost_s = budget.capturing(begins=True), capture_s if captured else self.first_capture_s
                captured.add(shape)
            else:
                block, cost_s = budget.running_eagerly(), eager_s
            with block:
                self.now += cost_s
        return replayed / len(shapes), self.now / (len(shapes) * eager_s)


def padded_lengths(count, multiple):
    generator = random.Random(0)
    longest = (max(48 * generator.lognormvariate(0, 0.5) for _ in range(8)) for _ in range(count))
    return [-(-min(int(length), 256) // multiple) * multiple for length in longest]


def test_the_budget_captures_the_common_padded_lengths(monkeypatch):
    replayed, relative_time = Simulation(monkeypatch, 0.035, 0.007, 0.6).run(padded_lengths(2000, 8))
    assert replayed > 0.9 and relative_time < 0.5


PATTERNS = {
    "all different": lambda: list(range(30_000)),
    "short buckets": lambda: [call // 3 for call in range(30_000)],
    "long buckets": lambda: [call // 30 for call in range(30_000)],
    "each comes back once": lambda: [call // 4 * 2 + call % 2 for call in range(30_000)],
    "a wide cycle": lambda: list(itertools.islice(itertools.cycle(range(3000)), 30_000)),
    "unrounded lengths": lambda: padded_lengths(30_000, 1),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("replay_s", [0.007, 0.035])
def test_no_pattern_of_shapes_makes_a_long_loop_much_slower(monkeypatch, pattern, replay_s):
    _, relative_time = Simulation(monkeypatch, 0.035, replay_s, 0.6).run(PATTERNS[pattern]())
    assert relative_time < 1.06


@pytest.mark.parametrize("shapes", [padded_lengths(2000, 1), random.Random(0).choices(range(1000), k=2000)])
def test_rare_shapes_get_no_captures_in_advance(monkeypatch, shapes):
    _, relative_time = Simulation(monkeypatch, 0.05, 0.006, 0.65, first_capture_s=7).run(shapes)
    assert relative_time < 1.1
