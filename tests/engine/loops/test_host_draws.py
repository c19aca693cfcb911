"""Random numbers that a step draws on the host are drawn before each replay, exactly as in the plain loop."""

import functools
import random
import re
from random import uniform

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lanework.engine import RunError, Settings, run_experiment
from tests.loops import Loop, assert_replays_rightly, layers, train
from tests.module_loops import WIDTH, assert_same_as_eager, replayed_modules
from tests.training import Net, make_workload

SERIAL = {"schedule": "serial", "lanes": 1}


class LayerDrop(nn.Module):
    def __init__(self, skips, depth=1, width=12):
        super().__init__()
        self.skips = skips
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Dropout(0.2)) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            if not self.skips():
                x = x + block(x)
        return x


def next_numbers():
    return [torch.rand(2), random.random(), np.random.rand()]


def layer_drop(skips, depth=1, **fields):
    """In a CPU step, the first dropout draws from LayerDrop's generator before LayerDrop does."""
    return lambda device: Loop(
        device, layers(device, nn.Dropout(0.1), LayerDrop(skips, depth)), **{"watched": next_numbers} | fields
    )


def compares_a_variable():
    number = np.random.uniform(0, 1)
    return 0.0 <= number < np.float64(0.4)


@pytest.mark.parametrize(
    "skips",
    [
        lambda: torch.rand([]) < 0.4,
        lambda: torch.rand(1).item() < 0.4,
        lambda: random.random() < 0.4,
        lambda: uniform(0, 1) < 0.4,
        lambda: random.randint(0, 99) < 40,
        lambda: random.choice([True, False]),
        compares_a_variable,
    ],
)
def test_each_way_of_a_random_branch_is_replayed(device, skips):
    ran = assert_replays_rightly(layer_drop(skips), device, calls=20, **SERIAL)
    assert 5 <= len(ran) <= 7


def test_a_rate_of_zero_costs_no_further_eager_call(device):
    assert assert_replays_rightly(layer_drop(lambda: torch.rand([]) < 0.0, depth=2), device) == [0, 1, 2]


def test_the_number_of_draws_may_depend_on_earlier_ones(device):
    make = layer_drop(lambda: torch.rand([]) < 0.6 and torch.rand([]) < 0.5)
    assert len(assert_replays_rightly(make, device, calls=24)) <= 12


def test_combinations_that_never_recur_run_eagerly_after_a_few_recordings(device):
    make = layer_drop(lambda: torch.randint(2**40, ()).item() % 2)
    expected, *_ = train(make, device, 70)
    with pytest.warns(UserWarning, match="too rare to repay a replay"):
        actual, _, step = train(make, device, 70, **SERIAL)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert re.search(r"\n[23] ran eagerly, because it was being traced", step.explain())


def test_mixup_and_noise_from_the_user_s_own_generator(device):
    def make(device):
        model, generator = layers(device), torch.Generator().manual_seed(3)

        def loss(x, y):
            if torch.rand([], generator=generator) < 0.3:
                return functional.cross_entropy(model(x + torch.randn(5, 6, generator=generator).to(device)), y)
            share, order = torch.distributions.Beta(0.4, 0.4).sample(), torch.randperm(5).to(device)
            logits = model(share * x + (1 - share) * x[order])
            return share * functional.cross_entropy(logits, y) + (1 - share) * functional.nll_loss(logits, y[order])

        return Loop(device, model, loss, watched=lambda: [generator.get_state(), *next_numbers()])

    assert len(assert_replays_rightly(make, device, calls=20)) <= 7


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_draws(device, reentrant):
    def make(device):
        inner = nn.Sequential(nn.Linear(12, 12), LayerDrop(lambda: torch.rand([]) < 0.4))
        block = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)
        return Loop(device, layers(device, block, nn.Dropout(0.1)), watched=next_numbers)

    assert len(assert_replays_rightly(make, device, calls=14, **SERIAL)) <= 7


def test_a_failed_value_guard_or_speculation_undoes_the_draws(device):
    def make(device):
        model = layers(device, LayerDrop(lambda: torch.rand([]) < 0.0))

        def loss(x, y):
            value = functional.cross_entropy(model(x), y) * (2 if x[0, 0] > 1 else 1)
            return value / 2 if (value.detach() * 0 + x[0, 1]).item() > 1 else value

        return Loop(device, model, loss, watched=next_numbers)

    assert 5 < len(assert_replays_rightly(make, device, calls=30, **SERIAL)) < 20


def test_an_operator_that_raises_leaves_eager_s_random_state():
    def make(device):
        table, model = nn.Embedding(3, 6), layers(device, LayerDrop(lambda: torch.rand([]) < 0.0))
        labels_shift = iter([0] * 5 + [9] + [0] * 3)
        return Loop(
            device,
            nn.ModuleList([table, model]),
            lambda x, y: model(table(y)).square().mean(),
            arguments=lambda x, y: (x, y + next(labels_shift)),
            watched=next_numbers,
            skips=IndexError,
        )

    assert assert_replays_rightly(make, calls=9, **SERIAL) == [0, 1, 2, 5]


def test_gradients_accumulate_over_other_branches(device):
    def make(device):
        model = layers(device, LayerDrop(lambda: torch.rand([]) < 0.5))
        optimizer, calls = torch.optim.SGD(model.parameters(), 0.1), iter(range(99))

        def step(x, y, updates):
            functional.cross_entropy(model(x), y).backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()

        return Loop(device, model, optimizer=optimizer, step=step, arguments=lambda *b: (*b, next(calls) % 2 == 1))

    assert len(assert_replays_rightly(make, device, calls=40, **SERIAL)) < 30


