import psutil

from lanework.engine.runs.run_file import load_run

SCRIPT = """
import os, sys
from pathlib import Path
import torch
from torch.utils.data import DataLoader

assert sys.argv[1:] == ["--out", "mine", "--help"]
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def note(worker):
    Path("loader").write_text(str(os.getpid()))
os.chdir("elsewhere")
try:
    for x in DataLoader(torch.randn(4000, 8), batch_size=4, num_workers=1, worker_init_fn=note):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        seen = loss.item()
finally:
    Path("checkpoint").touch()
"""


def test_a_script_is_profiled_reported_and_ended_with_its_loader(lanework, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "elsewhere").mkdir()
    status, out, err = lanework("profile", "--out", "run.json", "train.py", "--out", "mine", "--help")
    assert status == 0, err
    assert all(words in out for words in ("waiting for data", "from overlap", "line 19: seen = loss.item()"))
    assert "Predicted for lanework train" in out.splitlines()[-2]
    assert out.splitlines()[-1].strip() == "lanework train train.py --out mine --help"
    run = load_run(tmp_path / "run.json")
    assert run.script.train.trial_steps == 32
    assert [result.schedule for result in run.results] == ["eager", "serial", "branch-parallel"]
    assert not (tmp_path / "elsewhere/checkpoint").exists()
    loader = int((tmp_path / "elsewhere/loader").read_text())
    assert not psutil.pid_exists(loader) or psutil.Process(loader).status() == psutil.STATUS_ZOMBIE
    for name in ("run.html", "run.md", "run.csv", "run.trace.json"):
        assert lanework("report", "run.json", "--out", name)[0] == 0
    assert "lanework profile" in (tmp_path / "run.md").read_text()
    assert lanework("compare", "run.json", "run.json")[0] == 0


def test_what_cannot_be_profiled_is_refused_at_once(lanework, tmp_path):
    (tmp_path / "train.py").touch()
    for words, message in {("gone.py",): "no file gone.py", ("--schedules", "pipelined", "train.py"): "cuts"}.items():
        status, _, err = lanework("profile", *words)
        assert status == 2 and message in err
