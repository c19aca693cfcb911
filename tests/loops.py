"""Training loops as users write them, run plainly and through `accelerate`."""

import random
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lanework.engine import LaneworkError, accelerate


@dataclass
class Loop:
    """A test changes what it needs. `changes` maps a call's number to what happens just before it."""

    device: str
    model: nn.Module
    loss: Any = None
    after: Any = None
    arguments: Any = None
    changes: dict = field(default_factory=dict)
    watched: Any = list  # Returns further tensors to compare at the end.
    optimizer: Any = None
    step: Any = None
    skips: Any = ()  # The errors after which the loop goes on with the next batch.


def layers(device, *middle):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 3)).to(device)


def step_of(loop):
    loop.optimizer = optimizer = loop.optimizer or torch.optim.SGD(loop.model.parameters(), 0.1, 0.9)
    model, after = loop.model, loop.after
    loss_of = loop.loss or (lambda x, y: functional.cross_entropy(model(x), y))

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        if after:
            after()
        return loss.detach()

    return loop.step or step


def train(make, device, calls, at_call=None, **options):
    """Return every result and the final state, the numbers of the calls that really ran, and the step.

    `at_call` is like a loop's `changes`, but each is given the loop and the step.
    """
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    loop, data, results, ran = make(device), torch.Generator().manual_seed(1), [], []
    plain = step_of(loop)
    step = accelerate(plain, optimizer=loop.optimizer, **options) if options else plain

    def notice(frame, event, _):
        if event == "call" and frame.f_code is plain.__code__:
            ran.append(len(results))

    for number in range(calls):
        loop.changes.get(number, lambda: None)()
        (at_call or {}).get(number, lambda *_: None)(loop, step)
        x = torch.randn(5, 6, generator=data).to(device)
        arguments = loop.arguments(x, x[:, :3].argmax(1)) if loop.arguments else (x, x[:, :3].argmax(1))
        sys.setprofile(notice)
        try:
            results.append(step(*arguments))
        except loop.skips as error:
            assert not isinstance(error, LaneworkError), error
            results.append(torch.tensor(list(f"{type(error)} {str(error).splitlines()[0]}".encode())))
        finally:
            sys.setprofile(None)
    return (results, loop.model.state_dict(), loop.watched(), torch.rand(2, device=device)), ran, step


def assert_replays_rightly(make, device="cpu", calls=12, **options):
    """Return the numbers of the calls that were not replayed."""
    expected, *_ = train(make, device, calls)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step runs as it is")
        actual, ran, _ = train(make, device, calls, **{"schedule": "branch-parallel", "lanes": 2} | options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return ran
