import json
import os
import re
import signal
import subprocess
import sys
from functools import partial

import pytest

from lanework.engine.runs.run_file import load_run

TRAIN = [sys.executable, "-m", "lanework.workbench", "train"]
WITHOUT_TORCH = """
import atexit, json, sys
atexit.register(print, "at exit")
state = [sys.argv, sys.path, __name__, __file__, __spec__, sys.stdin.read(), "numpy" in sys.modules]
print(json.dumps(state))
sys.exit(7)
"""
WAITING = """
import time
print(flush=True)
time.sleep(60)
"""
FAILING = """
import os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "3"
import statistics
import torch._dynamo
import secrets
assert torch.get_num_threads() <= 3 and secrets.OWN and statistics.OWN
os.chdir("..")
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())

def work():
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(64, 4), 4):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

child = torch.multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
work()
model(torch.randn(4, 4)).backward()
"""
DATA_PARALLEL = """
from lanework.engine import accelerate  # It imports torch, and so starts Lanework's part.
import torch
import torch.distributed as dist
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).to(device)
weights = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam([*model.parameters(), *weights])
torch.manual_seed(dist.get_rank())
for _ in range(30):
    x = torch.randn(3, 4, device=device)
    optimizer.zero_grad()
    (ddp(x).square().mean() + F.linear(F.linear(x, *weights[:2]).tanh(), *weights[2:]).square().mean()).backward()
    for weight in weights:
        dist.all_reduce(weight.grad.div_(dist.get_world_size()))
    optimizer.step()
assert all(map(torch.equal, model.parameters(), weights))
dist.destroy_process_group()
"""


def run(command, folder, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, check=False, **options)


def test_the_script_sees_what_it_would_under_python(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(WITHOUT_TORCH)
    words = ["./code/train.py", "--fuse", "--", "", "--help", "--schedule", "é *"]
    plain, trained = (run([*start, *words], tmp_path, input="typed") for start in ([sys.executable], TRAIN))
    assert (trained.returncode, trained.stdout) == (7, plain.stdout)
    assert json.loads(plain.stdout.splitlines()[0])[0] == words
    assert trained.stderr.startswith("Replayed 0 of 0 forward passes")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_script_as_it_would_under_python(tmp_path, number):
    (tmp_path / "train.py").write_text(WAITING)
    enable_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores them.
    with subprocess.Popen(
        [*TRAIN, "train.py"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=enable_interrupts
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == -number


@pytest.mark.skipif(sys.platform == "win32", reason="the script forks")
def test_a_script_that_fails_gets_its_own_traceback_and_a_summary(tmp_path, lanework, home):
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text(FAILING)
    for name in ("secrets", "statistics"):
        (folder / f"{name}.py").write_text("OWN = True")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = run([*TRAIN, "--schedule", "branch-parallel", "code/train.py"], tmp_path, env=environment)
    assert result.returncode == 1 and "Saved as" in result.stderr, result.stderr
    traceback = result.stderr[result.stderr.index("Traceback") : result.stderr.rindex("Replayed")]
    assert "only for scalar outputs" in traceback and not re.search(r"engine.(loops|device|capture)", traceback)
    counts = re.findall(r"^Replayed (\d+) of (\d+) forward passes", result.stderr, re.MULTILINE)
    assert [int(passes) for _, passes in counts] == [16, 17] and all(int(replayed) > 8 for replayed, _ in counts)
    saved = result.stderr.rpartition("Saved as ")[2].strip()
    assert saved.startswith(str(home)) and load_run(saved).results[1].timeline
    for name in ("run.html", "run.md", "run.csv", "run.trace.json"):
        assert lanework("report", saved, "--out", name)[0] == 0
    assert "lanework train --schedule branch-parallel code/train.py" in (tmp_path / "run.md").read_text()
    assert lanework("compare", saved, saved)[0] == 0


def test_ranks_under_torchrun_train_the_same_weights(tmp_path, device, home):
    (tmp_path / "train.py").write_text(DATA_PARALLEL)
    ranks = 1 if device == "cuda" else 2
    environment = os.environ | ({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", *TRAIN[1:], "--schedule", "branch-parallel", "train.py"]
    result = run(command, tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    counts = re.findall(r"Replayed (\d+) of 30 forward passes", result.stderr)
    assert len(counts) == ranks and all(int(count) >= 12 for count in counts), result.stderr
    (saved,) = (home / "runs").iterdir()
    assert load_run(saved).ranks == ranks


def test_what_cannot_be_trained_is_refused_at_once(lanework, tmp_path):
    (tmp_path / "train.py").touch()
    refusals = {
        ("gone.py",): "no file gone.py",
        ("--schedule", "pipelined", "train.py"): "whole batch",
        ("--schedule", "auto+fused", "train.py"): "add --fuse",
        ("--schedule", "fast", "train.py"): "Unknown schedule",
    }
    for words, message in refusals.items():
        status, _, err = lanework("train", *words)
        assert status == 2 and message in err
