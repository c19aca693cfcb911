"""--accumulate: every schedule adds up the same micro-batches, and no more of them are under way than allowed."""

import copy
from itertools import islice

import networkx as nx
import pytest
import torch
from torch import nn
from torch.nn import functional

from lanework.engine import InputError, Settings
from tests.training import SCHEDULES, compile_for, conv, delays, head, make_trainer


def normed():
    torch.manual_seed(0)
    return nn.Sequential(conv(2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), conv(), nn.BatchNorm2d(4), head())


@pytest.mark.parametrize("schedule", [*SCHEDULES, "pipelined+branch-parallel"])
def test_each_schedule_is_the_plain_accumulating_loop_even_under_batch_norm(schedule, device, repeatable_kernels):
    trainer, settings = make_trainer(normed(), device, batch=10, accumulate=4, weight_decay=0.1, workers=3)
    twin = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.01, 0.9, weight_decay=0.1, fused=True)
    compiled = compile_for(trainer, schedule, settings)
    assert compiled.maths_note is None
    with compiled.start(delays(device, 0)) as executor, executor.on_its_cores():
        for step, (images, labels) in enumerate(islice(trainer.batches(), 3)):
            trainer.load((images, labels))
            torch.manual_seed(step)
            executor.step()
            torch.manual_seed(step)
            optimizer.zero_grad()
            for some, theirs in zip(images.split([3, 3, 2, 2]), labels.split([3, 3, 2, 2]), strict=True):
                (functional.cross_entropy(twin(some), theirs) * (len(some) / 10)).backward()
            optimizer.step()
            torch.testing.assert_close(trainer.model.state_dict(), twin.state_dict())
        assert compiled.check(executor).passed


@pytest.mark.parametrize("schedule", ["pipelined", "branch-parallel"])
@pytest.mark.parametrize("in_flight", [1, 2, 3])
def test_the_plan_keeps_to_the_micro_batches_in_flight(schedule, in_flight):
    trainer, settings = make_trainer(normed(), "cpu", accumulate=4, in_flight=in_flight)
    compiled = compile_for(trainer, schedule, settings)
    order, newest = nx.DiGraph(), {}
    for launch in compiled.plan.launches:
        order.add_edges_from((other, launch.operation) for other in (*launch.waits, *newest.get(launch.lane, ())))
        newest[launch.lane] = [launch.operation]
    origins = [operation.origin for operation in compiled.tape.operations]
    beside = {
        (origins[one].fragment, origins[one].phase, origins[other].fragment, origins[other].phase)
        for one in order
        for other in set(order) - nx.descendants(order, one) - nx.ancestors(order, one)
        if None not in (origins[one].fragment, origins[other].fragment)
    }
    assert max(later - earlier for earlier, _, later, _ in beside) == in_flight - 1
    assert ((0, "backward", 1, "forward") in beside) == (in_flight > 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accumulate": 4, "batch": 3}, "cannot be cut into 4 micro-batches"),
        ({"accumulate": 4, "fragments": 3}, "fragments are the micro-batches"),
        ({"accumulate": 4, "over": ("fragments",)}, "fragments are the micro-batches"),
        ({"in_flight": 3}, "needs --accumulate"),
    ],
)
def test_settings_that_contradict_it(changes, message):
    with pytest.raises(InputError, match=message):
        Settings.parse(network="test", **changes)
