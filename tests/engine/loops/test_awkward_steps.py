"""Steps that hide something from a recorder. Each is replayed rightly, or refused with its cause and its line."""

import ctypes
import itertools
import random
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lanework.engine import RunError, accelerate, load_run
from lanework.engine.compiler import audit
from tests.loops import Loop, assert_replays_rightly, layers, step_of, train

entropy = functional.cross_entropy


def checkpointed(device, reentrant):
    model = layers(device, nn.Dropout(0.4), nn.Linear(12, 12), nn.Dropout(0.2))
    return Loop(device, model, lambda x, y: entropy(checkpoint(model[1:], model[0](x), use_reentrant=reentrant), y))


def private_generator(device):
    model, generator = layers(device, nn.Dropout(0.2)), torch.Generator(device).manual_seed(7)

    def loss(x, y):
        return entropy(model(x + torch.randn(x.shape, generator=generator, device=device)), y)

    return Loop(device, model, loss, changes={7: lambda: generator.manual_seed(2)}, watched=generator.get_state)


def complex_weights(device):
    model = nn.Linear(6, 3, dtype=torch.cfloat, device=device)
    return Loop(device, model, lambda x, y: entropy((model(torch.fft.fft(x)) * 0.2).conj().imag, y))


def lstm(device):
    model = nn.LSTM(2, 3, 2, batch_first=True).to(device)
    return Loop(device, model, lambda x, y: entropy(model(x.view(5, 3, 2))[0][:, -1], y))


def gradient_penalty(device, outside):
    model, given = layers(device), []

    def loss(x, y):
        scores = model(x.requires_grad_())
        return entropy(scores, y) + torch.autograd.grad(scores.sum(), x, create_graph=True)[0].square().mean()

    def arguments(x, y):
        given.append(x.requires_grad_(outside))
        return x, y

    return Loop(device, model, loss, arguments=arguments, watched=lambda: [x.grad for x in given])


def compiled(device):
    model = layers(device, nn.Dropout(0.2))
    torch.compiler.reset()
    fast = torch.compile(model, backend="eager")
    return Loop(device, model, lambda x, y: entropy(fast(x), y))


def stores_tensors(device):
    model, logs = layers(device), {}
    nn.utils.spectral_norm(model[0])

    def loss(x, y):
        logs["last"] = (scores := model(x)).detach(), x
        return entropy(scores, y)

    return Loop(device, model, loss, watched=lambda: [logs["last"], model[0].weight.detach()])


def changes_its_batch(device):
    model, given = layers(device), []

    def loss(batch):
        batch["scores"] = (scores := model(batch["x"].mul_(2))).detach()
        return entropy(scores, batch.pop("y"))

    return Loop(
        device, model, loss, arguments=lambda x, y: given.append({"x": x, "y": y}) or given[-1:], watched=given.copy
    )


def one_tensor_twice(device):
    model = layers(device)
    return Loop(
        device, model, lambda a, b, y: entropy(model(a.mul_(0.5)) + model(b), y), arguments=lambda x, y: (x, x, y)
    )


def named_files(device):
    @dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        y: torch.Tensor
        paths: list

    model = layers(device)
    return Loop(device, model, lambda b: entropy(model(b.x), b.y), arguments=lambda x, y: [Batch(x, y, [str(x)])])


def returns_infinity(device):
    loop = Loop(device, model := layers(device))
    inner = step_of(loop)
    loop.step = lambda x, y: (inner(x, y), model(x).detach().masked_fill(x[:, :3] > 0, -torch.inf))
    return loop


REPLAYED = [
    *(partial(checkpointed, reentrant=form) for form in (False, True)),
    *(partial(gradient_penalty, outside=where) for where in (False, True)),
    *(private_generator, complex_weights, lstm, compiled, stores_tensors, changes_its_batch, one_tensor_twice),
    *(named_files, returns_infinity),
]


