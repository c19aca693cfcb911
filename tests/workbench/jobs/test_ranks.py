"""Data-parallel runs under the real torchrun, on loopback."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from lanework.engine import Settings, load_run, run_experiment
from lanework.engine.analysis.technique_findings import hidden_share
from lanework.workbench.jobs.networks import load_workload
from lanework.workbench.present import wording

NETWORK = """
import os, signal
from torch import nn

class Net(nn.Sequential):
    input_shape, calls = (1, 8, 8), 0

    def __init__(self):
        hidden = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(64, 10))

    def forward(self, x):
        if {dies_at}:
            self.calls += 1
            if self.calls == {dies_at} and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)
"""


def start(folder, launcher, device, *flags, dies_at=0):
    (folder / "net.py").write_text(NETWORK.format(dies_at=dies_at))
    command = [sys.executable, "-P", "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *map(str, launcher)]
    command += ["-m", "lanework.workbench", "run", f"{folder / 'net.py'}:Net", "--device", device, *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_ranks_match_one_process_on_the_whole_batch(tmp_path, home, device):
    ranks = 2 if device == "cpu" else 1
    flags = ["--batch", "9", "--steps", "30", "--schedules", "eager,branch-parallel", "--out", tmp_path / "run.json"]
    process = start(tmp_path, ["--nproc-per-node", ranks, "--master-port", free_port()], device, *flags)
    output, _ = process.communicate(timeout=180)
    assert process.returncode == 0, output
    run = load_run(tmp_path / "run.json")
    assert run.ranks == ranks and len(list((home / "runs").iterdir())) == 1
    assert wording.command(run).startswith(f"torchrun --nproc-per-node {ranks} -m lanework.workbench run ")

    settings = Settings.parse(**run.settings.model_dump() | {"schedules": (), "profile": False})
    alone = run_experiment(load_workload(settings), settings).baseline
    for result in run.results:
        assert result.check.passed and result.same_maths
        assert result.losses == pytest.approx(alone.losses, rel=1e-5) and result.accuracy == alone.accuracy

    result = run.result("branch-parallel")
    calls = [x for x in result.plan if result.operations[x.operation].name == "all_reduce"]
    assert len(calls) > 3 and [x.operation for x in calls] == sorted(x.operation for x in calls)
    last_lane = {result.operations[x.operation].layer for x in result.plan if x.lane == result.lanes - 1}
    assert {x.lane for x in calls} == {result.lanes - 1} and last_lane == {"(all-reduce)"}
    traced = {kernel.operation for kernel in result.timeline} & {call.operation for call in calls}
    # On one rank, NCCL launches a kernel for the loss's average, but none for DistributedDataParallel's sums.
    assert len(traced) == (len(calls) if ranks > 1 else 1)
    last_backward = max(x for x, node in enumerate(result.operations) if node.phase == "backward")
    assert last_backward not in result.operations[calls[1].operation - 1].after
    assert hidden_share(run.baseline.timeline) == pytest.approx(0, abs=0.02)


def test_a_rank_that_dies_on_another_machine_ends_the_run_with_a_message(tmp_path):
    """Two torchruns stand for two machines, so that neither can end the other's rank."""
    port = free_port()
    nodes = [
        start(
            tmp_path, ["--nnodes", 2, "--node-rank", rank, "--master-port", port], "cpu", "--steps", "500", dies_at=50
        )
        for rank in range(2)
    ]
    survivor, victim = (node.communicate(timeout=120)[0] for node in nodes)
    assert "Rank 0: " in survivor and "Another rank stopped or died" in survivor, survivor
    assert "Rank 1: The worker was stopped by SIGKILL" in victim
    assert [node.returncode for node in nodes] == [1, 1]
    time.sleep(0.2)
    assert not [child for child in psutil.Process().children(recursive=True) if "lanework" in " ".join(child.cmdline())]
