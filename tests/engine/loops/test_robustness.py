"""What a wrapped step does about gradients that are kept, failures, signals, forks and copies."""

import copy
import multiprocessing
import os
import pickle
import signal
import sys
import warnings

import pytest
import torch
from torch import nn

from lanework.engine import RunError, accelerate
from lanework.engine.activity import Activity, observing
from lanework.engine.capture.guards.guard_set import Guards
from lanework.engine.compiler.compiled_program import CompiledProgram
from lanework.engine.runs.run import Check


class Learner:
    def __init__(self, device="cpu", *, wrapped, optimizer=torch.optim.SGD, between=None, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), between or nn.Tanh(), nn.Linear(8, 2)).to(device)
        self.optimizer = optimizer(self.model.parameters(), 0.05)
        self.data = torch.randn(40, 3, 4).to(device)
        self.step = self.take_step
        if wrapped:
            self.step = accelerate(self.step, optimizer=self.optimizer, schedule="branch-parallel", lanes=2, **options)

    def take_step(self, x, starts=True, ends=True):
        if starts:
            self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        if ends:
            self.optimizer.step()
        return loss.detach()

    def train(self, start, stop):
        for x in self.data[start:stop]:
            self.step(x)
        return self.weights()

    def weights(self):
        return [parameter.detach().clone() for parameter in self.model.parameters()]

    @property
    def replays(self):
        return self.step.replays


