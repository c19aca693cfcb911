"""The tape that is recorded with no GPU is the one that an H200 records: its operators, dtypes, sizes and strides."""

import gzip
import json
from pathlib import Path

import pytest
import torch

from tests.engine.prediction.networks import NETWORKS, describe, emulated_tape, real_tape, settings_for

# `describe(real_tape(...))` for each network and precision, on an H200 with torch 2.11.
H200_TAPES = json.loads(gzip.decompress(Path(__file__).with_name("h200_tapes.json.gz").read_bytes()))
PRECISIONS = ("fp32", "bf16", "fp16")


@pytest.mark.parametrize("name", NETWORKS)
def test_the_tape_is_the_one_that_an_h200_recorded(name):
    for precision in PRECISIONS:
        assert describe(emulated_tape(settings_for(name, precision))) == H200_TAPES[f"{name}, {precision}"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["batch norm", "encoder", "lstm"])
def test_the_tape_is_the_one_that_this_gpu_records(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other GPUs choose other attention kernels")
    torch.nn.LSTM(2, 2, num_layers=2, dropout=0.5).cuda()(torch.ones(1, 2, device="cuda"))  # As an earlier test may.
    settings = settings_for(name, "bf16")
    real = describe(real_tape(settings))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert describe(emulated_tape(settings)) == real
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