@pytest.mark.parametrize("make", REPLAYED, ids=lambda make: getattr(make, "func", make).__name__)
def test_replayed(device, make):
    assert assert_replays_rightly(make, device, calls=9) == [0, 1, 2]


def with_extra(extra):
    def make(device):
        model, state = (
            layers(device),
            {"n": 0, "hidden": torch.zeros(5, 3), "kept": torch.ones(3), "items": iter(range(99))},
        )
        state |= {"count": itertools.count(), "numpy": np.random.default_rng(0), "python": random.Random(0)}
        state |= {"lazy": (number for number in range(99)), "bits": np.random.PCG64(0)}
        return Loop(device, model, lambda x, y: entropy(extra(state, model(x), x), y))

    return make


def counts(state, scores, x):
    state["n"] += 1
    return scores if state["n"] < 50 else -scores


def remembers(state, scores, x):
    state["hidden"] = (scores := scores + state["hidden"]).detach()
    return scores


def writes_a_new_tensor(state, scores, x):
    extra = torch.empty(5, 3)
    ctypes.memmove(extra.data_ptr(), x.data_ptr(), extra.nbytes)
    return scores + extra


def writes_a_kept_tensor(state, scores, x):
    ctypes.memmove(state["kept"].data_ptr(), x.data_ptr(), 4)
    return scores


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (counts, r"changes 'state\['n'\]' in Python"),
        (remembers, "a tensor that it keeps for add is replaced"),
        (writes_a_new_tensor, r"data_ptr\(\), writes a tensor that add then reads, between these lines"),
        (writes_a_kept_tensor, r"data_ptr\(\), writes a tensor of shape \(3,\)"),
        (lambda s, scores, x: scores * (next(s["count"]) < 50), r"changes 'state\['count'\]'"),
        (lambda s, scores, x: scores * (next(s["items"]) < 50), r"changes 'state\['items'\]'"),
        (lambda s, scores, x: scores * (next(s["lazy"]) < 50), r"changes 'state\['lazy'\]'"),
        (lambda s, scores, x: scores * float(s["numpy"].random() < 2), r"draws from 'state\['numpy'\]'"),
        (lambda s, scores, x: scores * (s["python"].random() < 2), r"draws from 'state\['python'\]'"),
        (
            lambda s, scores, x: scores * float(np.random.Generator(s["bits"]).random() < 2),
            r"draws from 'state\['bits'\]'",
        ),
        (lambda s, scores, x: scores * float(np.random.default_rng().random() < 2), "that the system seeds"),
        (lambda s, scores, x: torch.manual_seed(1) and torch.dropout(scores, 0.5, True), "seeds a random generator"),
        (lambda s, scores, x: scores + torch.rand(3, generator=torch.Generator()), "the generator given to rand"),
        (lambda s, scores, x: scores + torch.tensor(np.from_dlpack(scores.detach()).sum()), "reads"),
    ],
)
def test_refused(extra, cause):
    with pytest.raises(RunError, match=cause) as refusal:
        train(with_extra(extra), "cpu", 3, schedule="serial")
    assert "numerical check" not in str(refusal.value) and "the loss" not in str(refusal.value)
    assert all(line.path == __file__ for line in refusal.value.graph_breaks[0].lines)
    assert refusal.value.graph_breaks[0].lines or extra is writes_a_kept_tensor


class Counting(torch.optim.SGD):
    taken = 0

    def step(self, closure=None):
        super().step()
        self.taken += 1
        state = self.state[self.param_groups[0]["params"][0]]
        state["count"] = state.get("count", 0) + 1
        state.setdefault("clock", torch.zeros(())).add_(1)


@pytest.mark.parametrize(
    ("is_late", "cause"),
    [
        (lambda optimizer, weight: optimizer.taken > 8, r"reads 'optimizer\.taken' after"),
        (lambda optimizer, weight: optimizer.state[weight]["count"] > 8, r"reads 'optimizer.state\[…\].count' after"),
        (lambda optimizer, weight: optimizer.state[weight]["clock"] > 8, "reads a tensor's value"),
    ],
)
def test_a_count_that_the_optimizer_keeps_is_not_frozen(is_late, cause):
    def make(device):
        model = layers(device)
        optimizer, weight = Counting(model.parameters(), 0.1), model[0].weight
        return Loop(
            device, model, optimizer=optimizer, after=lambda: is_late(optimizer, weight) and weight.data.zero_()
        )

    with pytest.raises(RunError, match=cause):
        train(make, "cpu", 3, schedule="serial")


