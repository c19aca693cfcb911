import pytest
from torch import nn

from lanework.engine import InputError
from lanework.engine.compiler.compiler import prepare
from lanework.engine.spec.schedules import order_schedules
from tests.training import conv, head, make_trainer


def test_serial_always_runs_and_references_come_first():
    assert order_schedules(["pipelined", " eager", "pipelined", ""]) == ("eager", "serial", "pipelined")


@pytest.mark.parametrize("name", ["fast", "pipelined+fast", "eager+pipelined", "pipelined+pipelined"])
def test_bad_names_are_refused(name):
    with pytest.raises(InputError, match=r"fast|Cannot combine"):
        order_schedules([name])


def test_a_stage_owns_its_layers_forward_and_backward(device):
    net = nn.Sequential(conv(2), nn.BatchNorm2d(4), conv(), nn.ReLU(), conv(), conv(), head())
    trainer, settings = make_trainer(net, device, fragments=4)
    prepared = prepare(trainer, "pipelined", settings)
    lanes = {}
    for launch in prepared.plan.launches:
        origin = prepared.tape.operations[launch.operation].origin
        if origin.layer.isdigit():
            lanes.setdefault(int(origin.layer), set()).add(launch.lane)
    assert all(len(used) == 1 for used in lanes.values())
    in_order = [min(lanes[layer]) for layer in sorted(lanes)]
    assert in_order == sorted(in_order) and len(set(in_order)) > 1


def test_batch_norm_does_not_make_a_fragment_wait_for_the_last_ones_backward(device):
    trainer, settings = make_trainer(nn.Sequential(conv(2), nn.BatchNorm2d(4), head()), device)
    prepared = prepare(trainer, "pipelined", settings)
    phases = [operation.origin.phase for operation in prepared.tape.operations]
    assert ("backward", "forward") not in {(phases[a], phases[b]) for a, b in prepared.graph.edges}
