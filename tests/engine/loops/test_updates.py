"""Optimizers on the tape, against the same optimizers stepping for real."""

import copy
import warnings
from functools import partial
from types import MethodType
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from lanework.engine import RunError, load_run
from lanework.engine.capture import program
from lanework.engine.capture.optimizers import support as choice
from lanework.engine.compiler import compiled_program
from lanework.engine.kernels.optimizers.trial import TrialOutcome
from lanework.engine.planning.graph import ancestor_bits
from tests.loops import Loop, assert_replays_rightly, layers, train

RECORDED = {
    "plain sgd": partial(SGD, lr=0.1),
    "sgd": partial(SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "fused sgd": partial(SGD, lr=0.1, momentum=0.9, nesterov=True, fused=True),
    "adam": partial(Adam, weight_decay=0.01),
    "adamw": AdamW,
    "fused adam": partial(Adam, fused=True),
    "fused adamw": partial(AdamW, fused=True),
}


class Own(SGD):
    pass


def patched(kind, groups):
    """A scheduler then wraps the patch, as it would PyTorch's own step."""

    def step(self):
        self.param_groups[0]["params"][0].grad.mul_(0.5)
        kind.step(self)

    optimizer = kind(groups, 0.1)
    optimizer.step = MethodType(step, optimizer)
    lr_scheduler.StepLR(optimizer, 1)
    return optimizer


def loop_with(make_optimizer, changes=lambda loop: {}, **more):
    """Two groups, the first of which spans several buckets."""

    def make(device):
        model = layers(device, nn.LayerNorm(12), nn.Linear(12, 12))
        groups = [{"params": model[:-1].parameters()}, {"params": model[-1].parameters(), "lr": 0.02}]
        optimizer = make_optimizer(groups)
        loop = Loop(device, model, optimizer=optimizer, watched=lambda: optimizer.state_dict()["state"], **more)
        loop.changes = changes(loop)
        return loop

    return make


def loop_in_16_bits(make_optimizer, dtype=torch.bfloat16, head_dtype=torch.float32):
    """One group, whose 16-bit parameters span two buckets."""

    def make(device):
        model = layers(device, nn.Tanh(), nn.Linear(12, 12)).to(dtype)
        body, head = model[:-1], model[-1].to(head_dtype)
        optimizer = make_optimizer(model.parameters())

        def loss(x, y):
            return nn.functional.cross_entropy(head(body(x.to(dtype)).to(head_dtype)).float(), y)

        return Loop(device, model, loss, optimizer=optimizer, watched=lambda: optimizer.state_dict()["state"])

    return make


@pytest.fixture
def host_calls():
    with patch.object(compiled_program, "call_host", wraps=compiled_program.call_host) as spy:
        yield spy


@pytest.mark.parametrize("name", RECORDED)
def test_every_setting_may_change_between_replays(device, name, host_calls):
    def changes(loop):
        cycle = lr_scheduler.OneCycleLR(loop.optimizer, 0.05, 20, cycle_momentum=name != "plain sgd")
        group = loop.optimizer.param_groups[0]

        def change():
            cycle.step()
            group.update({key: 1.5 * group[key] for key in ("weight_decay", "eps") if key in group})

        return dict.fromkeys(range(1, 9), change)

    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
        assert assert_replays_rightly(loop_with(RECORDED[name], changes), device, calls=9) == [0, 1, 2]
    assert not host_calls.called


@pytest.mark.parametrize(
    ("make_optimizer", "dtype", "head_dtype"),
    [
        pytest.param(AdamW, torch.bfloat16, torch.bfloat16, id="adamw in bf16"),
        pytest.param(RECORDED["fused adamw"], torch.bfloat16, torch.float32, id="fused adamw in bf16 and fp32"),
        pytest.param(partial(SGD, lr=0.1, momentum=0.9), torch.float16, torch.float32, id="sgd in fp16 and fp32"),
    ],
)
def test_an_optimizer_of_16_bit_parameters_is_recorded(device, make_optimizer, dtype, head_dtype, host_calls):
    assert assert_replays_rightly(loop_in_16_bits(make_optimizer, dtype, head_dtype), device, calls=7) == [0, 1, 2]
    assert not host_calls.called


@pytest.mark.gpu
def test_an_optimizer_of_16_bit_parameters_is_recorded_in_a_fused_step(host_calls):
    _, ran, step = train(loop_in_16_bits(AdamW), "cuda", 6, schedule="serial", fuse=True)
    assert ran == [0, 1, 2] and not host_calls.called, step.explain()


def test_two_states_can_take_turns_without_being_copied(device):
    """`state_dict()` holds the optimizer's very tensors, so the one that is set aside must not be written to."""

    def changes(loop):
        aside = []

        def swap():
            other = aside.pop() if aside else copy.deepcopy(loop.optimizer.state_dict())
            aside.append(loop.optimizer.state_dict())
            loop.optimizer.load_state_dict(other)

        return dict.fromkeys((4, 6, 7, 9), swap)

    assert assert_replays_rightly(loop_with(AdamW, changes), device) == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "plainly"),
    [
        (lambda loop: loop.optimizer.state.clear(), [5]),
        (lambda loop: loop.optimizer.param_groups[1].update(weight_decay=0.0), [5, 6]),
        (lambda loop: loop.optimizer.param_groups[1].update(maximize=True), [5, 6]),
        (lambda loop: loop.optimizer.register_step_post_hook(lambda *_: loop.model[0].bias.data.mul_(0.5)), [5, 6]),
    ],
)
def test_what_the_tape_froze_is_guarded(device, change, plainly):
    make = loop_with(AdamW, lambda loop: {5: partial(change, loop)})
    assert assert_replays_rightly(make, device, calls=9) == [0, 1, 2, *plainly]


