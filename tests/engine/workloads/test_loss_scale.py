import copy
from itertools import islice

import pytest
import torch
from torch.nn import functional

from tests.training import compile_for, delays, make_trainer, two_branches


@pytest.mark.parametrize(("schedule", "optimizer"), [("branch-parallel", "adamw"), ("batch-parallel", "sgd")])
def test_fp16_replays_as_a_loop_with_a_grad_scaler_and_skips_an_overflow(
    schedule, optimizer, device, repeatable_kernels
):
    trainer, settings = make_trainer(two_branches(), device, precision="fp16", optimizer=optimizer, accumulate=2)
    scale = next(tensor for key, tensor in trainer.state().items() if key.name == "(loss scale)")
    twin, first = copy.deepcopy(trainer.model), float(scale)
    usual = {"sgd": lambda p: torch.optim.SGD(p, 0.01, 0.9, fused=True), "adamw": torch.optim.AdamW}
    updater, scaler = usual[optimizer](twin.parameters()), torch.amp.GradScaler(device, first)
    compiled = compile_for(trainer, schedule, settings)
    with compiled.start(delays(device, 0)) as executor, executor.limited_to_lane_cores():
        assert compiled.check(executor).passed
        for step, (images, labels) in enumerate(islice(trainer.batches(), 3)):
            images = images * (1e4 if step == 1 else 1)
            trainer.load((images, labels))
            executor.step()
            updater.zero_grad()
            for some, theirs in zip(images.chunk(2), labels.chunk(2), strict=True):
                with torch.autocast(device, torch.float16):
                    loss = functional.cross_entropy(twin(some), theirs) / 2
                scaler.scale(loss).backward()
            scaler.step(updater)
            scaler.update()
            torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict())
    assert float(scale) == scaler.get_scale() == first / 2


def test_the_scale_starts_where_the_first_steps_do_not_overflow():
    model = two_branches()
    model.head[1].weight.data *= 300
    trainer, _ = make_trainer(model, "cpu", precision="fp16")
    assert all(tensor.isfinite().all() for tensor in trainer.run().values())
