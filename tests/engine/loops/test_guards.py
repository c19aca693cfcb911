"""Whatever the step reads may change between calls. That must lead to a new recording, and nothing else may."""

import contextvars
import importlib.util
import os
import sys
from collections import UserDict
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune

from tests.loops import Loop, assert_replays_rightly, layers

RECORDED_TWICE = [0, 1, 2, 6, 7, 8]
GAIN = 1.0


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Computed:
    base = 1.0

    @property
    def gain(self):
        return self.base * 2

    def __getitem__(self, index):
        return self.base + index


def config_module():
    module = sys.modules["some_config"] = ModuleType("some_config")
    module.gain = 1.0
    return module


def put(holder, name="gain", value=3.0):
    setattr(holder, name, value)


# How the value is held, how the step reads it, and how the user changes it.
HOLDERS = {
    "deep attribute": (
        lambda: SimpleNamespace(a=SimpleNamespace(b=[{"c": SimpleNamespace(gain=1.0)}])),
        lambda h: h.a.b[0]["c"].gain,
        lambda h: put(h.a.b[0]["c"]),
    ),
    "module": (config_module, lambda h: h.gain, put),
    "class": (lambda: type("Config", (), {"gain": 1.0}), lambda h: h.gain, put),
    "base class": (
        lambda: type("A", (type("B", (), {"gain": 1.0}),), {})(),
        lambda h: h.gain,
        lambda h: put(type(h).__base__),
    ),
    "class, then instance": (lambda: type("Config", (), {"gain": 1.0})(), lambda h: h.gain, put),
    "absent at first": (SimpleNamespace, lambda h: getattr(h, "gain", 1.0), put),
    "computed name": (lambda: SimpleNamespace(w7=1.0), lambda h: getattr(h, f"w{3 + 4}"), lambda h: put(h, "w7")),
    "vars": (lambda: SimpleNamespace(q9=1.0), lambda h: sum(vars(h).values()), lambda h: put(h, "q9")),
    "slot": (Slotted, lambda h: h.gain, put),
    "property": (Computed, lambda h: h.gain, lambda h: put(h, "base")),
    "operator": (Computed, lambda h: h[1], lambda h: put(h, "base")),
    "tuple": (lambda: SimpleNamespace(pair=(1.0, 1.0)), lambda h: h.pair[1], lambda h: put(h, "pair", (1.0, 3.0))),
    "long list": (lambda: [1.0] * 500, lambda h: h[400], lambda h: h.__setitem__(400, 3.0)),
    "new key": (dict, lambda h: h.get("gain", 1.0), lambda h: h.update(gain=3.0)),
    "set": (set, lambda h: 1.0 + ("on" in h), lambda h: h.add("on")),
    "UserDict": (lambda: UserDict(gain=1.0), lambda h: h["gain"], lambda h: h.update(gain=3.0)),
    "array": (lambda: np.ones(3), lambda h: float(h[1]), lambda h: h.fill(3.0)),
    "NumPy scalar": (
        lambda: SimpleNamespace(gain=np.float32(1)),
        lambda h: float(h.gain),
        lambda h: put(h, value=np.float32(3)),
    ),
    "tensor": (
        lambda: SimpleNamespace(gain=torch.ones(())),
        lambda h: h.gain,
        lambda h: put(h, value=torch.tensor(3.0)),
    ),
    "function": (lambda: SimpleNamespace(gain=lambda: 1.0), lambda h: h.gain(), lambda h: put(h, value=lambda: 3.0)),
    "global": (lambda: globals().update(GAIN=1.0), lambda _: GAIN, lambda _: globals().update(GAIN=3.0)),
    "context variable": (lambda: contextvars.ContextVar("gain"), lambda h: h.get(1.0), lambda h: h.set(3.0)),
    "environment": (
        lambda: os.environ.update(GAIN="1"),
        lambda _: float(os.environ["GAIN"]),
        lambda _: os.environ.update(GAIN="3"),
    ),
}


def reading(*holders):
    """Each is (make, read, change, the call before which it changes)."""

    def make(device):
        model, held = layers(device), [one[0]() for one in holders]
        readers = [(one[1], holder) for one, holder in zip(holders, held, strict=True)]

        def loss(x, y):
            return functional.cross_entropy(model(x) / sum(read(holder) for read, holder in readers), y)

        def change_at(number):
            return lambda: [one[2](holder) for one, holder in zip(holders, held, strict=True) if one[3] == number]

        return Loop(device, model, loss, changes={one[3]: change_at(one[3]) for one in holders})

    return make


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ):
        yield
    sys.modules.pop("some_config", None)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_value_that_the_step_reads(holder):
    assert assert_replays_rightly(reading((*HOLDERS[holder], 6)), schedule="serial") == RECORDED_TWICE


