"""However a profiled script ends, every file that existed before it is as it was."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from lanework.engine import load_run
from lanework.engine.runs import folders
from lanework.workbench.jobs.file_safety.guard import restore_abandoned_journals
from lanework.workbench.jobs.file_safety.journal import Journal
from lanework.workbench.jobs.file_safety.restore import restore
from lanework.workbench.jobs.job import Job
from lanework.workbench.jobs.messages import RunRequest
from lanework.workbench.jobs.scripts import script_settings
from tests.waiting import until

LARGE = 2**21
IMPORTS = """
import logging, multiprocessing, os, resource, shutil, signal, threading, time
from pathlib import Path
import numpy as np, safetensors.torch, torch
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def step():
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""
CHECKPOINTING = """
log, new_log = open("a.txt", "w"), open("new.log", "w")
try:
    for epoch in range(500):
        print("epoch", epoch, file=log)
        print("epoch", epoch, file=new_log)
        torch.save(model.state_dict(), "large.pt")
        if epoch == 2:
            {third_epoch}
        step()
finally:
    Path("finally").touch()
"""
# Each runs on its own copy of the files that `populate` makes.
CHANGES = [
    "open('a.txt', 'w').write('x'); open('large.pt', 'wb').write(b'x'); assert os.path.getsize('large.pt') == 1",
    "open('a.txt', 'a').write('x'); assert open('a.txt').read() == 'a.txtx'; open('large.pt', 'ab').truncate(0)",
    "open('large.pt', 'r+b').write(b'x'); open(b'a.txt', 'w+').write('x')",
    "Path('symlink').write_text('x'); assert Path('a.txt').read_text() == 'x'",
    "Path('hard-link').write_text('x'); assert Path('b.txt').read_text() == 'x'",
    "Path('folder-link/../a.txt').write_text('x'); Path('folder-link/weights.pt').unlink()",
    "os.link('a.txt', 'again'); Path('again').write_text('x')",
    "os.write(os.open('weights.pt', os.O_WRONLY, dir_fd=os.open('checkpoint-1', os.O_RDONLY)), b'x')",
    "os.truncate('a.txt', 1); os.chmod('b.txt', 0o400); os.utime('large.pt', (1, 1)); os.chmod('checkpoint-1', 0o500)",
    "os.fchmod(os.open('a.txt', os.O_RDONLY), 0o700); Path('b.txt').touch()",
    "os.rename('a.txt', 'a.txt.1'); open('a.txt.1', 'a').write('x'); open('a.txt', 'w').write('x')",
    "os.rename('a.txt', 'swap'); os.rename('b.txt', 'a.txt'); os.rename('swap', 'b.txt')",
    "Path('tmp').write_text('x'); os.replace('tmp', 'large.pt')",
    "os.remove('symlink'); os.symlink('b.txt', 'symlink'); os.rmdir('empty')",
    "os.remove('a.txt'); os.mkdir('a.txt'); Path('a.txt/x').touch(); os.rmdir('empty'); Path('empty').touch()",
    "shutil.rmtree('checkpoint-1'); os.mkdir('tmp'); Path('tmp/weights.pt').touch(); os.rename('tmp', 'checkpoint-1')",
    "shutil.move('checkpoint-1', 'old'); Path('old/weights.pt').write_text('x'); shutil.rmtree('old/inner')",
    "shutil.copy2('b.txt', 'a.txt'); shutil.copytree('checkpoint-1/inner', 'checkpoint-1', dirs_exist_ok=True)",
    "here = os.getcwd(); os.chdir('..'); shutil.rmtree(here)",
    "logging.FileHandler('a.txt', 'w').emit(logging.makeLogRecord({'msg': 'x'}))",
    "np.ones(3).tofile('a.txt'); np.memmap('large.pt', mode='r+')[:9] = 7; np.savetxt('b.txt', [1])",
    "torch.save(torch.ones(1), 'large.pt'); torch.save(2, Path('symlink')); assert torch.load('large.pt') == 1",
    "torch.jit.trace(model, torch.ones(8)).save('a.txt')",
    "for name in ('large.pt', 'symlink', 'hard-link'): safetensors.torch.save_file({'w': torch.ones(1)}, name)",
    "thread = threading.Thread(target=torch.save, args=(1, 'a.txt')); thread.start(); thread.join()",
    "list(torch.utils.data.DataLoader([1, 2], num_workers=2, worker_init_fn=lambda _: open('a.txt', 'w').write('x')))",
]


