import ast

import pytest

from lanework.workbench.views.python_networks import find_networks

IMPORTS = "import torch\nimport torchvision.models as models\nfrom torch import nn\n"
NET = "class Net(nn.Module):\n    def forward(self, x): return x\n"
BUILD = "def build():\n    return nn.Linear(4, 2)\n"


@pytest.mark.parametrize(
    ("source", "default"),
    [
        ("def main():\n    train()\n", None),
        ("def main():\n    return nn.Linear(4, 2)\n", None),
        ("def fit():\n    net = nn.Linear(4, 2)\n    torch.save(net, 'best.pt')\n    return net\n", None),
        ("def get_model() -> nn.Module:\n    return train(nn.Linear(4, 2))\n", None),
        ("def go():\n    nn.Linear(4, 2)\n", None),
        ("class Photos(torch.utils.data.Dataset): pass\n", None),
        ("class Op(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x): return x\n", None),
        ("parser = make_parser()\n", None),
        (BUILD + "def main():\n    train(build())\n", "build"),
        (NET + "class Photos(Dataset): pass\nclass FocalLoss(nn.Module): pass\ndef main(): pass\n", "Net"),
        (NET + "class Head(nn.Module):\n    def __init__(self, width): pass\n", "Net"),
        (NET + "def wide():\n    return nn.Sequential(*[Net() for _ in range(3)])\n", "wide"),
        ("def tuned():\n    net = models.resnet18()\n    net.fc = nn.Linear(512, 2)\n    return net\n", "tuned"),
        ("net = nn.Linear(4, 2)\nloss = nn.CrossEntropyLoss()\nopt = torch.optim.SGD(net.parameters())\n", "net"),
    ],
)
def test_only_an_evident_network_is_preselected(source, default):
    assert find_networks(ast.parse(IMPORTS + source)).default == default


def test_every_name_that_can_be_called_without_arguments_is_offered():
    source = NET + "def make():\n    return registry['net']()\ndef helper(x): pass\ndef other(*, size): pass\n"
    assert find_networks(ast.parse(source)).names == ["make", "Net"]