@pytest.mark.parametrize(
    ("make_optimizer", "why"),
    [
        (RMSprop, "RMSprop steps on the host, unrecorded, because only PyTorch's own SGD, Adam and AdamW are"),
        (Own, "only PyTorch's own"),
        (partial(Adam, amsgrad=True), "it has amsgrad"),
        (partial(SGD, lr=torch.tensor(0.1)), "is a tensor"),
    ],
)
def test_other_optimizers_stay_host_calls(device, make_optimizer, why):
    assert_replays_rightly(make := loop_with(make_optimizer), device, calls=5)
    assert why in train(make, device, 4, schedule="serial")[-1].explain()


@pytest.mark.parametrize("kind", [SGD, Own])
def test_a_wrapper_around_step_runs_once(kind):
    assert assert_replays_rightly(loop_with(partial(patched, kind)), calls=6) == [0, 1, 2]


def test_an_update_that_rounds_differently_stays_a_host_call_unless_fused(monkeypatch):
    def one_bit_off(update, gradients):
        update.optimizer.step()
        first = update.stepped[0]
        first[0] = first[0].nextafter(first[0] + 1)

    monkeypatch.setattr(choice.availability, "supports_device", lambda device: True)
    monkeypatch.setattr(choice.RecordedUpdate, "apply", one_bit_off)
    monkeypatch.setattr(choice.RecordedUpdate, "count", lambda update: None)
    monkeypatch.setattr(choice, "_try_kernels", choice._try_kernels.__wrapped__)
    monkeypatch.setattr(program, "with_update", lambda *_: 1 / 0)
    assert "last bits, which fuse=True allows" in train(loop_with(AdamW), "cpu", 4, schedule="serial")[-1].explain()
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train(loop_with(AdamW), "cpu", 4, schedule="serial", fuse=True)


def test_a_16_bit_update_that_rounds_differently_stays_a_host_call_even_if_inexact_is_allowed(monkeypatch):
    def try_kernels(config, device, dtype):
        return TrialOutcome.BIT_IDENTICAL if dtype == torch.float32 else TrialOutcome.ROUNDS_DIFFERENTLY

    monkeypatch.setattr(choice.availability, "supports_device", lambda device: True)
    monkeypatch.setattr(choice, "_try_kernels", try_kernels)
    monkeypatch.setattr(program, "why_host_call", lambda *args, exact: choice.why_host_call(*args, exact=False))
    step = train(loop_in_16_bits(AdamW), "cpu", 4, schedule="serial")[-1]
    assert "its 16-bit parameters would be rounded differently" in step.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("make_optimizer", [partial(AdamW, capturable=True), partial(Adam, foreach=False)])
def test_other_arithmetic_is_recorded_only_with_fuse(make_optimizer, host_calls, without_tf32):
    make = loop_with(make_optimizer)
    assert_replays_rightly(make, "cuda", calls=6)
    assert host_calls.call_count == 3
    actual, *_ = train(make, "cuda", 6, schedule="serial", fuse=True)
    torch.testing.assert_close(actual, train(make, "cuda", 6)[0], rtol=1e-4, atol=1e-6)
    assert host_calls.call_count == 3


@pytest.mark.parametrize("make_optimizer", [AdamW, RMSprop])
def test_a_saved_run_has_eager_and_the_optimizer_and_trains_nothing(device, make_optimizer):
    def make(device):
        loop = loop_with(make_optimizer)(device)
        cycle = lr_scheduler.OneCycleLR(loop.optimizer, 0.05, 9)
        loop.after = lambda: cycle.step()
        return loop

    def between(loop, step):
        loop.model.eval()
        runs.append(load_run(step.save_run()))
        loop.model.train()

    runs = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        assert assert_replays_rightly(make, device, calls=7, at_call={4: between}) == [0, 1, 2]
    eager, serial, parallel = (run := runs[0]).results
    assert eager.schedule == "eager" and eager.speedup and eager.timeline and serial.check.bit_identical
    updates = [kernel for kernel in parallel.timeline if kernel.phase == "update"]
    if make_optimizer is RMSprop:
        assert not updates and any("RMSprop steps on the host" in note for note in run.notes)
    else:
        nodes = parallel.operations
        last_gradient = max(at for at, node in enumerate(nodes) if node.phase == "backward")
        waits_for = ancestor_bits(node.after for node in nodes)
        early = [
            at for at, node in enumerate(nodes) if node.phase == "update" and not waits_for[at] >> last_gradient & 1
        ]
        assert updates and early
