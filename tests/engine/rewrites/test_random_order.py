"""A fused step must draw its random numbers, such as stochastic depth's masks, in the same order as eager."""

import pickle

import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

from lanework.engine.capture.recorder import record_once
from lanework.engine.rewrites.fusion.random_order import pin_draws
from lanework.engine.tape.tape import Key
from tests.training import Net, compile_for, conv, head, make_trainer, trace_passes


def random_net():
    def forward(m, x):
        x = m.stem(x)
        for layer in (m.first, m.second):
            x = x + m.skip(layer(x))
        return m.head(m.drop(x + torch.randn_like(x) * torch.rand(4, 1, 1, device=x.device)))

    torch.manual_seed(0)
    layers = {"first": conv(), "second": conv(), "skip": StochasticDepth(0.5, "row"), "drop": nn.Dropout(0.2)}
    return Net(forward, stem=conv(2), head=head(), **layers)


def test_each_draw_depends_on_the_previous_and_matches_eager():
    trainer, _ = make_trainer(random_net(), "cpu")
    one_pass, captured = trace_passes(trainer)
    pin_draws(captured.module.graph)
    captured.module.recompile()
    draws = captured.module.graph.find_nodes(op="call_function", target=torch.ops.lanework.draw.default)
    assert [draw.args[2] for draw in draws] == [None, *draws[:4]]
    outcomes = []
    for run in (lambda: captured.module(*captured.inputs), one_pass):
        with trainer.snapshot():
            outcomes.append(list(run()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_draw_with_no_tensor_argument_is_recorded_on_its_device():
    """Such a draw must not be mistaken for host work. The meta device stands in for a GPU."""
    device, call = torch.device("meta"), pickle.dumps(("aten.uniform_.default", ((), {}), ((3,), (1,), torch.float32)))

    def step():
        return {Key("result", "drawn"): torch.ops.lanework.draw(call.hex(), [], None, device)}

    recording = record_once(step, nn.Identity(), [], device)
    assert [operation.kind for operation in recording.tape.operations] == ["draw"] and not recording.graph_breaks


@pytest.mark.gpu
def test_a_fused_step_draws_what_eager_draws(without_tf32):
    trainer, settings = make_trainer(random_net(), "cuda")
    compiled = compile_for(trainer, "branch-parallel+fused", settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert compiled.fusion_note is None and check.passed and check.gradient_error < 1e-3, check.message
