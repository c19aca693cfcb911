"""A block that a network repeats is compiled once, and the spliced step still trains as eager's does."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lanework.engine import accelerate_module
from lanework.engine.errors import UnavailableError
from lanework.engine.rewrites.fusion import block_templates, fused_tape, repeated_blocks
from lanework.engine.rewrites.fusion.repeated_blocks import find_repeated_blocks
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, make_trainer, tape_of

pytestmark = pytest.mark.usefixtures("without_tf32")


def small_blocks_count():
    return patch.multiple(repeated_blocks, _MIN_SAVED_OPERATIONS=10, _MIN_BLOCK_OPERATIONS=10)


def block(rate=0.0, width=16, scale=0.5):
    def forward(m, x, gate):
        return x + scale * functional.dropout(m.down(m.up(x * gate).tanh()), rate)

    return Net(forward, up=nn.Linear(8, width), down=nn.Linear(width, 8))


def stack(blocks, call=lambda layer, x, gate: layer(x, gate)):
    def forward(m, images):
        x = functional.dropout(m.entry(images.flatten(1)), 0.2)
        gate = torch.linspace(1, 2, 8, device=x.device)
        for layer in m.blocks:
            x = call(layer, x, gate)
        # Only the order of the draws keeps this one after the blocks'.
        return m.out(x) * torch.rand(3, device=x.device)

    torch.manual_seed(0)
    return Net(forward, entry=nn.Linear(72, 8), blocks=nn.ModuleList(blocks), out=nn.Linear(8, 3))


def groups_in(model):
    tape = tape_of(make_trainer(model, "cpu")[0])
    with small_blocks_count():
        groups = find_repeated_blocks(tape)
    layers = ([{op.origin.layer.split(".")[1] for op in found.operations} for found in group] for group in groups)
    return ["".join(number for (number,) in group) for group in layers]


def test_blocks_are_alike_only_with_the_same_shapes_and_constants():
    assert groups_in(stack([block(), block(width=4), block(), block(scale=2), block(width=4), block()])) == [
        "025",
        "14",
    ]


def test_a_small_network_is_compiled_whole():
    assert find_repeated_blocks(tape_of(make_trainer(stack([block() for _ in range(4)]), "cpu")[0])) == []


def with_running_mean(layer):
    layer.up = nn.Sequential(layer.up, nn.BatchNorm1d(16))
    return layer


@pytest.mark.parametrize(
    "model",
    [
        lambda: stack([with_running_mean(block()) for _ in range(3)]),
        lambda: stack([block() for _ in range(3)], lambda layer, x, gate: layer(x, gate).mul_(2)),
        lambda: stack([block()] * 3),
    ],
    ids=["it changes a buffer", "its output is changed in place", "it is called several times"],
)
def test_a_block_that_cannot_be_cut_out_is_left_alone(model):
    assert groups_in(model()) == []


@pytest.mark.parametrize("checkpointed", [False, True])
@with_simulated_gpu
def test_the_spliced_step_passes_its_check_and_names_every_block(device, checkpointed):
    def call(layer, x, gate):
        return checkpoint(layer, x, gate, use_reentrant=False) if checkpointed else layer(x, gate)

    with small_blocks_count(), patch.object(fused_tape, "_fuse_whole", wraps=fused_tape._fuse_whole) as fuse:
        compiled = assert_fuses(stack([block(0.3) for _ in range(4)], call), device)
    template, outer = (len(call.args[0].operations) for call in fuse.call_args_list)
    assert template + outer < 0.8 * len(compiled.segment.tape.operations)
    products = Counter(op.origin.layer for op in compiled.tape.operations if op.kind in ("mm", "addmm"))
    assert len({products[f"blocks.{number}.up"] for number in range(4)}) == 1 and products["blocks.3.up"] >= 3


@with_simulated_gpu
def test_a_module_s_two_passes_are_spliced_too(device):
    def train(model):
        torch.manual_seed(1)
        for _ in range(9):
            model.zero_grad()
            model(torch.randn(4, 72, device=device)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    def build():
        torch.manual_seed(0)
        return stack([block(0.3) for _ in range(3)]).to(device)

    model = build()
    accelerate_module(model, schedule="branch-parallel", fuse=True)
    with small_blocks_count(), patch.object(fused_tape, "_fuse_whole", wraps=fused_tape._fuse_whole) as fuse:
        torch.testing.assert_close(train(model), train(build()), rtol=1e-4, atol=1e-5)
    assert fuse.call_count == 2


def test_every_block_is_compiled_if_a_template_cannot_be_used(monkeypatch):
    def refuse(*_):
        raise UnavailableError("a tensor between two blocks is not aligned")

    monkeypatch.setattr(block_templates, "_FusedTemplate", refuse)
    monkeypatch.setattr(fused_tape, "_require_fusable_device", lambda device: None)
    monkeypatch.setattr(fused_tape, "_fuse_whole", lambda tape, model: tape)
    model = stack([block() for _ in range(3)])
    tape = tape_of(make_trainer(model, "cpu")[0])
    with small_blocks_count():
        assert fused_tape.fuse(tape, model).operations == tape.operations
