import sys

import pytest
import torch

from lanework.engine import InputError, Settings, run_experiment
from lanework.engine.experiment.inspection import inspect_workload
from lanework.engine.workloads.objective import classification_loss
from lanework.sample_nets import SAMPLES
from lanework.workbench.jobs.networks import load_workload

FILE = """import torch
from torch import nn
from lanework.engine import Workload

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(1, 2, 3), nn.Linear(2 * 26 * 26, 10)

    def forward(self, x):
        features = self.conv(x).view(len(x), -1)
        return {"features": features, "logits": self.out(features)}

instance = Net()

def build():
    return Net()

class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.numbers = nn.Embedding(50, 4), nn.Linear(3, 4)

    def forward(self, tokens, values):
        return self.words(tokens).mean(1), self.numbers(values)

def towers():
    data = [(torch.randint(50, (5,)), torch.randn(3), torch.randn(())) for _ in range(40)]
    return Workload(Towers(), data=data, loss=lambda out, y: ((out[0] * out[1]).sum(1) - y).square().mean())

class Broken(Net):
    def forward(self, x):
        return self.out(x)  # the wrong size

number = 3
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    path = tmp_path / "mes réseaux" / "net.py"
    path.parent.mkdir()
    path.write_text(FILE)
    return path


def inspect(network, **changes):
    settings = Settings.parse(network=network, batch=2, **changes)
    return inspect_workload(load_workload(settings), settings)


@pytest.mark.parametrize("name", ["Net", "instance", "build"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_class_a_module_or_a_function(file, name, encoding):
    file.write_text(FILE, encoding=encoding, newline="\r\n")
    inspection = inspect(f"{file}:{name}")
    assert (inspection.parameters, inspection.input_shapes) == (20 + 13_530, ((1, 28, 28),))


def test_several_inputs_tokens_and_a_custom_loss(file, device):
    settings = Settings.parse(network=f"{file}:towers", batch=8, steps=3, device=device, profile=False)
    run = run_experiment(load_workload(settings), settings)
    assert run.status == "complete", run.error
    assert run.workload.input_shapes == ((5,), (3,))
    assert [(result.same_maths, result.accuracy) for result in run.results] == [(True, None)] * 4


def test_view_turns_channels_last_off_with_a_note(file):
    file.write_text(FILE.replace("Conv2d(1,", "Conv2d(3,"))
    assert "Channels-last is off" in inspect(f"{file}:Net", precision="bf16").notes[0]


@pytest.mark.parametrize(
    ("name", "addition", "message"),
    [
        ("Broken", "", r"line 33: return self.out\(x\)"),
        ("Net", "1 / 0", r"ZeroDivisionError.*\n.*line 36: 1 / 0"),
        ("Net", "def (", r"SyntaxError.*\n.*line 36"),
        ("Net", "import sys; sys.exit(3)", "SystemExit"),
        ("number", "", "of type int"),
        ("Nett", "", "Choose from: Net, instance, build"),
    ],
)
def test_errors_show_the_users_line(file, name, addition, message):
    file.write_text(FILE + addition)
    with pytest.raises(InputError, match=message):
        inspect(f"{file}:{name}", input_shape=(1, 28, 28))


@pytest.mark.parametrize(("content", "message"), [("", "does not define Net"), ("x = 1\0", "null bytes$")])
def test_a_file_with_no_usable_code(file, content, message):
    file.write_text(content)
    with pytest.raises(InputError, match=message):
        inspect(f"{file}:Net")


@pytest.mark.parametrize("name", [*SAMPLES, "branchy:depth=3,branches=1"])
def test_each_sample_network_can_be_captured(name):
    assert set(inspect(name).operations_by_phase) == {"forward", "loss", "backward", "update"}


def test_auxiliary_heads_train():
    inspection = inspect("torchvision:googlenet", input_shape=(3, 96, 96))
    assert inspection.parameters == 13_004_888
    assert {layer.name: layer.output_shape for layer in inspection.layers}["aux2"] == (2, 1000)
    main, auxiliary, labels = torch.randn(4, 5), torch.randn(4, 5), torch.arange(4)
    losses = [torch.nn.functional.cross_entropy(logits, labels) for logits in (main, auxiliary)]
    torch.testing.assert_close(classification_loss((main, None, auxiliary), labels), losses[0] + 0.3 * losses[1])


def test_a_trimmed_timm_model_has_100_classes():
    assert inspect("timm:resnet10t", input_shape=(3, 64, 64), trimmed=True).layers[0].output_shape == (2, 100)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torchvision:resnet5", "Did you mean resnet50"),
        ("timm:nothing_like_it", "Unknown timm model"),
        ("missing.py:Net", "no file"),
        ("missing.prototxt", "Cannot read"),
        ("net.py", "Say which network"),
        ("branchy:depth=0", "depth=1 to 16"),
        ("le-net", "Use a sample"),
    ],
)
def test_unknown_networks(name, message):
    with pytest.raises(InputError, match=message):
        load_workload(Settings(network=name))
