from torch import nn

from tests.training import compile_for, conv, head, make_trainer


def test_a_layers_forward_and_backward_run_on_its_stages_lane(device):
    net = nn.Sequential(conv(2), nn.BatchNorm2d(4), conv(), nn.ReLU(), conv(), conv(), head())
    trainer, settings = make_trainer(net, device, fragments=4)
    compiled = compile_for(trainer, "pipelined", settings)
    lanes = {}
    for launch in compiled.plan.launches:
        origin = compiled.tape.operations[launch.operation].origin
        if origin.layer.isdigit():
            lanes.setdefault(int(origin.layer), set()).add(launch.lane)
    assert all(len(used) == 1 for used in lanes.values())
    in_order = [min(lanes[layer]) for layer in sorted(lanes)]
    assert in_order == sorted(in_order) and len(set(in_order)) > 1


def test_batch_norm_does_not_make_a_fragment_wait_for_the_previous_fragments_backward(device):
    trainer, settings = make_trainer(nn.Sequential(conv(2), nn.BatchNorm2d(4), head()), device)
    compiled = compile_for(trainer, "pipelined", settings)
    phases = [operation.origin.phase for operation in compiled.tape.operations]
    assert ("backward", "forward") not in {(phases[a], phases[b]) for a, b in compiled.graph.edges}
