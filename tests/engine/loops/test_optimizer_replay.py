import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from lanework.engine.loops import optimizer_replay
from lanework.engine.loops.optimizer_replay import OptimizerReplay

STEPS = 14
OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1),
    "momentum": partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": partial(Adam, weight_decay=0.01),
    "adamw": AdamW,
    "fused": partial(AdamW, fused=True),
}


class Training:
    """Gradients stay at one address, as those of a replayed module do, unless an event changes that."""

    def __init__(self, make_optimizer, device, matrix_dtype=torch.float32):
        torch.manual_seed(0)
        values = [torch.randn(shape, device=device) for shape in ((9, 5), (5,), (3, 1100), (2,))]
        self.weights = [nn.Parameter(value.to(matrix_dtype) if value.ndim == 2 else value) for value in values]
        self.gradients = [torch.empty_like(weight) for weight in self.weights]
        self.optimizer = make_optimizer(
            [{"params": self.weights[:2]}, {"params": self.weights[2:3], "weight_decay": 0}]
        )
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=STEPS + 1)
        self.kept = []

    def run(self, event):
        for step in range(STEPS):
            assert self.optimizer.step(partial(self.closure, event, step)) == step
            if self.scheduler:
                self.scheduler.step()
            self.optimizer.zero_grad()
        return self.weights, self.optimizer.state_dict()["state"], self.kept

    def closure(self, event, step):
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient.normal_()
        event(self, step)
        return step


def nothing(training, step):
    pass


def missing_gradient(training, step):
    if step % 3 == 1:
        training.weights[1].grad = None


def moving_gradient(training, step):
    training.weights[0].grad = training.weights[0].grad.clone()
    training.kept.append(training.weights[0].grad)


def transposed_gradient(training, step):
    if step == 7:
        training.weights[0].grad = training.gradients[0].view(5, 9).T


def resuming(training, step):
    if step == 4:
        training.kept.append(copy.deepcopy(training.optimizer.state_dict()["state"]))
    if step == 8:
        training.optimizer.load_state_dict(training.optimizer.state_dict() | {"state": copy.deepcopy(training.kept[0])})


def state_with_views(training, step):
    state = training.optimizer.state[training.weights[0]]
    if step == 6:
        key = "exp_avg" if "exp_avg" in state else "momentum_buffer"
        training.kept += [state[key][0], state[key].new_zeros(2, 9, 5)]
        state[key] = training.kept[1][0]


def new_group(training, step):
    if step == 6:
        training.optimizer.add_param_group({"params": training.weights[3:]})
        training.scheduler = None


def swapped_weight(training, step):
    if step == 6:
        training.kept.append(training.weights[0].data)
        training.weights[0].data = training.weights[0].data * 2


def hooks(training, step):
    if step == 0:
        training.optimizer.register_step_pre_hook(lambda *_: training.kept.append(training.weights[0].detach().clone()))
        training.optimizer.register_step_post_hook(lambda *_: training.weights[2].data.clamp_(-1, 1))


def compare(name, event, device, **options):
    expected = Training(OPTIMIZERS[name], device, **options).run(event)
    training = Training(OPTIMIZERS[name], device, **options)
    replay = OptimizerReplay(training.optimizer, exact=True, forced=True)
    torch.testing.assert_close(training.run(event), expected, rtol=0, atol=0)
    assert replay.stats.steps == STEPS == replay.stats.replays + replay.stats.miss_reasons.total()
    return replay.stats


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replay_is_bit_identical_under_a_scheduler(name, device):
    assert compare(name, nothing, device).replays == STEPS - 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replay_of_16_bit_weights_beside_fp32_ones_is_bit_identical(name, device):
    assert compare(name, nothing, device, matrix_dtype=torch.bfloat16).replays == STEPS - 1