@settings(max_examples=12)
@given(st.dictionaries(st.sampled_from(sorted(HOLDERS)), st.integers(1, 13), min_size=1, max_size=4))
def test_any_changes_at_any_calls(changes):
    ran = assert_replays_rightly(
        reading(*((*HOLDERS[name], at) for name, at in changes.items())), calls=18, schedule="serial"
    )
    assert set(changes.values()) <= set(ran) and 17 not in ran


def test_a_value_in_an_installed_package(tmp_path):
    path = tmp_path / "site-packages" / "installed.py"
    path.parent.mkdir()
    path.write_text("OPTIONS = {'gain': 1.0}\ndef gain():\n    return OPTIONS['gain']\n")

    def load():
        spec = importlib.util.spec_from_file_location("installed", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.gain

    holder = load, lambda gain: gain(), lambda gain: gain.__globals__["OPTIONS"].update(gain=3.0), 6
    assert assert_replays_rightly(reading(holder), schedule="serial") == RECORDED_TWICE


def halve(module, inputs, output):
    return output / 2


MODEL_CHANGES = {
    "forward hook added": lambda loop: loop.model[0].register_forward_hook(halve),
    "forward hook removed": lambda loop: loop.model.handle.remove(),
    "gradient hook": lambda loop: loop.model[0].weight.register_hook(lambda gradient: gradient * 0),
    "hook after accumulation": lambda loop: loop.model[0].bias.register_post_accumulate_grad_hook(
        lambda p: [p.grad.neg_(), None][1]
    ),
    "layer appended": lambda loop: loop.model.append(nn.Softplus()),
    "layer replaced": lambda loop: loop.model.__setitem__(1, nn.ReLU()),
    "method replaced": lambda loop: put(loop.model[1], "forward", torch.sin),
    "pruned": lambda loop: prune.l1_unstructured(loop.model[0], "weight", 0.5),
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_a_change_to_the_model(device, change):
    def make(device):
        loop = Loop(device, layers(device))
        loop.model.handle = loop.model[2].register_forward_hook(halve)
        loop.changes[6] = lambda: MODEL_CHANGES[change](loop)
        return loop

    assert assert_replays_rightly(make, device) == RECORDED_TWICE


def test_a_hook_on_every_module():
    handles = []

    def make(device):
        changes = {6: lambda: handles.append(register_module_forward_hook(halve)), 11: lambda: handles.pop().remove()}
        return Loop(device, layers(device), changes=changes)

    assert assert_replays_rightly(make) == RECORDED_TWICE


def test_a_module_that_is_used_through_another_method(device):
    class Average(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight, self.share = nn.Parameter(weight.detach().clone(), requires_grad=False), 0.5

        def follow(self, weight):
            self.weight.lerp_(weight.detach(), self.share)

    def make(device):
        model = layers(device)
        average = Average(model[0].weight)
        changes = {6: lambda: put(average, "share", 0.1)}
        return Loop(
            device, model, after=lambda: average.follow(model[0].weight), changes=changes, watched=average.state_dict
        )

    assert assert_replays_rightly(make, device) == RECORDED_TWICE


@pytest.mark.parametrize(("reads_rate", "ran"), [(True, RECORDED_TWICE), (False, [0, 1, 2])])
def test_the_learning_rate_matters_only_if_the_step_reads_it(reads_rate, ran):
    def make(device):
        model = layers(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def decay():
            optimizer.param_groups[0]["params"][0].data.mul_(1 - optimizer.param_groups[0]["lr"])

        def shrink():
            optimizer.param_groups[0]["params"][0].data.mul_(0.9)

        changes = {6: lambda: optimizer.param_groups[0].update(lr=0.01)}
        return Loop(device, model, after=decay if reads_rate else shrink, optimizer=optimizer, changes=changes)

    assert assert_replays_rightly(make) == ran


def test_what_the_step_does_not_read_or_what_stays_equal_keeps_the_replay():
    def make(device):
        model, config = layers(device), SimpleNamespace(gain=2.0, shape=[1.0], epoch=0)

        def busy():
            config.epoch, config.gain, config.shape, model.note = config.epoch + 1, config.gain + 0, [1.0], object()

        changes = dict.fromkeys(range(9), busy) | {9: lambda: config.shape.insert(0, 2.0)}
        return Loop(
            device, model, lambda x, y: model(x).square().mean() * config.gain * config.shape[0], changes=changes
        )

    assert assert_replays_rightly(make, calls=13) == [0, 1, 2, 9, 10, 11]
