"""Recording and tracing must neither see nor disturb other threads. The threads take turns, so no test needs luck."""

import builtins
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lanework.engine.capture.guards.builder import build_guards
from lanework.engine.capture.guards.code_tracer import CodeTracer
from lanework.engine.capture.recorder import record_once, recording
from lanework.engine.device.torch_private import global_hooks, has_step_hooks, optimizer_step_hooks

CPU = torch.device("cpu")
TIMEOUT_S = 60


@pytest.fixture
def worker():
    with ThreadPoolExecutor(1) as pool:
        yield pool


class Gate:
    """Holds a worker inside some call until the test lets it go."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def hold(self, *_):
        self.reached.set()
        self.opened.wait(TIMEOUT_S)


def new_optimizer():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)


def held_in_an_optimizer_step(gate):
    new_optimizer().step(gate.hold)


def held_in_a_garbage_collection(gate):
    class Cycle:
        def __del__(self):
            gate.hold()

    cycle = Cycle()
    cycle.itself = cycle
    del cycle
    gc.collect(0)


def held_in_getattr(gate):
    class Name(str):
        """Both looking a name up and adding it to a set ask for its hash."""

        def __hash__(self):
            gate.hold()
            return 0

    getattr(gate, Name("only_the_worker_asks"), None)


@pytest.mark.parametrize("other_work", [held_in_an_optimizer_step, held_in_a_garbage_collection, held_in_getattr])
def test_no_guard_is_missed_while_another_thread_is_busy(worker, other_work):
    config, gate, tracer = SimpleNamespace(scale_1=2.0), Gate(), CodeTracer()

    def step(number=1):
        return getattr(config, f"scale_{number}")

    with tracer.watching():
        other = worker.submit(other_work, gate)
        assert gate.reached.wait(TIMEOUT_S)
        step()
        gate.opened.set()
        other.result()
    guards = build_guards(tracer, {"step": step}, CPU, [], skip=[gate, other, worker])
    assert "only_the_worker_asks" not in tracer.names()
    config.scale_1 = 3.0
    assert "config.scale_1" in [guard.label for guard in guards.changed()]


def test_a_finalizer_on_the_traced_thread_is_no_part_of_the_step():
    gate, tracer = Gate(), CodeTracer()
    gate.opened.set()
    with tracer.watching():
        held_in_a_garbage_collection(gate)
    assert gate.reached.is_set() and Gate.hold.__code__ not in tracer.scopes


def test_another_thread_does_not_change_the_origins(worker):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    batch, gate = torch.ones(1, 2), Gate()

    def other_work():
        model(batch)
        held_in_an_optimizer_step(gate)

    def step(disturbed):
        if disturbed:
            other = worker.submit(other_work)
            assert gate.reached.wait(TIMEOUT_S)
        model(batch)
        if disturbed:
            gate.opened.set()
            other.result()
        return {}

    def origins(disturbed):
        return [op.origin for op in record_once(lambda: step(disturbed), model, [batch]).tape.operations]

    assert origins(disturbed=True) == origins(disturbed=False) != []


def test_another_threads_hooks_do_not_count_as_the_users(worker):
    """Otherwise a replay would miss its cache for as long as another thread records."""
    with recording(nn.Identity(), [], CPU):
        assert not any(worker.submit(global_hooks).result())
        assert not worker.submit(lambda: has_step_hooks(new_optimizer())).result()


def test_hooks_can_be_added_while_another_thread_is_running_them(worker):
    gate = Gate()

    def step_with_hooks():
        with optimizer_step_hooks(gate.hold, gate.hold), optimizer_step_hooks(gate.hold, gate.hold):
            new_optimizer().step()
        return "stepped"

    other = worker.submit(step_with_hooks)
    assert gate.reached.wait(TIMEOUT_S)
    with optimizer_step_hooks(print, print):
        gate.opened.set()
        assert other.result() == "stepped"


def test_overlapping_recordings_leave_nothing_behind(worker):
    def process_state():
        return builtins.getattr, builtins.vars, list(gc.callbacks), list(warnings.filters), global_hooks()

    def is_compiled():
        graphs = []
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
        return bool(graphs)

    assert is_compiled()
    before, worker_stack = process_state(), ExitStack()
    with recording(nn.Identity(), [], CPU, code=CodeTracer()):
        worker.submit(worker_stack.enter_context, recording(nn.Identity(), [], CPU, code=CodeTracer())).result()
    worker.submit(worker_stack.close).result()
    assert process_state() == before
    assert not has_step_hooks(new_optimizer())
    assert is_compiled() and worker.submit(is_compiled).result()
