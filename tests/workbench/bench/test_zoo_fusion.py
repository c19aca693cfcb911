"""A tiny member of each of the zoo's families goes through `accelerate(fuse=True)`, as it does in the benchmark."""

import pytest
import torch

from lanework.workbench.bench.zoo.catalogue import NETWORKS, TINY_MEMBERS
from lanework.workbench.bench.zoo.training_loops import build_training, start_accelerated
from tests.simulated_gpu import with_simulated_gpu

SCHEDULE = "branch-parallel+fused"


@pytest.mark.parametrize("name", TINY_MEMBERS.values())
@with_simulated_gpu
def test_it_is_fused_whole_and_passes_the_check(device, name):
    training = build_training(NETWORKS[name], torch.device(device), "bf16", tiny=True)
    loop = start_accelerated(training, SCHEDULE, budget_s=None, share=lambda _: None)
    assert (loop.schedule, loop.notes) == (SCHEDULE, ())
