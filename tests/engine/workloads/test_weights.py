import argparse
import errno
import os
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torchvision import models

from lanework.engine import InputError, Settings, load_network, run_experiment
from lanework.engine.errors import LaneworkError
from lanework.engine.workloads.weights import load_weights, require_savable, save_weights
from tests.training import make_trainer, make_workload, two_branches


def test_pretrained_weights_come_from_the_torchvision_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = tmp_path / "hub" / "checkpoints" / models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    saved = models.squeezenet1_1().state_dict()
    torch.save(saved, file)
    workload = load_network(Settings.parse(network="torchvision:squeezenet1_1", weights="pretrained"))
    torch.testing.assert_close(workload.model.state_dict(), saved, rtol=0, atol=0)


def tied():
    """Return a model in which two layers share a weight."""
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", ["trained.safetensors", "new folder/trained.pt"])
def test_saved_weights_are_the_trained_ones_and_load_again(name, tmp_path, device):
    path = str(tmp_path / name)
    values = {"batch": 8, "steps": 5, "device": device, "precision": "bf16", "schedules": ("eager",), "profile": False}
    run = run_experiment(make_workload(two_branches()), Settings.parse(network="test", save_weights=path, **values))
    assert [note for note in run.notes if "saved" in note] == [f"The weights that serial trained are saved in {path}."]
    reloaded_trainer, _ = make_trainer(two_branches(), device, weights=path, precision="bf16")
    assert reloaded_trainer.prepared.evaluate().loss == pytest.approx(run.baseline.held_out_loss, rel=1e-3)


@pytest.mark.parametrize(
    "save",
    [
        lambda model, path: safetensors.torch.save_model(model, path.with_suffix(".safetensors")),
        lambda model, path: torch.save({"epoch": 3, "model": nn.DataParallel(model).state_dict()}, path),
        lambda model, path: torch.save({"state_dict": model.state_dict(prefix="_orig_mod.")}, path),
    ],
)
def test_checkpoints_as_people_save_them(save, tmp_path):
    saved, model = tied(), tied()
    save(saved, tmp_path / "weights.pt")
    load_weights(model, str(next(tmp_path.glob("weights.*"))))
    torch.testing.assert_close(model.state_dict(), saved.cpu().state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tied(), "holds Python objects"),
        ({"model": tied().state_dict(), "args": argparse.Namespace()}, "holds Python objects"),
        ([1, 2], "holds no state dict"),
        (b"plain text", "not a state dict|Cannot read weights"),
        (b"", "Cannot read weights"),
        (
            nn.Sequential(nn.Linear(3, 5)).state_dict(),
            r"lacks 1.weight and 4 more.*0.weight \(\(5, 3\), not \(3, 3\)\)",
        ),
        (tied().state_dict() | {"extra": torch.ones(1)}, "no place in the network: extra"),
    ],
)
def test_weights_that_cannot_be_used(content, message, tmp_path):
    path = tmp_path / "weights.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(InputError, match=message):
        load_weights(tied(), str(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "pretrained"}, "Only torchvision:, timm: and hf: networks"),
        ({"weights": "missing.pt"}, "There is no file"),
        ({"save_weights": "net.py"}, "Its ending must be"),
        ({"save_weights": f"{__file__}/weights.pt"}, "is a file"),
    ],
)
def test_names_that_cannot_be_used(changes, message):
    with pytest.raises(InputError, match=message):
        run_experiment(make_workload(two_branches()), Settings.parse(network="test", **changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("folder.pt", "it is a folder"),
        ("link to folder.pt", "it is a folder"),
        ("read-only.pt", "read-only"),
        ("link to read-only.pt", "read-only"),
        ("link into a file.pt", "is a file"),
        ("loop.pt", "form a loop"),
        ("pipe.pt", "not a regular file"),
        ("w" * 300 + ".pt", "too long"),
    ],
    ids=lambda value: value[:24],
)
def test_an_unwritable_path_is_refused_before_training(tmp_path, name, message):
    (tmp_path / "folder.pt").mkdir()
    (tmp_path / "read-only.pt").touch(mode=0o444)
    (tmp_path / "link to folder.pt").symlink_to("folder.pt")
    (tmp_path / "link to read-only.pt").symlink_to("read-only.pt")
    (tmp_path / "link into a file.pt").symlink_to("read-only.pt/w.pt")
    (tmp_path / "loop.pt").symlink_to("loop.pt")
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(InputError, match=message):
        require_savable(str(tmp_path / name))


def test_the_folder_that_must_be_writable_is_that_of_the_link_target(tmp_path, monkeypatch):
    locked = tmp_path / "locked"
    locked.mkdir()
    (tmp_path / "link.pt").symlink_to(locked / "w.pt")
    create = Path.touch

    def create_unless_locked(path, **options):  # A mode would not stop root.
        if path.parent == locked:
            raise PermissionError(errno.EACCES, "Permission denied")
        return create(path, **options)

    monkeypatch.setattr(Path, "touch", create_unless_locked)
    with pytest.raises(InputError, match="Permission denied"):
        require_savable(str(tmp_path / "link.pt"))
    before = set(tmp_path.iterdir())
    require_savable(str(tmp_path / "new" / "w.pt"))
    assert set(tmp_path.iterdir()) == before


def test_saving_keeps_the_mode_and_writes_through_a_link(tmp_path):
    target, link, model = tmp_path / "target.pt", tmp_path / "link.pt", tied()
    link.symlink_to(target)
    previous_umask = os.umask(0o027)
    try:
        save_weights(tied(), str(link))
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.chmod(0o604)
    save_weights(model, str(link))
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o604
    reloaded = tied()
    reloaded.load_state_dict(torch.load(target))
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("failure", ["full disk", "unsupported dtype"])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, failure):
    path, model = tmp_path / "out" / "w.safetensors", tied()
    save_weights(tied(), str(path))
    before = path.read_bytes()

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    if failure == "full disk":
        monkeypatch.setattr(os, "fsync", no_space)
    else:
        model.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    with pytest.raises(LaneworkError, match=r"w\.safetensors"):
        save_weights(model, str(path))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
