import pytest

from lanework.engine.loops.profile.script import profile_script
from lanework.engine.spec.settings import Settings

START = """
import random, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

device = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
"""


@pytest.fixture
def profile(tmp_path):
    def call(body, device="cpu", start=START, schedules=("eager",), try_train=False, **settings):
        (script := tmp_path / "train.py").write_text(start + body)
        settings = Settings.parse(network=str(script), schedules=schedules, **{"profile": False} | settings)
        return profile_script(settings, [device], try_train=try_train)

    return call
