"""A script may change a weight, an argument or an output between the passes. It gets eager's error, or eager's bits."""

import pytest
import torch
from torch import nn

from lanework.engine.capture.passes.recomputation import RepeatableForward
from tests.module_loops import WIDTH, assert_same_as_eager, plain_step, train

RECORDED, REPLAYED = 3, 7  # Steps.


class Net(nn.Module):
    """Autograd saves its argument, its output, `scale`, `mask` and the second weight, but not `shift` or a bias."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("mask", torch.rand(WIDTH))

    def forward(self, x, shift):
        hidden = self.second((self.first(x) + shift).tanh() * self.scale * self.mask)
        return hidden.sigmoid(), hidden + 1


def call(model, x):
    tensors = {"x": x, "shift": x.cos(), **model.state_dict(keep_vars=True)}
    tensors["saved output"], tensors["other output"] = model(x, tensors["shift"])
    return tensors


def loss_of(tensors):
    return (tensors["saved output"] + tensors["other output"]).square().mean()


def raises(model, backward):
    """Return whether autograd refused a changed tensor. The gradients from before its error are dropped."""
    try:
        backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        model.zero_grad()
        return True
    return False


def in_place(tensor):
    tensor.detach().mul_(0.5)


def through_data(tensor):
    tensor.data.mul_(0.5)


def replacing_data(tensor):
    tensor.data = tensor.data * 0.5


@pytest.mark.parametrize("first_step", [RECORDED, REPLAYED])
@pytest.mark.parametrize(
    ("edit", "name", "is_error"),
    [
        *((in_place, name, True) for name in ("second.weight", "mask", "x", "saved output")),
        *((in_place, name, False) for name in ("first.bias", "shift", "other output")),
        *((through_data, name, False) for name in ("scale", "x", "saved output")),
        *((replacing_data, name, False) for name in ("scale", "second.weight", "x")),
    ],
)
def test_an_edit_between_the_passes_has_eagers_effect(edit, name, is_error, first_step, device):
    def step(model, x, number):
        tensors = call(model, x)
        if number >= first_step:
            edit(tensors[name])
        assert raises(model, loss_of(tensors).backward) is (is_error and number >= first_step)

    replays = assert_same_as_eager(Net, step, device, steps=first_step + 2, schedule="serial")
    assert replays.replays >= 3 or first_step == RECORDED


@pytest.mark.parametrize("first_step", [RECORDED, REPLAYED])
def test_an_edit_is_no_error_if_the_backward_pass_stops_short_of_it(first_step, device):
    def step(model, x, number):
        loss = loss_of(call(model, x))
        if number < first_step:
            return loss.backward()
        in_place(x)
        if number == first_step:
            return torch.autograd.grad(loss, model.scale)
        assert raises(model, loss.backward)
        return None

    assert_same_as_eager(Net, step, device, steps=first_step + 2)


def test_a_later_call_that_changes_a_saved_buffer_is_an_error(device):
    class Decaying(Net):
        def forward(self, x, shift):
            self.mask.mul_(0.9)
            return super().forward(x, shift)

    def step(model, x, number):
        losses = [loss_of(call(model, x)) for _ in range(1 + (number == REPLAYED))]
        assert raises(model, losses[0].backward) is (number == REPLAYED)

    assert assert_same_as_eager(Decaying, step, device).replays == 6


@pytest.mark.parametrize(("name", "is_error"), [("second.weight", True), ("first.bias", False)])
def test_an_update_between_two_backward_passes_has_eagers_effect(name, is_error, device):
    def step(model, x, number):
        tensors = call(model, x)
        if number == REPLAYED:
            loss_of(tensors).backward(retain_graph=True)
            in_place(tensors[name])
        assert raises(model, loss_of(tensors).backward) is (is_error and number == REPLAYED)

    assert assert_same_as_eager(Net, step, device).replays == 3


def test_a_harmless_edit_costs_one_real_call_at_most(monkeypatch):
    repeats = []
    repeat = RepeatableForward.repeat
    monkeypatch.setattr(RepeatableForward, "repeat", lambda self: repeats.append(1) or repeat(self))
    for first_step, expected in ((0, 0), (REPLAYED, 1)):

        def step(model, x, number, first_step=first_step):
            (model(x).relu_() if number >= first_step else model(x).relu()).square().mean().backward()

        assert assert_same_as_eager(lambda: nn.Linear(WIDTH, WIDTH), step).replays == 5
        assert len(repeats) == expected


@pytest.mark.parametrize("edit", [in_place, through_data])
def test_a_forward_pass_is_never_repeated_with_other_weights(edit, device):
    model, _ = train(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), plain_step, device, accelerated=True)
    output = model(torch.randn(6, WIDTH, device=device))
    edit(model[0].bias)
    with pytest.raises(RuntimeError, match="need a weight as it was"):
        torch.autograd.grad(output.sum(), model[0].weight, create_graph=True)


def test_a_module_that_edits_its_argument_through_data_edits_the_callers(device):
    class Clamping(nn.Linear):
        def forward(self, x):
            x.data.clamp_(-0.3, 0.3)
            return super().forward(x)

    assert_same_as_eager(lambda: Clamping(WIDTH, WIDTH), lambda *args: plain_step(*args) or args[1], device)
