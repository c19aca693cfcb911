"""Steps put together at random from a model, a way to pass the batch, things done on the way, and an optimizer."""

import itertools
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.loops import Loop, assert_replays_rightly, layers

Pair = namedtuple("Pair", "x y")


class Marked(torch.Tensor):
    pass


class LossScaled(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad * self.loss, alpha=group["lr"])


def tagged(x):
    x.gain = 0.5
    return x


def asserted(hidden, state):
    torch._assert_async(hidden.isfinite().all(), "not finite")
    return hidden


def solved(hidden, state):
    return torch.linalg.solve(torch.eye(5) * state.divisor, hidden)


def stored(hidden, state):
    state.hidden = hidden.detach()
    return hidden


def table_changed(hidden, state):
    state.table.mul_(0.95)
    return hidden + state.table.mean()


LAYERS = {
    "dropout": partial(nn.Dropout, 0.2),
    "batch norm": partial(nn.BatchNorm1d, 12),
    "layer norm": partial(nn.LayerNorm, 12),
    "linear": partial(nn.Linear, 12, 12),
}
# What the loop passes as `x`.
TENSORS = {
    "plain": lambda x, state: x,
    "transposed": lambda x, state: x.t().contiguous().t(),
    "subclass": lambda x, state: x.as_subclass(Marked),
    "tagged": lambda x, state: tagged(x),
    "needs a gradient": lambda x, state: x.requires_grad_(),
    "trained": lambda x, state: state.latent,
    "view of state": lambda x, state: state.table[:5],
    "not finite": lambda x, state: x * torch.nan,
}
# How the loop packs the batch, and how the step unpacks it.
CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda batch: batch),
    "dictionary": (lambda x, y: {"x": x, "more": [y]}, lambda batch: (batch["x"], batch["more"].pop())),
    "named tuple": (Pair, lambda batch: (batch.x, batch.y)),
}
# What the step does to its hidden layer.
ACTIONS = {
    "checkpoint": lambda hidden, state: checkpoint(functional.dropout, hidden, 0.1, use_reentrant=False),
    "noise": lambda hidden, state: hidden + 0.1 * torch.randn_like(hidden),
    "list of tensors": lambda hidden, state: hidden * torch.tensor([state.divisor + 1]),
    "branch": lambda hidden, state: hidden if state.divisor > 0 else -hidden,
    "solve": solved,
    "store": stored,
    "change state": table_changed,
}
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.01),
    "RMSprop": partial(torch.optim.RMSprop, lr=0.01),
    "reads the loss": LossScaled,
}


def names(table):
    return st.sampled_from(sorted(table))


@settings(max_examples=10)
@given(
    middle=st.lists(names(LAYERS), max_size=2),
    usual=names(TENSORS.keys() - {"not finite"}),
    unusual=st.dictionaries(st.integers(0, 6), names(TENSORS), max_size=2),
    container=names(CONTAINERS),
    actions=st.lists(names(ACTIONS), max_size=3),
    optimizer_name=names(OPTIMIZERS),
    has_scheduler=st.booleans(),
    singular_at=st.integers(0, 5),
)
def test_any_step(middle, usual, unusual, container, actions, optimizer_name, has_scheduler, singular_at):
    pack, unpack = CONTAINERS[container]
    functions = [ACTIONS[name] for name in actions]

    def make(device):
        model = layers(device, *(LAYERS[name]() for name in middle))
        body, head = model[:-1], model[-1]
        latent = torch.randn(5, 6, requires_grad=True)
        state = SimpleNamespace(latent=latent, table=torch.randn(7, 6), divisor=torch.ones(()), hidden=None)
        optimizer = OPTIMIZERS[optimizer_name]([*model.parameters(), latent])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if has_scheduler else None
        numbers = itertools.count()

        def step(batch):
            x, y = unpack(batch)
            optimizer.zero_grad()
            hidden = body(asserted(x * getattr(x, "gain", 1.0) + 0, state))
            for function in functions:
                hidden = function(hidden, state)
            loss = functional.cross_entropy(head(hidden) + x.mean(), y)
            loss.backward()
            optimizer.loss = loss.detach()
            optimizer.step()
            if scheduler:
                scheduler.step()
            return loss.detach(), isinstance(x, Marked)

        return Loop(
            device,
            model,
            optimizer=optimizer,
            step=step,
            arguments=lambda x, y: [pack(TENSORS[unusual.get(next(numbers), usual)](x, state), y)],
            changes={singular_at: state.divisor.zero_, singular_at + 1: partial(state.divisor.fill_, 1)},
            watched=lambda: (vars(state), optimizer.state_dict()["state"]),
            skips=RuntimeError,
        )

    assert 13 not in assert_replays_rightly(make, calls=14)