class Extrapolating(torch.optim.Optimizer):
    """Keeps the last gradient itself, without a copy, and clips the current one in place."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            gradient = parameter.grad.clamp_(-0.1, 0.1)
            parameter.sub_(0.05 * (2 * gradient - self.state[parameter].get("last", gradient)))
            self.state[parameter]["last"] = gradient


@pytest.mark.parametrize("accumulate", [1, 2, 4])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, Extrapolating])
@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.detach().view(-1)], ids=["tensor", "alias"])
def test_a_gradient_that_the_user_keeps_stays_as_it_was(device, accumulate, optimizer, keep):
    def gradients(learner):
        kept = []
        for call, x in enumerate(learner.data):
            ends = (call + 1) % accumulate == 0
            learner.step(x, call % accumulate == 0, ends)
            if ends and call % 5:
                kept.append(keep(learner.model[0].weight.grad))
        return kept, learner.weights()

    fast = Learner(device, wrapped=True, optimizer=optimizer)
    actual = gradients(fast)
    torch.testing.assert_close(actual, gradients(Learner(device, wrapped=False, optimizer=optimizer)))
    assert fast.replays >= 25


def test_a_step_can_read_a_gradient_that_was_kept(device):
    def train(wrapped):
        learner = Learner(device, wrapped=False)
        weight, anchor = learner.model[0].weight, [torch.zeros(8, 4, device=device)]

        def step(x, starts, ends):
            loss = learner.take_step(x, starts, ends)
            return loss + (weight.grad - anchor[0]).abs().sum()

        if wrapped:
            step = accelerate(step, optimizer=learner.optimizer, schedule="serial")
        results = []
        for call, x in enumerate(learner.data):
            results.append(step(x, call % 2 == 0, call % 2 == 1))
            if call in (11, 25):
                anchor[0] = weight.grad
        return results

    torch.testing.assert_close(train(wrapped=True), train(wrapped=False))


def fail_with(error):
    def check(self, executor):
        raise error

    return check


FAILURES = {
    "out of memory": fail_with(torch.OutOfMemoryError("CUDA out of memory")),
    "KeyError": fail_with(KeyError("a bug")),
    "numerical check": lambda self, executor: Check.model_construct(passed=False, message="It differs."),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_fallback_covers_any_failure_of_the_set_up(monkeypatch, failure):
    monkeypatch.setattr(CompiledProgram, "check", FAILURES[failure])
    with pytest.warns(UserWarning, match=f"(?s)runs as it is.*{failure}"):
        weights = Learner(wrapped=True, fallback=True).train(0, 8)
    torch.testing.assert_close(weights, Learner(wrapped=False).train(0, 8), rtol=0, atol=0)
    with pytest.raises(RunError, match=failure):
        Learner(wrapped=True).train(0, 8)


@pytest.mark.parametrize("healthy_calls", [0, 1, 2, 5])
def test_fallback_covers_a_failure_of_the_guards(monkeypatch, healthy_calls):
    fast = Learner(wrapped=True, fallback=True)
    fast.train(0, healthy_calls)
    monkeypatch.setattr(Guards, "__post_init__", lambda guards: guards.entries and {}["a bug"])
    monkeypatch.setattr(Guards, "hold", lambda guards: {}["a bug"])
    with warnings.catch_warnings(action="ignore"):
        weights = fast.train(healthy_calls, 8)
    torch.testing.assert_close(weights, Learner(wrapped=False).train(0, 8), rtol=0, atol=0)
    assert "KeyError: 'a bug'" in fast.step.explain()


# A tensor, so that no guard notices when a test sets it.
_probe_action = torch.zeros((), dtype=torch.int64)
SEND_SIGNAL, RAISE = 1, 2


@torch.library.custom_op("lanework_tests::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    if _probe_action == SEND_SIGNAL:
        os.kill(os.getpid(), signal.SIGTERM)
    if _probe_action == RAISE:
        raise ValueError("the probe failed")
    return x.clone()


class _ProbedBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, gradient: probe(gradient))


class Probed(nn.Module):
    def forward(self, x):
        return _ProbedBackward.apply(x)


@pytest.fixture
def probe_action():
    yield _probe_action
    _probe_action.zero_()


@pytest.fixture
def handle():
    previous = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, previous)


def test_a_signal_handler_sees_only_weights_that_a_real_step_gave(probe_action, handle):
    plain = Learner(wrapped=False, between=Probed())
    real = [plain.train(0, stop) if stop == 0 else plain.train(stop - 1, stop) for stop in range(7)]
    fast = Learner(wrapped=True, between=Probed())
    fast.train(0, 2)
    seen = []
    handle(lambda *_: seen.append(fast.weights()))

    with observing(lambda *_: probe_action.fill_(SEND_SIGNAL)):
        fast.train(2, 6)
    probe_action.zero_()
    assert fast.replays == 3 and len(seen) >= 4
    for weights in seen:
        assert any(all(map(torch.equal, weights, after_step)) for after_step in real)


def test_a_handler_that_exits_does_not_wait_for_the_set_up_to_end(handle):
    activities = []

    def signal_once(activity, _):
        activities.append(activity)
        if len(activities) == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    fast = Learner(wrapped=True, fallback=True)
    handle(lambda *_: sys.exit(3))
    with observing(signal_once), pytest.raises(SystemExit):
        fast.train(0, 3)
    assert activities.count(Activity.CHECKING) == 1
    torch.testing.assert_close(fast.weights(), Learner(wrapped=False).train(0, 3), rtol=0, atol=0)


def test_a_replay_that_fails_after_an_update_says_so(probe_action):
    fast = Learner(wrapped=False, between=Probed())

    def two_steps(x):
        fast.model(x.detach())[0, 0].backward(inputs=[fast.model[2].weight])
        fast.optimizer.step()
        return fast.take_step(x)

    fast.step = accelerate(two_steps, optimizer=fast.optimizer, schedule="serial")
    fast.train(0, 6)
    probe_action.fill_(RAISE)
    with pytest.raises(ValueError, match=r"(?s)probe failed.*update was partly applied"):
        fast.train(6, 7)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_replays():
    fast = Learner(wrapped=True)
    fast.train(0, 5)
    expected = Learner(wrapped=False).train(0, 8)

    def go_on():
        is_right = all(map(torch.equal, fast.train(5, 8), expected)) and fast.replays == 5
        os._exit(0 if is_right else 1)

    child = multiprocessing.get_context("fork").Process(target=go_on, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_the_owner_trains_its_own_model(device, duplicate):
    original = Learner(device, wrapped=True)
    before = original.train(0, 5)
    twin = duplicate(original)
    torch.testing.assert_close(twin.train(5, 12), Learner(device, wrapped=False).train(0, 12))
    assert twin.replays == 3
    torch.testing.assert_close(original.weights(), before, rtol=0, atol=0)


def test_a_copy_of_a_wrapped_closure_still_trains_the_original_model():
    learner = Learner(wrapped=False)
    wrapped = accelerate(lambda x: learner.take_step(x), optimizer=learner.optimizer, schedule="serial")
    learner.step = copy.deepcopy(wrapped)
    torch.testing.assert_close(learner.train(0, 8), Learner(wrapped=False).train(0, 8))
    assert learner.replays == 4
