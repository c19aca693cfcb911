"""State that is not in an ordinary attribute. Each kind is either guarded or a graph break, and is never assumed."""

import array
import contextvars
import ctypes
import datetime
import enum
import functools
import importlib
import io
import itertools
import logging
import os
import queue
import random
import sqlite3
import sys
import threading
import time
import weakref
from collections import OrderedDict
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lanework.engine import RunError
from lanework.engine.capture.guards.builder import build_guards
from lanework.engine.capture.guards.code_tracer import CodeTracer
from tests.loops import Loop, assert_replays_rightly, layers, train

RECORDED_TWICE = [0, 1, 2, 6, 7, 8]
GAIN = 1.0
KEPT_ALIVE = []


class Settings:
    def __init__(self):
        self.gain = 1.0

    def read(self):
        return 1.0


class OtherSettings(Settings):
    def read(self):
        return 3.0


class Prefixed:
    def __init__(self):
        self._zeta = 1.0

    def __getattr__(self, name):
        return object.__getattribute__(self, "_" + name)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return x * self.gain


def put(holder, name="gain", value=3.0):
    setattr(holder, name, value)


def set_first(holder):
    holder[0] = 3


def with_gain(holder):
    holder.gain = 1.0
    return holder


def kept(value):
    KEPT_ALIVE[:] = [value]
    return value


def cached(maxsize):
    function = functools.lru_cache(maxsize)(lambda _: Settings())
    function("a"), function("b")
    return function


def with_defaults():
    return lambda gain=1.0, *, bias=0.0: gain + bias


def package():
    for name in ("parcel", "parcel.knobs", "parcel.reader"):
        sys.modules[name] = with_gain(ModuleType(name))
    reader = vars(sys.modules["parcel.reader"]) | {"__package__": "parcel"}
    exec("def read():\n    from .knobs import gain\n    return gain", reader)
    return reader["read"]


def change_knobs(_):
    sys.modules["parcel.knobs"].gain = 3.0


# How the value is held, how the step reads it, and how the user changes it.
GUARDED = {
    "weak proxy": (lambda: weakref.proxy(kept(Settings())), lambda h: h.gain, put),
    "weak reference": (lambda: weakref.ref(kept(Settings())), lambda h: h() is None, lambda _: KEPT_ALIVE.clear()),
    "thread-local": (lambda: with_gain(threading.local()), lambda h: h.gain, put),
    "unbounded cache": (lambda: cached(None), lambda h: h("a").gain, lambda h: put(h("a"))),
    "bounded cache": (lambda: cached(4), lambda h: h("a").gain, lambda h: put(h("a"))),
    "cleared cache": (lambda: cached(4), lambda h: h("a").gain, lambda h: h.cache_clear()),
    "globals()": (lambda: globals().update(GAIN=1), lambda _: globals()["GAIN"], lambda _: globals().update(GAIN=3)),
    "relative import": (package, lambda read: read(), change_knobs),
    "sys.modules": (package, lambda _: sys.modules["parcel.knobs"].gain, change_knobs),
    "import_module": (package, lambda _: importlib.import_module("parcel.knobs").gain, change_knobs),
    "code": (with_defaults, lambda h: h(), lambda h: put(h, "__code__", (lambda a, *, bias: 3.0).__code__)),
    "default": (with_defaults, lambda h: h(), lambda h: put(h, "__defaults__", (3.0,))),
    "keyword default": (with_defaults, lambda h: h(), lambda h: h.__kwdefaults__.update(bias=1.0)),
    "class": (Settings, lambda h: h.read(), lambda h: put(h, "__class__", OtherSettings)),
    "__dict__": (Settings, lambda h: h.gain, lambda h: put(h, "__dict__", {"gain": 3.0})),
    "metaclass": (lambda: type("M", (type,), {"gain": 1})("C", (), {}), lambda h: h.gain, lambda h: put(type(h))),
    "__getattr__": (Prefixed, lambda h: h.zeta, lambda h: put(h, "_zeta")),
    "hasattr": (SimpleNamespace, lambda h: hasattr(h, f"w{3 + 4}"), lambda h: put(h, "w7")),
    "traded attribute": (Settings, lambda h: hasattr(h, "late"), lambda h: put(h, "late", vars(h).popitem())),
    "enum member": (lambda: with_gain(enum.Enum("Phase", "EARLY", module=__name__).EARLY), lambda h: h.gain, put),
    "order of keys": (lambda: OrderedDict(a=1, b=3), lambda h: next(iter(h.values())), lambda h: h.move_to_end("a")),
    "mappingproxy": (lambda: MappingProxyType(kept({0: 1})), lambda h: h[0], lambda _: set_first(KEPT_ALIVE[0])),
    "context default": (
        lambda: contextvars.ContextVar("c", default=[1]),  # noqa: B039
        lambda h: h.get()[0],
        lambda h: set_first(h.get()),
    ),
    "long list": (lambda: [1] * 25_000, lambda h: h[0], set_first),
    "long dictionary": (lambda: dict.fromkeys(range(25_000), 1), lambda h: h[0], set_first),
    "large array": (lambda: np.ones(700_000), lambda h: h[0], set_first),
    "array of objects": (lambda: np.array([Settings()]), lambda h: h[0].gain, lambda h: put(h[0])),
    "array.array": (lambda: array.array("i", [1]), lambda h: h[0], set_first),
    "bytearray": (lambda: bytearray(1), lambda h: h[0], set_first),
    "ctypes value": (ctypes.c_double, lambda h: h.value, lambda h: put(h, "value")),
    "pandas": (lambda: pd.Series([1.0]), lambda h: h.mean(), set_first),
    "tensor's attribute": (lambda: torch.ones(1), lambda h: getattr(h, "gain", 1.0), put),
    "tensor's shape": (lambda: torch.ones(4), lambda h: h.sum(), lambda h: put(h, "data", h.data[:2])),
    "tensor's strides": (lambda: torch.ones(2, 2), lambda h: h[0, 1], lambda h: put(h, "data", h.data.t())),
    "log level": (lambda: logging.Logger("steps", 20), lambda h: h.debug("step"), lambda h: h.setLevel(10)),
    "TorchScript": (lambda: torch.jit.script(Tempered()), lambda h: h(torch.ones(1)), put),
    "TorchScript's mode": (
        lambda: torch.jit.script(nn.Sequential(nn.Dropout())),
        lambda h: h(torch.ones(1)),
        nn.Module.eval,
    ),
}