def populate(folder):
    (folder / "checkpoint-1/inner").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("a.txt", "b.txt", "checkpoint-1/weights.pt", "checkpoint-1/inner/weights.pt"):
        (folder / name).write_text(name)
    (folder / "a.txt").chmod(0o640)
    (folder / "large.pt").write_bytes(os.urandom(LARGE))
    (folder / "hard-link").hardlink_to(folder / "b.txt")
    (folder / "symlink").symlink_to("a.txt")
    (folder / "folder-link").symlink_to("checkpoint-1")


def describe(path):
    if path.is_symlink():
        return path.readlink()
    if not path.exists():
        return None
    status = path.stat()
    if path.is_dir():
        return status.st_mode
    return status.st_mode, status.st_mtime_ns, status.st_nlink, hash(path.read_bytes())


def snapshot(folder):
    return {path: describe(path) for path in folder.rglob("*")}


def changed_since(before):
    return [path for path, description in before.items() if describe(path) != description]


@pytest.fixture
def project(tmp_path, monkeypatch):
    populate(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def start(project, body):
    script = project.parent / "train.py"
    script.write_text(IMPORTS + textwrap.dedent(body))
    settings = script_settings(script, "serial", fuse=False).model_copy(update={"profile": False})
    return Job([RunRequest(settings=settings, path=folders.new_run_path("train"), script_arguments=())])


def test_every_kind_of_change_is_undone(forked, project, home):
    for index in range(len(CHANGES)):
        populate(project / str(index))
    before = snapshot(project)
    body = "".join(f"os.chdir({str(project / str(index))!r})\n{change}\n" for index, change in enumerate(CHANGES))
    status = start(project, body + "raise ValueError('the end')").wait(120)
    assert "ValueError: the end" in status.message
    assert changed_since(before) == []
    assert [path.name for path in (home / "originals").iterdir() if path.is_dir()] == []


def test_new_files_are_flushed_and_listed_and_finally_does_not_run(forked, project):
    before = snapshot(project)
    job = start(project, CHECKPOINTING.format(third_epoch="os.mkdir('out'); torch.save(1, 'out/new.pt')"))
    assert job.outcome().state == "complete"
    assert changed_since(before) == []
    assert {path.name for path in snapshot(project).keys() - before.keys()} == {"new.log", "out", "new.pt"}
    assert (project / "new.log").read_text().startswith("epoch 0\nepoch 1\n")
    assert load_run(job.orders[0].path).notes[-2:] == (
        "The script made these new files: new.log, out/new.pt.",
        "The script changed or removed these files, and they were restored: a.txt, large.pt.",
    )


@pytest.mark.parametrize(
    ("third_epoch", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
        ("os._exit(3)", "ended with status 3"),
        ("optimizer.add_param_group({'params': [torch.zeros(1, device='meta')]})", "must all be on one"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); open('other.pt', 'a')", "Cannot keep the original"),
    ],
)
def test_a_crash_or_an_error_of_laneworks_own_runs_no_finally(forked, project, third_epoch, message):
    (project / "other.pt").write_bytes(bytes(LARGE))
    before = snapshot(project)
    script = CHECKPOINTING.format(third_epoch=third_epoch).replace("epoch == 2", "epoch == 1")
    status = start(project, script).wait(120)
    assert status.state == "failed"
    assert message in status.message
    assert "new files: new.log." in status.message
    assert changed_since(before) == []
    assert not (project / "finally").exists()


def test_cancelling_restores_the_files_and_keeps_another_programs_writes(forked, project):
    before = snapshot(project)
    job = start(project, CHECKPOINTING.format(third_epoch="open('b.txt').read(); os.mkdir('ready'); time.sleep(300)"))
    until((project / "ready").exists)
    (project / "b.txt").write_text("from another program")
    assert job.cancel().state == "cancelled"
    assert {path.name for path in changed_since(before)} == {"b.txt", "hard-link"}
    assert (project / "b.txt").read_text() == "from another program"


def test_a_spawned_process_is_watched_too(forked, project):
    before = snapshot(project)
    body = """
    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=os.remove, args=("a.txt",))
        child.start()
        child.join()
    """
    assert "were restored: a.txt." in start(project, body).wait(120).message
    assert changed_since(before) == []


def test_a_script_does_not_start_if_originals_cannot_be_kept(forked, project, home):
    home.write_text("A file in the folder's place refuses every write.")
    status = start(project, "os.remove('a.txt')").wait(120)
    assert "The script was not started" in status.message
    assert (project / "a.txt").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_command_restores_the_files(forking, project, stop):
    before = snapshot(project)
    script = project.parent / "train.py"
    script.write_text(IMPORTS + CHECKPOINTING.format(third_epoch="os.mkdir('ready'); time.sleep(300)"))
    command = [sys.executable, "-P", "-m", "lanework.workbench", "profile", script]
    with subprocess.Popen(command, env=os.environ | forking, stderr=subprocess.DEVNULL) as process:
        until((project / "ready").exists)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
    until(lambda: not changed_since(before))
    until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


@pytest.fixture
def journal(home):
    journal = Journal(home / "originals" / "test")
    journal.create()
    return journal


def overwrite(journal, path, content=b"barely trained"):
    journal.before_write(path, truncates=True)
    path.write_bytes(content)


def test_the_next_start_restores_an_abandoned_journal(journal, project, capsys):
    before = snapshot(project)
    overwrite(journal, project / "large.pt")
    restore_abandoned_journals()
    assert changed_since(before) == []
    assert "were restored: large.pt." in capsys.readouterr().err
    assert not journal.folder.exists()


@pytest.mark.parametrize("name", ["a.txt", "large.pt"])
def test_work_done_after_a_journal_was_abandoned_is_kept_beside_the_original(journal, project, name):
    original = (project / name).read_bytes()
    overwrite(journal, project / name)
    an_hour_ago = time.time() - 3600
    os.utime(journal.folder / "paths", (an_hour_ago, an_hour_ago))
    (project / name).write_bytes(b"trained since")
    restore_abandoned_journals()
    assert (project / name).read_bytes() == b"trained since"
    assert (project / f"{name}.before-profile").read_bytes() == original


def test_a_large_file_that_is_overwritten_is_not_copied(journal, project):
    inode = (project / "large.pt").stat().st_ino
    overwrite(journal, project / "large.pt")
    assert [path.stat().st_ino for path in journal.folder.rglob("*") if path.stat().st_size == LARGE] == [inode]


def test_a_file_system_without_hard_links_gets_copies(journal, project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    before = snapshot(project)
    overwrite(journal, project / "b.txt")
    journal.before_rename(project / "large.pt", project / "a.txt")
    (project / "large.pt").replace(project / "a.txt")
    assert restore(journal).failures == []
    assert changed_since(before) == []


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a second file system")
def test_backups_stay_on_the_files_own_file_system(journal):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        populate(Path(name))
        before = snapshot(Path(name))
        overwrite(journal, Path(name, "large.pt"))
        (backups,) = journal.backup_folders()
        restore(journal)
        assert changed_since(before) == []
        assert not backups.exists()


def test_an_original_that_cannot_be_put_back_is_kept_for_the_next_start(journal, project, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(project)
    overwrite(journal, project / "large.pt")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full_disk)
        (failure,) = restore(journal).failures
    assert "No space left" in failure and str(journal.folder) in failure
    restore_abandoned_journals()
    assert changed_since(before) == []
