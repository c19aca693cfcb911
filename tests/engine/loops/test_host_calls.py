"""An optimizer that steps on the host must find what this call's Python left for it, and not the last call's."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lanework.engine import RunError
from tests.loops import Loop, assert_replays_rightly, layers, train


class Descent(torch.optim.Optimizer):
    """Steps along whatever `direction` returns for a parameter."""

    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.1})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(0.1 * self.direction(self, parameter))


def loop_with(device, model, optimizer, before, after=lambda: None, **fields):
    """`before` gets the loss just before the optimizer steps."""

    def step(x, y):
        model.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        before(loss.detach())
        optimizer.step()
        after()
        return loss.detach()

    return Loop(device, model, optimizer=optimizer, step=step, **fields)


def attribute_of_the_optimizer(device):
    model = layers(device)
    optimizer = Descent(model.parameters(), lambda self, parameter: parameter.grad * self.loss)
    return loop_with(device, model, optimizer, lambda loss: setattr(optimizer, "loss", loss))


def kept_until_the_next_step(device):
    model, history = layers(device), []

    def direction(self, parameter):
        history.append(self.loss)
        return parameter.grad * history[len(history) // 2]

    optimizer = Descent(model.parameters(), direction)
    return loop_with(device, model, optimizer, lambda loss: setattr(optimizer, "loss", loss))


def attribute_that_the_optimizer_takes_away(device):
    model = layers(device)

    def clip(_):
        for parameter in model.parameters():
            parameter.clipped = parameter.grad.clamp(-0.05, 0.05)

    return loop_with(device, model, Descent(model.parameters(), lambda _, p: vars(p).pop("clipped")), clip)


def inputs_that_hooks_collect(device):
    model, inputs = layers(device), {}
    for layer in model[::2]:
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer.weight: args[0].detach()}))

    def direction(_, parameter):
        return parameter.grad / (inputs.pop(parameter).square().mean(0) + 1) if parameter in inputs else parameter.grad

    return loop_with(device, model, Descent(model.parameters(), direction), lambda _: None)


def list_that_the_optimizer_empties(device):
    model, pending = layers(device), []
    optimizer = Descent(model.parameters(), lambda *_: pending.pop(0))
    return loop_with(device, model, optimizer, lambda _: pending.extend(p.grad.sign() for p in model.parameters()))


def flag_that_is_set_only_meanwhile(device):
    model, config = layers(device), SimpleNamespace(gain=1.0)
    optimizer = Descent(model.parameters(), lambda _, parameter: parameter.grad * config.gain)
    return loop_with(
        device,
        model,
        optimizer,
        before=lambda _: setattr(config, "gain", 0.25),
        after=lambda: setattr(config, "gain", 1.0),
        watched=lambda: config.gain,
    )


def changed_in_place_by_the_optimizer(device):
    model, total = layers(device), torch.zeros((), device=device)
    optimizer = Descent(model.parameters(), lambda self, parameter: parameter.grad * self.scale.mul_(0.9))
    return loop_with(
        device,
        model,
        optimizer,
        before=lambda loss: setattr(optimizer, "scale", loss + 1),
        after=lambda: total.add_(optimizer.scale),
        watched=lambda: total,
    )


def gradients_of_other_parameters(device):
    """The optimizer trains master weights, with the gradients of the model's."""
    model = layers(device)
    weights = {parameter.detach().clone(): parameter for parameter in model.parameters()}

    def copy_back():
        for master, parameter in weights.items():
            parameter.data.copy_(master)

    optimizer = Descent(list(weights), lambda _, master: weights[master].grad)
    return loop_with(device, model, optimizer, lambda _: None, copy_back)


def hook_of_a_stock_optimizer(device):
    model, notes = layers(device), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: [model[0].weight.grad.mul_(notes["loss"]), None][1])
    return loop_with(device, model, optimizer, lambda loss: notes.update(loss=loss))