def test_a_forward_pass_alone_is_refused():
    """Its result would come back detached, and the caller's backward pass would miss the model."""
    model = layers("cpu")
    forward = accelerate(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(RunError, match="Wrap the whole training step"):
        for _ in range(2):
            forward(torch.ones(2, 6))


def test_all_blockers_come_at_once_each_with_its_own_line():
    model, meter = layers("cpu"), []
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), torch.optim.swa_utils.AveragedModel(model)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        average.update_parameters(model)
        meter.append(loss.item())

    fast = accelerate(step, optimizer=optimizer)
    with pytest.raises(RunError) as refusal:
        for _ in range(3):
            fast(torch.ones(2, 6))
    lines = re.findall(rf"{__file__}, line \d+: (.*)", str(refusal.value))
    assert lines == ["average.update_parameters(model)", *["meter.append(loss.item())"] * 2]


def test_what_only_a_real_call_shows_is_refused(monkeypatch):
    """It stands for whatever a recorder could miss: here, that a kernel depends on a switch."""
    switch = torch.zeros(1).numpy()

    @torch.library.custom_op("awkward::switched", mutates_args=())
    def switched(values: torch.Tensor) -> torch.Tensor:
        return values + float(switch[0])

    def extra(state, scores, x):
        switch.fill(0.75)
        noise = switched(x[:, :3])
        switch.fill(0)
        return scores * noise

    with pytest.raises(RunError, match=r"recording cannot see.*differs from the real call"):
        train(with_extra(extra), "cpu", 3, schedule="serial")


def test_the_saved_check_is_against_the_real_call(tmp_path):
    step = train(partial(checkpointed, reentrant=False), "cpu", 4, schedule="branch-parallel")[-1]
    check = load_run(step.save_run(tmp_path / "run.json")).result("branch-parallel").check
    assert check.bit_identical and check.reference == "the real call" and check.tensors > 6


def hidden_counter(limit):
    """Guards trust PyTorch's private variables, so one of those stands for whatever they could miss."""

    def make(device):
        model, counter = layers(device), torch._hidden_counter
        counter[0] = 0
        changes = {limit: lambda: counter.__setitem__(0, 1)}
        return Loop(device, model, lambda x, y: entropy(model(x), y) * (1 + torch._hidden_counter[0]), changes=changes)

    return make


def test_an_audit_finds_what_no_guard_sees_and_names_the_calls(monkeypatch):
    monkeypatch.setattr(torch, "_hidden_counter", [0], raising=False)
    monkeypatch.setattr(audit, "_TIME_BUDGET", 1e9)
    monkeypatch.setattr(audit, "_MIN_REPLAYS", 5)
    assert assert_replays_rightly(hidden_counter(99), calls=16) == [0, 1, 2, 8, 14]
    with pytest.raises(RunError, match=r"(?s)audit at call 15 .*Calls 10 to 14 were replayed.*given to mul changes"):
        train(hidden_counter(11), "cpu", 16, schedule="serial")


def test_audits_keep_within_their_share_of_the_time(monkeypatch):
    now, spent = [0.0], 0.0
    monkeypatch.setattr(audit.time, "perf_counter", lambda: now[0])
    clock = audit.AuditClock(0.5)
    for call in range(1, 100_000):
        if clock.is_due(entry_count=1):
            now[0], spent = now[0] + 0.5, spent + 0.5
            clock = audit.AuditClock(0.5)
        else:
            now[0] += 0.01
            clock.note_replay(call)
    assert 0.015 < spent / now[0] < 0.02