@pytest.fixture(autouse=True)
def no_package_left():
    yield
    for name in ("parcel", "parcel.knobs", "parcel.reader"):
        sys.modules.pop(name, None)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", GUARDED)
def test_a_change_fails_a_guard(kind):
    make, read, change = GUARDED[kind]
    holder, tracer = make(), CodeTracer()

    def step():
        return read(holder)

    with tracer.watching():
        step()
    guards = build_guards(tracer, {"step": step}, torch.device("cpu"), [])
    step()
    assert guards.hold() and not guards.unguarded and not tracer.outside_calls
    change(holder)
    assert not guards.hold()


def test_a_bare_vars_still_sees_its_caller():
    marker = object()
    with CodeTracer().watching():
        assert vars()["marker"] is marker


def scaled_by(read, **changes):
    def make(device):
        model = layers(device)
        return Loop(device, model, lambda x, y: functional.cross_entropy(model(x) * (2 - bool(read())), y), **changes)

    return make


def logger_with_a_file():
    logger = logging.Logger("steps")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return logger


@pytest.mark.parametrize(
    ("make", "use", "cause"),
    [
        (list, lambda _: time.monotonic(), r"calls time.monotonic\(\)"),
        (list, lambda _: datetime.datetime.now(), r"calls datetime.now\(\)"),
        (list, lambda _: np.datetime64("now"), "reads the clock"),
        (list, lambda _: os.urandom(1), r"calls os.urandom\(\)"),
        (list, lambda _: np.random.RandomState().rand(), "that the system seeds"),
        (lambda: None, lambda seed: np.random.RandomState(seed).rand(), "that the system seeds"),
        (lambda: Path(__file__), lambda path: path.exists(), r"calls os.*\(\)"),
        (io.BytesIO, lambda file: torch.save({}, file), "outside the step"),
        (io.StringIO, lambda file: print("step", file=file), "changes 'held'"),
        (lambda: io.StringIO("line\n" * 9), lambda file: next(file), "changes 'held'"),
        (queue.SimpleQueue, lambda items: items.put(1), r"calls SimpleQueue.put\(\)"),
        (logger_with_a_file, lambda logger: logger.warning("step"), "logs to more than the console"),
        (lambda: itertools.cycle([1, 1, 1, 1, 0]), lambda turns: next(turns), "changes 'held'"),
        (lambda: enumerate(map(abs, range(9))), lambda turns: next(turns), "changes 'held'"),
        (lambda: iter(time.time, None), lambda ticks: next(ticks), "changes 'held'"),
        (lambda: functools.partial(time.time), lambda clock: clock(), "uses 'held', a partial of time"),
        (lambda: sqlite3.connect(":memory:"), lambda database: database.total_changes, "uses 'held', a Connection"),
        (lambda: np.zeros(10_000_000), lambda table: table[0], "uses 'held', whose 76 MiB"),
    ],
)
def test_what_cannot_be_guarded_is_refused_with_its_line(make, use, cause):
    held = make()
    with pytest.raises(RunError, match=cause) as refusal:
        train(scaled_by(lambda: use(held)), "cpu", 3, schedule="serial")
    assert [line.path for line in refusal.value.graph_breaks[0].lines] == [__file__]