def state_cleared(device, early=True):
    model = layers(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    clear = [lambda *_: optimizer.state.clear(), lambda *_: None]
    return loop_with(device, model, optimizer, *(clear if early else clear[::-1]))


def state_cleared_afterwards(device):
    return state_cleared(device, early=False)


def under_autocast(device):
    model = layers(device)
    optimizer = Descent(
        model[0].parameters(), lambda _, p: p.grad @ torch.ones(6, 6, device=device) if p.dim() > 1 else 0
    )

    def step(x, y):
        model.zero_grad()
        (loss := functional.cross_entropy(model(x), y)).backward()
        with torch.autocast(device, torch.bfloat16):
            optimizer.step()
        return loss.detach()

    return Loop(device, model, optimizer=optimizer, step=step)


@pytest.mark.parametrize(
    "make",
    [
        *(attribute_of_the_optimizer, kept_until_the_next_step, attribute_that_the_optimizer_takes_away),
        *(inputs_that_hooks_collect, list_that_the_optimizer_empties, flag_that_is_set_only_meanwhile),
        *(changed_in_place_by_the_optimizer, gradients_of_other_parameters, hook_of_a_stock_optimizer),
        *(state_cleared, state_cleared_afterwards, under_autocast),
    ],
)
def test_replayed(device, make):
    assert assert_replays_rightly(make, device, calls=7) == [0, 1, 2]


class Restarting(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.taken, self.restarted = 0, False

    def step(self):
        super().step()
        self.taken += 1
        self.restarted = self.taken % 50 == 0


def test_a_flag_that_the_optimizer_rarely_sets_is_refused():
    def make(device):
        model = layers(device)
        optimizer = Restarting(model.parameters())
        return Loop(
            device, model, optimizer=optimizer, after=lambda: optimizer.restarted and model[0].bias.data.zero_()
        )

    with pytest.raises(RunError, match=r"(?s)reads 'optimizer.restarted' after Restarting.step.*line \d+"):
        train(make, "cpu", 3, schedule="serial")


@pytest.mark.parametrize("reads_afterwards", [False, True])
def test_the_rate_may_be_read_before_a_scheduler_steps_but_not_after(reads_afterwards):
    def make(device):
        model = layers(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)

        def decay():
            model[0].weight.data.mul_(1 - optimizer.param_groups[0]["lr"])

        def in_order():
            decay()
            scheduler.step()

        after = (lambda: (scheduler.step(), decay())) if reads_afterwards else in_order
        return Loop(device, model, optimizer=optimizer, after=after)

    if reads_afterwards:
        with pytest.raises(RunError, match=r"lr' after StepLR.step\(\), which may change it"):
            train(make, "cpu", 3, schedule="serial")
    else:
        assert assert_replays_rightly(make, calls=7, schedule="serial") == [0, 1, 2, 5, 6]


def test_a_hook_before_every_optimizer_runs_once_in_each_step():
    def halve(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.mul_(0.5)

    with register_optimizer_step_pre_hook(halve):
        assert assert_replays_rightly(lambda device: Loop(device, layers(device)), calls=5) == [0, 1, 2]


def test_measuring_leaves_no_store_behind(tmp_path):
    (*_, gain, _), ran, _ = train(
        flag_that_is_set_only_meanwhile,
        "cpu",
        6,
        at_call={4: lambda _, step: step.save_run(tmp_path / "run.json")},
        schedule="serial",
    )
    assert gain == 1.0 and ran == [0, 1, 2]


def swapped_weights(device):
    model = layers(device)
    weight, latent = model[0].weight, model[0].weight.detach().clone()
    rounded = weight.data

    def swap_back():
        weight.data = rounded.copy_(latent.round(decimals=1))

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return loop_with(device, model, optimizer, lambda _: setattr(weight, "data", latent), swap_back)


def new_object(device):
    model = layers(device)
    optimizer = Descent(model.parameters(), lambda self, parameter: parameter.grad * vars(self)["get_loss"]())

    def hand_over(loss):
        optimizer.get_loss = lambda: loss

    return loop_with(device, model, optimizer, hand_over, lambda: delattr(optimizer, "get_loss"))


def second_derivatives(device):
    model = layers(device)

    def direction(self, parameter):
        with torch.enable_grad():
            return torch.autograd.grad(self.penalty, parameter, retain_graph=True, materialize_grads=True)[0].zero_()

    optimizer = Descent([model[0].weight], direction)
    return loop_with(device, model, optimizer, lambda _: setattr(optimizer, "penalty", model[0].weight.square().sum()))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (swapped_weights, r"assigns to the .data of a tensor before SGD.step\(\)"),
        (new_object, "a Python value or a shape given to host call changes"),
        (second_derivatives, r"Descent.step\(\) differentiates through the step"),
    ],
)
def test_refused(make, cause):
    with pytest.raises(RunError, match=rf"(?s){cause}.*line \d+: optimizer.step\(\)"):
        train(make, "cpu", 3, schedule="serial")
