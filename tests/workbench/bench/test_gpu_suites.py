"""The parts of the kernels and trust suites that need a GPU, on a small network."""

import re

import pytest
import torch

from lanework.workbench.bench.kernels import calls_of
from lanework.workbench.bench.trust import print_planted_errors

pytestmark = pytest.mark.gpu


def test_a_networks_kernel_calls_are_found():
    assert calls_of("torchvision:squeezenet1_1", 2, torch.device("cuda", 0))


def test_planted_errors_are_found(capsys):
    print_planted_errors("mini-resnet", "cuda", "branch-parallel+fused")
    assert re.search(r"Found and named: [1-9]", capsys.readouterr().out)
