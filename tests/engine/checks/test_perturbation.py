"""A perturbed run must show noise wherever rounding has some, or the check would allow a correct kernel none."""

import pytest
import torch
from torch import nn

from lanework.engine.checks.perturbation import ResultPerturbation
from lanework.engine.checks.probes import run_with_probes
from tests.training import Net, make_trainer


def gradients_with_and_without_noise(forward):
    torch.manual_seed(0)
    trainer, _ = make_trainer(Net(forward, first=nn.Linear(72, 16), last=nn.Linear(16, 3)), "cpu")
    segment = trainer.capture().program.segments[0]
    outcomes = []
    for after_operation in (ResultPerturbation(segment, segment.tape, 0).apply, None):
        with segment.snapshot():
            outputs = run_with_probes(segment.tape, None, after_operation)
        outcomes.append({key.name: tensor for key, tensor in outputs.items() if key.kind == "gradient"})
    return outcomes


@pytest.mark.parametrize("masked_value", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_does_not_turn_the_noise_into_nan(masked_value):
    def forward(m, x):
        scores = m.first(x.flatten(1)).masked_fill(torch.arange(16) > 8, masked_value)
        return m.last(scores.softmax(1))

    noisy, plain = gradients_with_and_without_noise(forward)
    torch.testing.assert_close(noisy, plain, rtol=1e-3, atol=1e-6)
    assert not torch.equal(noisy["last.weight"], plain["last.weight"])


def test_a_sum_of_subnormal_fp16_gradients_has_their_noise():
    def forward(m, x):
        with torch.autocast("cpu", torch.float16):
            hidden = m.first(x.flatten(1))
        return m.last(hidden.float() * 1e-4)

    noisy, plain = gradients_with_and_without_noise(forward)
    assert 0 < plain["first.bias"].abs().max() < torch.finfo(torch.float16).smallest_normal
    assert (noisy["first.bias"] - plain["first.bias"]).norm() > 0.005 * plain["first.bias"].norm()
