"""--accumulate: every schedule accumulates the same micro-batches, and respects the --in-flight limit."""

import copy
from itertools import islice

import networkx as nx
import pytest
import torch
from torch import nn
from torch.nn import functional

from lanework.engine import InputError, Settings
from tests.training import SCHEDULES, compile_for, conv, delays, head, make_trainer


def batch_norm_network():
    torch.manual_seed(0)
    return nn.Sequential(conv(2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), conv(), nn.BatchNorm2d(4), head())


@pytest.mark.parametrize("schedule", [*SCHEDULES, "pipelined+branch-parallel"])
def test_each_schedule_is_the_plain_accumulating_loop_even_under_batch_norm(schedule, device, repeatable_kernels):
    trainer, settings = make_trainer(batch_norm_network(), device, batch=10, accumulate=4, weight_decay=0.1, workers=3)
    reference = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01, 0.9, weight_decay=0.1, fused=True)
    compiled = compile_for(trainer, schedule, settings)
    assert compiled.result_note is None
    with compiled.start(delays(device, 0)) as executor, executor.limited_to_lane_cores():
        for step, (images, labels) in enumerate(islice(trainer.batches(), 3)):
            trainer.load((images, labels))
            torch.manual_seed(step)
            executor.step()
            torch.manual_seed(step)
            optimizer.zero_grad()
            for inputs, targets in zip(images.split([3, 3, 2, 2]), labels.split([3, 3, 2, 2]), strict=True):
                (functional.cross_entropy(reference(inputs), targets) * (len(inputs) / 10)).backward()
            optimizer.step()
            torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict())
        assert compiled.check(executor).passed


@pytest.mark.parametrize("schedule", ["pipelined", "branch-parallel"])
@pytest.mark.parametrize("in_flight", [1, 2, 3])
def test_the_plan_respects_the_limit_on_micro_batches_in_flight(schedule, in_flight):
    trainer, settings = make_trainer(batch_norm_network(), "cpu", accumulate=4, in_flight=in_flight)
    compiled = compile_for(trainer, schedule, settings)
    order = nx.DiGraph()
    last_on_lane = {}
    for launch in compiled.plan.launches:
        order.add_edges_from((other, launch.operation) for other in (*launch.waits, *last_on_lane.get(launch.lane, ())))
        last_on_lane[launch.lane] = [launch.operation]
    origins = [operation.origin for operation in compiled.tape.operations]
    concurrent = {
        (origins[operation].fragment, origins[operation].phase, origins[other].fragment, origins[other].phase)
        for operation in order
        for other in set(order) - nx.descendants(order, operation) - nx.ancestors(order, operation)
        if None not in (origins[operation].fragment, origins[other].fragment)
    }
    assert max(later - earlier for earlier, _, later, _ in concurrent) == in_flight - 1
    assert ((0, "backward", 1, "forward") in concurrent) == (in_flight > 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accumulate": 4, "batch": 3}, "cannot be cut into 4 micro-batches"),
        ({"accumulate": 4, "fragments": 3}, "fragments are the micro-batches"),
        ({"accumulate": 4, "over": ("fragments",)}, "fragments are the micro-batches"),
        ({"in_flight": 3}, "needs --accumulate"),
    ],
)
def test_settings_that_conflict_with_accumulation_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Settings.parse(network="test", **changes)
