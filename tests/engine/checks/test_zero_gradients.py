import pytest
import torch
from torch import nn

from lanework.engine.capture.recorder import record_once
from lanework.engine.capture.segment_step import Segment, StepContext
from lanework.engine.checks.zero_gradients import zero_gradients
from lanework.engine.rewrites.own_kernels import use_own_updates
from lanework.engine.tape.tape import Key
from tests.engine.kernels.own_steps import TinyStep, pretending_a_gpu


@pytest.mark.parametrize("accumulates", [False, True])
def test_only_a_bias_just_before_a_training_batch_norm_has_none(device, accumulates):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)),
        *(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)),
        *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4).eval(), nn.Flatten()),
        *(nn.Linear(36, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)),
    ).to(device)
    images = torch.randn(5, 2, 3, 3, device=device)

    def step():
        with torch.autocast(device, torch.bfloat16):
            model(images).float().sin().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return {Key("gradient", name): parameter.grad for name, parameter in model.named_parameters()}

    if accumulates:
        step()
    tape = record_once(step, model, [images]).tape
    found = zero_gradients(Segment(tape, StepContext(model, "bf16")), tape)
    assert {key.name for key in found if key.kind == "gradient"} == {"0.bias", "8.bias"}
    assert len(found) == 2 + 2 * accumulates


def test_it_is_followed_through_an_update_that_casts_it():
    step = TinyStep(lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8)), dtype=torch.bfloat16, momentum=0.9)
    with pretending_a_gpu(inexact_updates=True):
        tape = step.rewritten(use_own_updates)
    assert any(any(operation.argument("cast") or ()) for operation in tape.operations)
    assert zero_gradients(Segment(tape, StepContext(step.model, "bf16")), tape) == {Key("gradient", "0.bias")}
