"""The zoo's pool. Its jobs are forked here, since starting Python anew would take a second each."""

import math
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from lanework.workbench.bench.zoo import process_pool
from lanework.workbench.bench.zoo.process_pool import PoolJob, PoolLimits, ProcessPool

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setattr(process_pool, "_START_METHOD", "fork")
    monkeypatch.setattr(process_pool, "_POLL_S", 0.01)


def run(functions, memory_gib=None, **limits):
    """Return how each job ended, in the order in which they were given."""
    pool = ProcessPool(PoolLimits(**{"processes": 8, "memory_gib": 8} | limits))
    jobs = [PoolJob(*pair) for pair in zip(functions, memory_gib or [1] * len(functions), strict=True)]
    for job in jobs:
        pool.submit(job)
    ended = []
    pool.run(ended.append)
    return sorted(ended, key=lambda item: jobs.index(item.job))


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


def test_a_turn_suspends_the_other_jobs_with_their_children_and_their_clocks(tmp_path):
    def bystander(turns):
        child = subprocess.Popen(["sleep", "60"])
        started = time.perf_counter(), turns.clock_s()
        (tmp_path / "pids.tmp").write_text(f"{os.getpid()} {child.pid}")
        (tmp_path / "pids.tmp").rename(tmp_path / "pids")
        wait_for(tmp_path / "done")
        return (time.perf_counter() - started[0]) - (turns.clock_s() - started[1]), child.pid

    def timed(turns):
        wait_for(tmp_path / "pids")
        turns.share(False)
        time.sleep(0.2)
        statuses = [psutil.Process(int(pid)).status() for pid in (tmp_path / "pids").read_text().split()]
        (tmp_path / "done").touch()
        turns.share(True)
        return statuses

    (suspended_s, child), statuses = (ended.outcome for ended in run([bystander, timed]))
    assert statuses == [psutil.STATUS_STOPPED] * 2
    assert suspended_s >= 0.2
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("gpu_only", [True, False])
def test_host_only_work_goes_on_in_a_turn_for_the_gpu_but_cannot_end_in_it(tmp_path, gpu_only):
    def compiler(turns):
        turns.set_host_only(True)
        (tmp_path / "compiling").touch()
        wait_for(tmp_path / "turn")
        (tmp_path / "compiled").touch()
        turns.set_host_only(False)
        (tmp_path / "on GPU").touch()
        return True

    def searcher(turns):
        wait_for(tmp_path / "compiling")
        turns.share(False, gpu_only=gpu_only)
        time.sleep(0.05)  # A signal takes a moment to arrive.
        (tmp_path / "turn").touch()
        if gpu_only:
            wait_for(tmp_path / "compiled")
        time.sleep(0.1)
        seen = [(tmp_path / name).exists() for name in ("compiled", "on GPU")]
        turns.share(True)
        return seen

    assert [ended.outcome for ended in run([compiler, searcher])] == [True, [gpu_only, False]]


def test_a_job_that_dies_or_hangs_in_its_turn_takes_no_other_with_it():
    def in_turn(action, turns):
        turns.share(False)
        os.write(2, b"last words")
        return action()

    actions = [
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: os._exit(3),
        lambda: time.sleep(60),
        lambda: "fine",
    ]
    killed, exited, hung, fine = (ended.outcome for ended in run([partial(in_turn, a) for a in actions], turn_s=1))
    assert "SIGKILL" in killed.cause and "last words" in killed.log_tail
    assert "status 3" in exited.cause
    assert "kept the device to itself" in hung.cause
    assert fine == "fine"


def test_a_job_that_hangs_while_it_shares_is_stopped():
    (ended,) = run([lambda turns: time.sleep(60)], job_s=0.1)
    assert "had not ended" in ended.outcome.cause


@pytest.mark.parametrize(
    ("memory_gib", "processes", "neighbours"), [([4, 4, math.inf], 8, [1, 1, 0]), ([6, 6, 1], 1, [0, 0, 0])]
)
def test_jobs_run_together_only_if_they_fit(memory_gib, processes, neighbours):
    ended = run([lambda turns: "fine" for _ in memory_gib], memory_gib, processes=processes)
    assert [item.most_neighbours for item in ended] == neighbours


def test_cancelling_leaves_no_process_behind():
    def cancel(ended):
        raise KeyboardInterrupt

    before = set(psutil.Process().children())
    pool = ProcessPool(PoolLimits(processes=2, memory_gib=2))
    pool.submit(PoolJob(lambda turns: time.sleep(60), 1))
    pool.submit(PoolJob(lambda turns: "fine", 1))
    with pytest.raises(KeyboardInterrupt):
        pool.run(cancel)
    assert set(psutil.Process().children()) <= before
