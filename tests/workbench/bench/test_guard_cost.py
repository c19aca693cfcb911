import re

import torch

from lanework.engine.capture.step_function import StepFunction
from lanework.workbench.bench.guard_cost import print_guard_cost


def test_the_timed_calls_are_replays(device, capsys):
    model = torch.nn.Linear(4, 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs):
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    print_guard_cost(StepFunction(step, [optimizer]), [torch.randn(2, 4, device=device)])
    assert len(re.findall(r"\d\.\d{3}", capsys.readouterr().out)) == 10
