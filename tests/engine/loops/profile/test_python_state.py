"""profile lists a line exactly if accelerate would not replay the step that holds it."""

import pytest

from lanework.engine import accelerate
from lanework.engine.errors import RunError
from tests.profiling import graph_break_lines

START = """
import itertools, time
import torch
from torch import nn

clock, ticks = 0, itertools.count()
class Net(nn.Linear):
    calls = 0
    def forward(self, x):
        y = super().forward(x)
        {line}
        return y

model = Net(4, 4)
model.previous = torch.zeros(2, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train_step(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""
LOOP = """
log = []
for clock in range(12):
    train_step(torch.randn(2, 4))
    log.append(time.time())
"""


def is_replayed(start):
    scope = {"accelerate": accelerate}
    try:
        exec(start + "train_step = accelerate(train_step, optimizer=optimizer, schedule='serial')" + LOOP, scope)
    except RunError:
        return False
    return scope["train_step"].schedule is not None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        ("y = y * 2", False),
        ("self.latest = y.detach()", False),
        ("self.calls += 1", True),
        ("y = y * (next(ticks) < 1000)", True),
        ("y = y * (clock < 1000)", True),
        ("y = y * (time.time() > 0)", True),
        ("y = y + self.previous; self.previous = y.detach()", True),
    ],
)
def test_profile_agrees_with_accelerate(profile, line, blocks):
    start = START.format(line=line)
    assert is_replayed(start) != blocks
    assert graph_break_lines(profile(LOOP, start=start)) == ({line} if blocks else set())