@pytest.mark.parametrize("name", ["momentum", "adamw", "fused"])
@pytest.mark.parametrize(
    "event",
    [
        missing_gradient,
        moving_gradient,
        transposed_gradient,
        resuming,
        state_with_views,
        new_group,
        swapped_weight,
        hooks,
    ],
)
def test_a_replay_follows_what_the_loop_changes(name, event, device):
    if name == "fused" and event is transposed_gradient:
        pytest.skip("PyTorch's fused update takes no such gradient")
    stats = compare(name, event, device)
    assert stats.replays >= STEPS - 3, stats


@pytest.mark.parametrize("fused", [None, True])
def test_a_scaler_still_skips_a_step_that_overflows(device, fused):
    def train(replayed):
        torch.manual_seed(0)
        model = nn.Linear(4, 4).to(device)
        optimizer, scaler = Adam(model.parameters(), fused=fused), torch.amp.GradScaler(device)
        replay = replayed and OptimizerReplay(optimizer, exact=True, forced=True)
        for step in range(8):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(model(torch.randn(2, 4, device=device)).sum() * (torch.inf if step == 4 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), replay

    actual, replay = train(replayed=True)
    torch.testing.assert_close(actual, train(replayed=False)[0], rtol=0, atol=0)
    assert replay.stats.replays == (0 if fused else 6)


@pytest.mark.gpu
@pytest.mark.parametrize(("share", "compile_s", "replayed"), [(2, 1e9, False), (0, 1e9, True), (2, 0, True)])
def test_a_replay_waits_until_it_would_repay_compiling(monkeypatch, share, compile_s, replayed):
    monkeypatch.setattr(optimizer_replay, "_NOTABLE_SHARE", share)
    monkeypatch.setattr(optimizer_replay, "_COMPILE_S", compile_s)
    training = Training(AdamW, "cuda")
    replay = OptimizerReplay(training.optimizer, exact=True)
    training.run(nothing)
    assert bool(replay.stats.replays) == replayed


@pytest.mark.gpu
def test_a_replay_that_is_no_faster_is_dropped(monkeypatch):
    monkeypatch.setattr(optimizer_replay, "_COMPILE_S", 0)
    monkeypatch.setattr(optimizer_replay, "_REPLAYS_TIMED", 3)
    monkeypatch.setattr(optimizer_replay._UpdateCost, "is_replay_faster", False)
    training = Training(AdamW, "cuda")
    replay = OptimizerReplay(training.optimizer, exact=True)
    training.run(nothing)
    assert replay.stats.replays == 3 and replay.stats.miss_reasons["its replay was no faster"]


def test_replaced_state_is_freed_although_no_step_is_replayed_any_more(monkeypatch):
    def event(training, step):
        if step >= 4:
            for weight in training.weights:
                weight.grad = weight.grad.clone()
                training.kept.append(weight.grad)
        if step == 6:
            training.optimizer.load_state_dict(copy.deepcopy(training.optimizer.state_dict()))

    monkeypatch.setattr(optimizer_replay, "_MISSES_BETWEEN_STALE_CHECKS", 4)
    training = Training(AdamW, "cpu")
    replay = OptimizerReplay(training.optimizer, exact=True, forced=True)
    training.run(event)
    assert replay.stats.replays == 3 and not replay._recordings


def test_a_failure_leaves_the_step_to_pytorch(monkeypatch):
    monkeypatch.setattr(optimizer_replay.RecordedUpdate, "bound_to", lambda *_: 1 / 0)
    stats = compare("adamw", nothing, "cpu")
    assert stats.replays == 0 and "ZeroDivisionError" in stats.miss_reasons.most_common()[0][0]


def test_copies_and_removal_leave_a_plain_optimizer():
    training = Training(AdamW, "cpu")
    attributes = set(vars(training.optimizer))
    replay = OptimizerReplay(training.optimizer, exact=True)
    assert set(vars(pickle.loads(pickle.dumps(training.optimizer)))) <= attributes
    training.run(nothing)
    assert replay.stats.miss_reasons.most_common()[0][0] == "a replay on the CPU is no faster"
    replay.remove()
    assert set(vars(training.optimizer)) - attributes == {"_opt_called"}
