"""A step with two optimizers, against the loop that a GAN's author would write."""

import copy
from itertools import islice

import pytest
import torch

from lanework.engine import InputError, Workload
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
