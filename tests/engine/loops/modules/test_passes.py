"""Loops that call a module and its backward pass in all the usual ways. Each must give eager's bits, by replaying."""

import copy
import dataclasses
import inspect
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint

from lanework.engine import InputError, accelerate_module, replays_of
from tests.module_loops import STEPS, WIDTH, assert_same_as_eager, block, mlp, plain_step, replayed_modules, train


class Tied(nn.Module):
    """Uses its argument and its weights several times, so that the order of adding their gradients shows."""

    def __init__(self):
        super().__init__()
        self.layer, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(self.layer(self.layer(x).tanh() * x).sin() + x) * x


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.blocks, self.reentrant = nn.Linear(WIDTH, WIDTH), nn.ModuleList([block(), mlp()]), reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in self.blocks:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@dataclasses.dataclass
class Encoding:
    posterior: torch.distributions.Distribution
    halves: tuple
    extras: dict


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = block(), nn.Parameter(torch.ones(()))

    def forward(self, x):
        self.code = self.net(x)
        mean, spread = self.code.chunk(2, 1)
        extras = {"scale": self.scale, "input": x, "best": mean.argmax(1), "rate": 0.5, "nothing": None}
        return Encoding(torch.distributions.Normal(mean, spread.exp(), validate_args=True), (mean, spread), extras)


def two_views(model, x, step):
    (model(x) * model(x + 1).tanh()).mean().backward()


def accumulates(model, x, step):
    for part in (x, x * 2, x - 1):
        model(part).square().mean().backward()


def accumulates_two_views(model, x, step):
    two_views(model, x, step)
    two_views(model, -x, step)


def unrolled(model, x, step):
    for _ in range(3):
        x = model(x).tanh() + x
    (x.mean() + sum(parameter.square().sum() for parameter in model.parameters()) * 0.01).backward()


def keeps_outputs_and_gradients(model, x, step):
    output = model(x)
    output.sum().backward()
    return output, [parameter.grad for parameter in model.parameters()], next(model.parameters()).grad[0]


def edits_the_output(model, x, step):
    model(x).mul_(3).relu_().mean().backward()


def skips_some_backward_passes(model, x, step):
    kept = model(x)
    model(x * 2)
    plain_step(model, x, step)
    return kept.detach()


def evaluates(model, x, step):
    plain_step(model, x, step)
    with torch.no_grad():
        evaluated = model.eval()(x)
    model.train()
    return evaluated


def toggles_requires_grad(model, x, step):
    plain_step(model, x, step)
    model.requires_grad_(False)
    loss = model(x.requires_grad_()).square().mean()
    loss.backward()
    model.requires_grad_(True)
    return x.grad


def takes_gradients_itself(model, x, step):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(model(x).square().mean(), parameters)
    assert all(parameter.grad is None for parameter in parameters)
    parameters[0].grad = gradients[0] * 2
    return gradients


def double_gradient(parameter):
    parameter.grad.mul_(2)


def hooks_parameters(model, x, step):
    if step == 0:
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model[0].bias.register_post_accumulate_grad_hook(double_gradient)
    x.requires_grad_().register_hook(lambda gradient: gradient * 2)
    plain_step(model, x, step)
    return x.grad


def under_autocast(model, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x).float().square().mean()
    loss.backward()


def draws_between_the_passes(model, x, step):
    output = model(x)
    (output * torch.rand_like(output)).mean().backward()


def varies_the_batch(model, x, step):
    plain_step(model, x[: 3 + step % 3], step)


def refills_its_batch(model, x, step):
    loss = model(x).square().mean()
    model(x + 1).mean().backward()
    loss.backward()


def retains_the_graph_needlessly(model, x, step):
    model(x).square().mean().backward(retain_graph=True)


def uses_the_encoding(model, x, step):
    encoding = model(x)
    assert encoding.extras["scale"] is model.scale and encoding.extras["input"] is x
    assert (encoding.extras["rate"], encoding.extras["nothing"]) == (0.5, None)
    (encoding.posterior.rsample().square().mean() * model.scale + model.code.abs().mean()).backward()
    return encoding.halves, encoding.halves[1].stride(), encoding.extras["best"]


