"""A step with two optimizers, against the loop that a GAN's author would write."""

import copy
from itertools import islice

import pytest
import torch
from torch import nn

from lanework.engine import InputError, Settings, Workload, run_experiment
from lanework.engine.prediction.predicted_run import predict_run
from lanework.sample_nets.gan import gan
from tests.training import compile_for, delays, make_trainer


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_gan_step_equals_the_usual_loop(device, optimizer):
    trainer, settings = make_trainer(gan(), device, optimizer=optimizer)
    twin = copy.deepcopy(trainer.model)
    kind, more = (torch.optim.SGD, {"momentum": 0.9}) if optimizer == "sgd" else (torch.optim.AdamW, {})
    turns = [
        (kind(side.parameters(), settings.learning_rate, fused=True, **more), loss)
        for side, loss in ((twin.critic, twin.critic_loss), (twin.generator, twin.generator_loss))
    ]
    compiled = compile_for(trainer, "branch-parallel", settings)
    assert sum(op.name.startswith("_fused") for op in compiled.tape.operations) > 2
    with compiled.start(delays(device, 0)) as executor:
        for step, batch in enumerate(islice(trainer.feed.batches(), 3)):
            trainer.load(batch)
            torch.manual_seed(step)
            executor.step()
            torch.manual_seed(step)
            for own, loss in turns:
                own.zero_grad()
                loss(*batch).backward()
                own.step()
            torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


def test_two_turns_may_not_train_the_same_parameters():
    model = gan().model
    turns = [(model, model.critic_loss), (model.generator, model.generator_loss)]
    with pytest.raises(InputError, match="no other turn"):
        make_trainer(Workload(model, input_shape=(1, 16, 16), turns=turns), "cpu")


class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, dtype=torch.cfloat))

    def forward(self, signal):
        return torch.fft.irfft(torch.fft.rfft(signal) * self.weight)


def fourier_workload(_settings=None):
    return Workload(FourierLayer(), data=(torch.randn(16, 8), torch.randint(8, (16,))))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_complex_weights_are_trained_and_predicted(device, optimizer):
    options = {"network": "fourier", "batch": 4, "steps": 2, "optimizer": optimizer, "schedules": ("serial",)}
    run = run_experiment(fourier_workload(), Settings.parse(**options, device=device, profile=False))
    assert run.status == "complete" and run.baseline.check.passed
    prediction = predict_run(fourier_workload, Settings.parse(**options))
    assert {node.phase for node in prediction.baseline.operations} >= {"forward", "backward", "update"}
    with pytest.raises(InputError, match="complex weights"):
        predict_run(fourier_workload, Settings.parse(**options, precision="fp16"))