class NoisySGD(torch.optim.SGD):
    is_noisy = False

    def step(self):
        super().step()
        if self.is_noisy:
            torch.rand(1)


def two_updates(device):
    model = layers(device, LayerDrop(lambda: torch.rand([]) < 0.0))
    optimizer = NoisySGD(model.parameters(), 0.1)

    def step(x, y):
        for _ in range(2):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    return Loop(device, model, optimizer=optimizer, step=step, watched=next_numbers)


def test_a_replay_draws_ahead_of_an_optimizer_only_while_that_draws_nothing(device):
    def make_noisy(loop, _):
        loop.optimizer.is_noisy = True

    assert assert_replays_rightly(two_updates, device, calls=6, **SERIAL) == [0, 1, 2]
    with pytest.raises(RunError, match=r"draws from the same generator|reads a tensor's value"):
        train(two_updates, device, 3, {0: make_noisy}, **SERIAL)
    with pytest.raises(RunError, match="In call 5, an optimizer or a scheduler drew random numbers"):
        train(two_updates, device, 6, {4: make_noisy}, **SERIAL)


@pytest.mark.parametrize(
    ("skips", "cause"),
    [
        (lambda: torch.rand([]).item() * 2 < 0.1, "reads a random number in Python"),
        (lambda: random.random() < torch.tensor(0.1), "reads a random number in Python"),
        (lambda: np.random.rand(3).sum() < 0.1, "Python's or NumPy's random numbers"),
    ],
)
def test_any_other_use_of_a_fraction_is_refused_at_its_line(device, skips, cause):
    with pytest.raises(RunError, match=cause) as refusal:
        train(layer_drop(skips), device, 3, **SERIAL)
    assert refusal.value.graph_breaks[0].lines[0] == (__file__, skips.__code__.co_firstlineno)


def test_a_cache_that_is_keyed_by_a_new_tensor_in_each_call_is_no_state(device):
    def make(device):
        doubled = functools.lru_cache(1)(lambda x: x * 2)
        model = layers(device)
        return Loop(device, model, lambda x, y: functional.cross_entropy(model(doubled(x.abs())), y))

    assert assert_replays_rightly(make, device, calls=5, **SERIAL) == [0, 1, 2]


def test_an_audit_and_save_run_leave_the_random_state_as_the_plain_loop_does(device, tmp_path):
    def audit_next(_, step):
        for entry in step._cache.entries:
            entry.audit_clock.replays, entry.audit_clock.recording_s = 1000, 0.0

    make = layer_drop(lambda: torch.rand([]) < 0.1 and random.random() < 0.5)
    expected, *_ = train(make, device, 12)
    at_call = {8: audit_next, 10: lambda _, step: step.save_run(tmp_path / "run.json")}
    actual, _, step = train(make, device, 12, at_call, **SERIAL)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "being audited" in step.explain()


@pytest.mark.gpu
def test_a_fused_step_takes_the_same_branches_and_noise():
    def make(device):
        noise = Net(lambda m, x: x * torch.rand([]) + torch.randn(12).to(device))
        return Loop(device, layers(device, noise, LayerDrop(lambda: torch.rand([]) < 0.3)), watched=next_numbers)

    expected, *_ = train(make, "cuda", 20)
    actual, ran, step = train(make, "cuda", 20, fuse=True, schedule="branch-parallel")
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
    assert len(ran) <= 7 and any(entry.compiled.main.is_fused for entry in step._cache.entries)


def test_a_module_that_is_called_twice_keeps_each_call_s_draws(device):
    def make():
        random.seed(0)
        np.random.seed(0)
        inner = LayerDrop(lambda: random.random() < 0.0 or torch.rand([]) < 0.0, width=WIDTH)
        return Net(lambda m, x: m.inner(x) * torch.rand([]), inner=inner)

    def step(model, x, _):
        model(model(x)).square().mean().backward()
        return next_numbers()

    assert replayed_modules(assert_same_as_eager(make, step, device, steps=14, schedule="serial")) == {""}


def test_a_module_with_many_combinations_leaves_its_calls_to_its_layers(device):
    def make():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), LayerDrop(lambda: torch.rand([]) < 0.4, 5, WIDTH))

    replays = assert_same_as_eager(make, device=device, steps=60, schedule="serial")
    assert "too many combinations" in replays.explain()
    assert any(name.startswith("1.blocks") for name in replayed_modules(replays))


@pytest.mark.parametrize("skips", [lambda: torch.rand([]) < 0.3, lambda: np.random.uniform() < 0.3])
def test_run_times_the_likeliest_branches_and_trains_as_eager_does(device, skips):
    model = nn.Sequential(nn.Flatten(), nn.Linear(72, 12), LayerDrop(skips, depth=3), nn.Linear(12, 3))
    options = {"batch": 8, "steps": 12, "schedules": ("eager", "serial"), "profile": False}
    run = run_experiment(make_workload(model), Settings.parse(network="test", device=device, **options))
    eager, serial = run.results
    assert run.error is None and serial.losses == eager.losses
    assert {f"2.blocks.{number}.0" for number in range(3)} <= {node.layer for node in serial.operations}
    assert any("Random numbers decide branches in layer '2'" in note for note in run.notes)