LOOPS = [
    (mlp, plain_step),
    (mlp, two_views),
    (mlp, accumulates),
    (Tied, accumulates_two_views),
    (Tied, unrolled),
    (mlp, keeps_outputs_and_gradients),
    (mlp, edits_the_output),
    (mlp, skips_some_backward_passes),
    (mlp, evaluates),
    (mlp, toggles_requires_grad),
    (mlp, takes_gradients_itself),
    (mlp, hooks_parameters),
    (Tied, under_autocast),
    (mlp, varies_the_batch),
    (mlp, refills_its_batch),
    (mlp, retains_the_graph_needlessly),
    (Encoder, uses_the_encoding),
    (Checkpointed, draws_between_the_passes),
    (Checkpointed, two_views),
    (lambda: Checkpointed(reentrant=True), draws_between_the_passes),
    (lambda: nn.Sequential(spectral_norm(nn.Linear(WIDTH, WIDTH)), block()), two_views),
    (lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), block()), two_views),
]


@pytest.mark.parametrize(("make_model", "step"), LOOPS)
def test_a_loop_gives_eagers_bits_with_its_model_replayed(make_model, step, device):
    replays = assert_same_as_eager(make_model, step, device, steps=20 if step is skips_some_backward_passes else 14)
    assert replayed_modules(replays) == {""}, replays.explain()
    assert replays.replays >= 4, replays.explain()


def test_gradients_that_are_never_cleared_keep_their_identity(device):
    def step(model, x, number):
        before = model[0].weight.grad
        model.zero_grad(set_to_none=number == 6)
        plain_step(model, x, number)
        assert number in (0, 6) or model[0].weight.grad is before

    assert assert_same_as_eager(mlp, step, device, zero_grad=False).replays == STEPS - 5


def penalises_gradients(model, x, step):
    output = model(x.requires_grad_())
    (gradient,) = torch.autograd.grad(output.tanh().sum(), x, create_graph=True)
    (gradient.square().mean() + output.mean()).backward()


def backward_twice(model, x, step):
    output = model(x.requires_grad_())
    output.mean().backward(retain_graph=True)
    output.square().mean().backward()


@pytest.mark.parametrize("step", [penalises_gradients, backward_twice])
def test_several_backward_passes_run_eagerly(step, device):
    replays = assert_same_as_eager(block, step, device)
    assert replays.replays == 0 and replays.reports()[0].graph_breaks


@pytest.mark.parametrize("first_step", [3, 4, 7])
@pytest.mark.parametrize("unusual_step", [penalises_gradients, backward_twice])
def test_an_unusual_backward_pass_is_served_although_it_comes_late(unusual_step, first_step, device):
    def make_model():
        return nn.Sequential(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), mlp())

    def step(model, x, number):
        (unusual_step if number >= first_step else plain_step)(model, x.requires_grad_(), number)
        return x.grad

    assert_same_as_eager(make_model, step, device, exact=unusual_step is backward_twice)


def test_a_gradient_for_another_output_than_the_recorded_one_is_served(device):
    def step(model, x, number):
        model(x).halves[number == 7].square().mean().backward()

    assert assert_same_as_eager(Encoder, step, device).replays == STEPS - 5


