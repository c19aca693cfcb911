import networkx as nx
import torch
from torch import nn

from lanework.engine.rewrites.early_updates import update_early
from lanework.engine.rewrites.split_gradients import split_weight_gradients
from lanework.engine.tape.effects import operation_graph
from tests.training import compile_for, conv, head, make_trainer, tape_of, two_branches


def chain_tape(device):
    return tape_of(make_trainer(nn.Sequential(conv(2), conv(), conv(), conv(), head()), device)[0])


def test_operations_know_their_layer_and_phase(device):
    tape = chain_tape(device)
    found = [(op.origin.layer, op.origin.phase) for op in tape.operations if op.name.startswith("convolution")]
    assert found == [(layer, "forward") for layer in "0123"] + [(layer, "backward") for layer in "3210"]
    assert (tape.operations[-1].name, tape.operations[-1].origin.phase) == ("_fused_sgd_", "update")


def test_only_updates_wait_for_a_weight_gradient(device):
    tape = split_weight_gradients(chain_tape(device))
    graph = operation_graph(tape)
    gradients = [index for index, op in enumerate(tape.operations) if op.role == "weight gradient"]
    assert len(gradients) == 4
    assert {tape.operations[after].origin.phase for index in gradients for after in nx.descendants(graph, index)} == {
        "update"
    }


def test_the_last_layer_is_updated_without_waiting_for_the_first_layers_gradient(device):
    tape = update_early(chain_tape(device))
    updates = [index for index, op in enumerate(tape.operations) if op.origin.phase == "update"]
    needs = {tape.operations[index].origin for index in nx.ancestors(operation_graph(tape), updates[0])}
    assert not any(origin.layer == "0" and origin.phase == "backward" for origin in needs)
    assert sum(len(tape.operations[index].args[0]) for index in updates) == 10


def test_compiling_leaves_all_state_as_it_was(device):
    net = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(), two_branches())
    trainer, settings = make_trainer(net, device, optimizer="adamw")
    before = {key: tensor.clone() for key, tensor in trainer.state().items()}
    random_state = trainer.snapshot().generator_states
    compile_for(trainer, "branch-parallel", settings)
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)
    torch.testing.assert_close(trainer.snapshot().generator_states, random_state, rtol=0, atol=0)
    assert not any(tensor.any() for (kind, _), tensor in before.items() if kind == "optimizer state")
