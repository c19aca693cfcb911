import os
from contextlib import closing
from multiprocessing.synchronize import Semaphore

import psutil
import pytest
import torch

from lanework.engine import RunError
from lanework.engine.runtime.processes import ProcessExecutor
from lanework.engine.runtime.threads import ThreadExecutor
from tests.training import compile_for, make_trainer, two_branches


@pytest.fixture
def compiled():
    trainer, settings = make_trainer(two_branches(), "cpu", workers=3)
    return compile_for(trainer, "batch-parallel", settings)


def test_a_lane_is_a_process_and_closing_ends_them(compiled):
    before = set(psutil.Process().children())
    with compiled.start() as executor:
        executor.step()
        assert isinstance(executor, ProcessExecutor) and len(set(psutil.Process().children()) - before) == 2
        assert all(end > start > 0 for start, end in executor.spans_ns)
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), 9), "killed")]
)
def test_a_lane_that_fails_ends_the_step_with_its_cause(compiled, fault, cause):
    executor = compiled.start(lambda launch: launch.lane == 2 and fault())
    with closing(executor), pytest.raises(RunError, match=f"lane 2 ended.*{cause}"):
        executor.step()


def test_without_shared_memory_the_lanes_are_threads(compiled, monkeypatch):
    def full(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(torch.UntypedStorage, "share_memory_", full)
    with compiled.start() as executor:
        assert isinstance(executor, ThreadExecutor)


def test_no_lane_waits_with_a_timeout_which_macos_would_poll(compiled, monkeypatch):
    make = Semaphore._make_methods

    def without_timeouts(semaphore):
        make(semaphore)
        acquire = semaphore.acquire
        semaphore.acquire = lambda: acquire()

    monkeypatch.setattr(Semaphore, "_make_methods", without_timeouts)
    with compiled.start() as executor:
        executor.step()
        assert isinstance(executor, ProcessExecutor) and executor.outputs


def test_lanes_end_when_their_parent_has_gone(compiled, monkeypatch):
    monkeypatch.setattr(os, "getppid", lambda: 1)
    before = set(psutil.Process().children())
    with closing(compiled.start()) as executor:
        assert not psutil.wait_procs(set(psutil.Process().children()) - before, timeout=10)[1]
        with pytest.raises(RunError, match="ended"):
            executor.step()