def test_a_second_backward_pass_without_retain_graph_raises_as_in_eager(device):
    model, _ = train(mlp, device=device, accelerated=True)
    loss = model(torch.randn(6, WIDTH, device=device)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_failed_speculation_raises_the_modules_own_error(device):
    model, _ = train(Encoder, uses_the_encoding, device, accelerated=True)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        model(torch.full((6, WIDTH), torch.nan, device=device))


def in_one_region(model, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = (model(x).tanh() * model(x + 1).tanh() * model(-x).tanh()).float().mean()
    loss.backward()


def uses_a_weight_again(model, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = nn.functional.linear(model(x), model[0].weight).float().square().mean()
    loss.backward()


def steps_within_the_region(model, x, step):
    with torch.autocast(x.device.type, torch.bfloat16):
        model(x).float().square().mean().backward()
        model[0].weight.data.mul_(0.9)
        model(x + 1).float().square().mean().backward()


@pytest.mark.parametrize(
    ("make_model", "step"),
    [(mlp, in_one_region), (Tied, in_one_region), (Checkpointed, in_one_region), (mlp, uses_a_weight_again)],
)
def test_weights_that_share_a_cached_cast_round_as_in_eager(make_model, step, device):
    replays = assert_same_as_eager(make_model, step, device)
    assert replayed_modules(replays) == {""} and replays.replays >= 4, replays.explain()


def test_casts_that_an_update_has_made_stale_are_used_as_in_eager(device):
    assert "old casts" in assert_same_as_eager(mlp, steps_within_the_region, device).explain()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_module_still_recomputes(reentrant, device):
    def step(model, x, number):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().mean().backward()

    assert assert_same_as_eager(mlp, step, device).replays == 0


def test_parameters_may_be_loaded_replaced_and_moved(device):
    def step(model, x, number):
        if number == 6:
            model.load_state_dict({key: value // 2 for key, value in model.state_dict().items()})
        if number == 7:
            model.cpu().double().float().to(x.device)
        if number == 14:
            model[0].weight = nn.Parameter(model[0].weight.detach() * 2)
        plain_step(model, x, number)

    assert assert_same_as_eager(mlp, step, device, steps=20).replays >= 6


def test_copies_and_pickles_are_plain_modules_of_their_own():
    plain = nn.LSTM(WIDTH, WIDTH)  # Its __getstate__ keeps every attribute.
    model, _ = train(lambda: copy.deepcopy(plain), lambda lstm, x, _: lstm(x)[0].sum().backward(), accelerated=True)
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"lanework" not in saved.getvalue()
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        other.zero_grad()
        other(torch.ones(6, WIDTH))[0].sum().backward()
        assert other.weight_ih_l0.grad is not None
    assert (replays_of(model).replays, replays_of(model).passes) == (STEPS - 5, STEPS)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)


def test_the_optimizer_is_replayed_too_and_detaching_leaves_nothing(device):
    model = mlp().to(device)
    names = [set(vars(module)) for module in model.modules()]
    optimizer = torch.optim.AdamW(model.parameters())
    assert accelerate_module(model, optimizer, schedule="serial") is model
    for _ in range(16):
        optimizer.zero_grad()
        plain_step(model, torch.randn(6, WIDTH, device=device), 0)
        optimizer.step()
    replays = replays_of(model)
    assert replays.optimizers[0].stats.replays >= 5, replays.explain()
    replays.detach()
    assert [set(vars(module)) for module in model.modules()] == names
    assert replays.explain().startswith("Replayed 11 of 16 forward passes")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accelerate_module(torch.relu), "takes a torch.nn.Module"),
        (lambda: accelerate_module(mlp(), "adam"), "torch optimizers"),
        (lambda: accelerate_module(nn.ReLU()), "no parameters"),
        (lambda: accelerate_module(mlp(), schedule="pipelined"), "whole batch"),
        (lambda: replays_of(mlp()), "has no replays"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.gpu
def test_a_transformer_with_padded_batches_of_several_lengths_gives_eagers_bits():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=50, hidden_size=128, num_hidden_layers=2, num_attention_heads=2)

    def step(model, x, number):
        ids = torch.randint(1, 50, (4, 9 + number % 3), device="cuda")
        ids[0, 5:] = 0
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids[:, 0] % 2).loss
        loss.backward()
        return loss.detach()

    replays = assert_same_as_eager(lambda: transformers.BertForSequenceClassification(config), step, "cuda", steps=20)
    assert replayed_modules(replays) == {""} and len(replays.entries) == 3, replays.explain()
