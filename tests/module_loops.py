"""Runs a training loop twice, plainly and with its module accelerated, and compares all that it leaves, bit for bit."""

import torch
from torch import nn

from lanework.engine import accelerate_module, replays_of

STEPS = 10
WIDTH = 8


def mlp(outputs=WIDTH):
    return nn.Sequential(
        nn.Linear(WIDTH, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(16, outputs)
    )


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))


def plain_step(model, x, step):
    model(x).square().mean().backward()


def train(make_model, step=plain_step, device="cpu", *, accelerated, steps=STEPS, zero_grad=True, **options):
    """Return the model, and every tensor that the loop left. `step` may return tensors, which are kept to the end."""
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    if accelerated:
        accelerate_module(model, **{"schedule": "branch-parallel"} | options)
    kept = []
    for number in range(steps):
        if zero_grad:
            optimizer.zero_grad()
        kept.append(step(model, torch.randn(6, WIDTH, device=device), number))
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return model, [model.state_dict(), gradients, kept, torch.rand(2, device=device)]


def assert_same_as_eager(make_model, step=plain_step, device="cpu", *, exact=True, **options):
    """Return the accelerated model's replays."""
    _, expected = train(make_model, step, device, accelerated=False, **options)
    model, actual = train(make_model, step, device, accelerated=True, **options)
    torch.testing.assert_close(actual, expected, **{"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4})
    replays = replays_of(model)
    assert "failed with" not in replays.explain()
    return replays


def replayed_modules(replays):
    """Return the names, below the model's own, of the modules that were replayed."""
    return {report.name.partition(".")[2] for report in replays.reports() if report.replays}