def test_pure_calls_and_state_that_the_step_leaves_alone_are_no_graph_break(capsys):
    state = {"seed": 3, "turns": itertools.cycle([1, 2]), "file": io.StringIO(), "queue": queue.SimpleQueue()}
    lock = threading.Lock()

    def read():
        with lock:
            print("step", flush=True)
            return np.random.RandomState(7).rand() + random.Random(state["seed"]).random() + len(deepcopy([1]))

    make = scaled_by(read, changes={5: lambda: (next(state["turns"]), state["file"].write("epoch"))})
    assert assert_replays_rightly(make, calls=7, schedule="serial") == [0, 1, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (functional, "linear"),
        (functional, "cross_entropy"),
        (torch, "tanh"),
        (nn.Linear, "forward"),
        (torch.Tensor, "__mul__"),
    ],
)
def test_a_patch_to_pytorch(monkeypatch, owner, name):
    original = getattr(owner, name)

    def make(device):
        monkeypatch.undo()
        changes = {6: lambda: monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) / 2)}
        return scaled_by(list, changes=changes)(device)

    assert assert_replays_rightly(make, calls=10, schedule="serial") == RECORDED_TWICE


class HalvedLinear(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 2 if function is functional.linear else result


def coarse_activations():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.round() if t.is_floating_point() else t, lambda t: t)


@pytest.mark.parametrize(
    ("mode", "ran"),
    [
        (HalvedLinear, RECORDED_TWICE),
        (coarse_activations, RECORDED_TWICE),
        (lambda: torch.autograd.set_detect_anomaly(True), RECORDED_TWICE),
        (lambda: FlopCounterMode(display=False), [*RECORDED_TWICE, 9]),
    ],
)
def test_a_mode_that_begins_later(mode, ran):
    with ExitStack() as stack:
        changes = {6: lambda: stack.enter_context(mode()), 10: stack.close}
        assert assert_replays_rightly(scaled_by(list, changes=changes), calls=11, schedule="serial") == ran


def test_a_setting_that_is_read_after_load_state_dict():
    def make(device):
        model = layers(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        changes = {
            4: lambda: optimizer.load_state_dict(deepcopy(optimizer.state_dict())),
            6: lambda: optimizer.param_groups[0].update(lr=0.01),
        }

        def decay():
            model[0].weight.data.mul_(1 - optimizer.param_groups[0]["lr"])

        return Loop(device, model, after=decay, optimizer=optimizer, changes=changes)

    assert assert_replays_rightly(make, calls=10, schedule="serial") == RECORDED_TWICE


def test_tensors_stored_under_parameters_as_keys():
    def make(device):
        model, norms = layers(device), {}

        def note_norms():
            for parameter in model.parameters():
                norms[parameter] = parameter.grad.norm()

        return Loop(device, model, after=note_norms, watched=lambda: list(norms.values()))

    assert assert_replays_rightly(make, calls=5, schedule="serial") == [0, 1, 2]


def test_namespaces_that_are_only_compared_are_guarded():
    def make(device):
        model, current, initial = layers(device), SimpleNamespace(unnamed=1), SimpleNamespace(unnamed=1)
        return Loop(
            device,
            model,
            lambda x, y: functional.cross_entropy(model(x) * (1.0 if current == initial else 3.0), y),
            changes={6: lambda: setattr(current, "unnamed", 2)},
        )

    assert 11 not in assert_replays_rightly(make, "cpu", calls=12)


def _weighted_by_first(x: torch.Tensor) -> torch.Tensor:
    values: list[float] = x[0].tolist()
    return x * values[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_that_lists_a_tensors_values_is_refused():
    def make(device):
        model, scripted = layers(device), torch.jit.script(_weighted_by_first)
        return Loop(device, model, lambda x, y: functional.cross_entropy(model(scripted(x)), y))

    with pytest.raises(RunError, match="tolist"):
        train(make, "cpu", 6, schedule="serial")
