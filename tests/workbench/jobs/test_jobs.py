"""Each fault gives a message, keeps what had finished, leaves no process, and spoils no later run."""

import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from lanework.engine import Settings
from lanework.engine.runs import folders
from lanework.workbench import store
from lanework.workbench.jobs.job import Job, start_worker
from lanework.workbench.jobs.messages import Limits, RunRequest
from lanework.workbench.jobs.processes import lower_priority
from tests.waiting import until

# Once the first schedule has been saved, reading a sample triggers the fault.
FILE = """import os, pathlib, resource, signal, subprocess, sys, time, torch
from torch import nn
from lanework.engine import Workload

HERE = pathlib.Path(__file__).parent

class Data:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        token = 1
        if any((HERE / "home").glob("runs/[!.]*")):
            FAULT
        return torch.tensor([token]), 0

def net():
    print("this must not reach the worker's channel")
    return Workload(nn.Sequential(nn.Embedding(3, 2), nn.Flatten()), data=Data())
"""
HANG = (
    "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(300)']);"
    "(HERE / 'draft').write_text(f'{os.getpid()} {child.pid}'); (HERE / 'draft').rename(HERE / 'pids'); time.sleep(300)"
)


def network(tmp_path, fault):
    (tmp_path / "net.py").write_text(FILE.replace("FAULT", fault))
    return f"{tmp_path / 'net.py'}:net"


def start(name, device="cpu", limits=None, worker=None):
    settings = Settings.parse(network=name, schedules=("eager",), batch=2, steps=2, device=device, profile=False)
    return Job([RunRequest(settings=settings, path=folders.new_run_path(name))], limits, worker=worker)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def assert_kept_eager(status):
    (entry,) = store.saved_entries()
    run = entry.load()
    assert (run.status, [result.schedule for result in run.results]) == (status, ["eager"])
    assert list(folders.runs_folder().iterdir()) == [entry.path]
    return run


def test_a_killed_worker_and_then_a_successful_run(tmp_path):
    status = start(network(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")).wait(120)
    assert status.exit_status == 1 and "SIGKILL" in status.message
    assert assert_kept_eager("failed").error == status.message
    assert start(network(tmp_path, "pass"), worker=start_worker(preload=True)).wait(120).state == "complete"
    assert len(store.saved_entries()) == 2


@pytest.mark.gpu
def test_a_cuda_fault_and_then_a_successful_run(tmp_path):
    status = start(network(tmp_path, "token = 99"), "cuda").wait(120)
    assert status.exit_status == 1 and "The GPU faulted" in status.message
    assert_kept_eager("failed")
    assert start(network(tmp_path, "pass"), "cuda").wait(120).state == "complete"


def test_a_full_disk(tmp_path):
    status = start(network(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")).wait(120)
    assert status.exit_status == 1 and "Cannot write" in status.message
    assert_kept_eager("failed")


@pytest.mark.parametrize(("stop", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_stopping_the_command_leaves_no_process(tmp_path, stop, exit_status):
    command = [
        sys.executable,
        "-P",
        "-m",
        "lanework.workbench",
        "run",
        network(tmp_path, HANG),
        "--steps",
        "2",
        "--device",
        "cpu",
    ]
    enable_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores them.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=enable_interrupts) as process:
        until((tmp_path / "pids").exists)
        process.send_signal(stop)
        assert process.wait(60) == exit_status
        until(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
        assert "Traceback" not in process.stderr.read()
    assert_kept_eager("cancelled" if stop == signal.SIGINT else "incomplete")


def test_a_run_that_is_being_written_is_distinguished_from_one_that_was_abandoned(home):
    run = store.recorded_run("branchy-depth-1-branches-3-b512").model_copy(update={"status": "incomplete"})
    entry = store.add(run.model_dump_json().encode(), "run")
    with FileLock(home / "device.lock"):
        assert store.is_being_written(entry)
    assert not store.is_being_written(entry)


@pytest.mark.parametrize(
    ("cores", "environment", "spins"), [(2, {}, "3000"), (16, {}, None), (2, {"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_on_a_small_machine_openmp_spins_briefly_unless_the_user_chose(monkeypatch, cores, environment, spins):
    """Beside one busy program, OpenMP's default makes serial 40 times slower."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with start_worker() as worker:
        assert psutil.Process(worker.pid).environ().get("GOMP_SPINCOUNT") == spins
        worker.kill()


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="needs Linux's autogroups")
def test_a_low_priority_covers_the_workers_session_and_spares_ours():
    ours = Path("/proc/self/autogroup").read_text()
    with start_worker() as worker:
        lower_priority(worker.pid)
        nice, autogroup = psutil.Process(worker.pid).nice(), Path(f"/proc/{worker.pid}/autogroup").read_text()
        worker.kill()
    assert nice >= 12 and autogroup.endswith("nice 12\n")
    assert Path("/proc/self/autogroup").read_text() == ours


def test_a_second_job_waits_for_the_device_and_can_be_cancelled(home):
    home.mkdir()
    with FileLock(home / "device.lock"):
        job = start("lenet")
        until(lambda: "waiting for another run" in job.status.message)
        assert job.cancel().state == "cancelled" and is_gone(job.pid)
    assert store.saved_entries() == []


@pytest.mark.parametrize(
    ("limits", "words"),
    [(Limits(seconds=0.5, memory_mib=10**6), "0.5 seconds"), (Limits(seconds=99, memory_mib=100), "100 MiB")],
)
def test_limits_end_a_job(limits, words):
    status = start("lenet", limits=limits).wait(120)
    assert status.state == "failed" and words in status.message
