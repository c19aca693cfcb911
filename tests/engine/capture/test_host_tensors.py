"""A GPU step's draws on the CPU. The meta device stands in for the GPU, and its tape is then run on the CPU."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lanework.engine.capture.data_dependent_reads import classify_reads
from lanework.engine.capture.draws.host_draws import CallDraws
from lanework.engine.capture.recorder import record_once
from lanework.engine.runtime.buffers import Buffers
from lanework.engine.tape.tape import LOSS_KEY

CPU = torch.device("cpu")
COUNT = torch.zeros(())


def record_on(device, function):
    x = torch.ones(4, 3, device=device)
    return record_once(lambda: {LOSS_KEY: function(x)}, nn.Identity(), [x])


def replay_on_cpu(recording, x):
    """Return the result, or None if a guard fails."""
    tape, draws, call = recording.tape, recording.draws, CallDraws()
    if not draws.hold(call):
        return None
    statics = {buffer: torch.empty_like(tensor, device=CPU) for buffer, tensor in draws.static_buffers.items()}
    draws.commit(call.outcomes[draws], list(statics.values()))
    tensors = statics | dict.fromkeys(recording.input_buffers, x)
    assert tensors.keys() == tape.persistent.keys()
    operations = [
        replace(op, kwargs={**op.kwargs, "device": CPU}) if "device" in op.kwargs else op for op in tape.operations
    ]
    persistent = {buffer: tensor.untyped_storage() for buffer, tensor in tensors.items()}
    buffers = Buffers(replace(tape, device=CPU, operations=tuple(operations), persistent=persistent))
    for operation in operations:
        buffers.run(operation)
    return buffers.take_outputs()[LOSS_KEY]


def branches(x):
    if torch.rand([]) < 0.5:
        x = x + torch.randn(3).to(x.device)
    return x * 2 if random.random() < 0.5 else x * 3


def mixes(x):
    share = torch.distributions.Beta(torch.rand([]) + 0.5, 1.0).sample()
    return share * x + (1 - share) * x[torch.randperm(4)] + x.bfloat16() * share


def changes_its_tensors(x):
    mask = torch.tensor([[0.0] * 3] * 4)
    mask[torch.randint(4, (2,))] = 1
    noise = torch.FloatTensor(3).uniform_()
    x = x * mask.to(x.device) + noise.to(x.device, copy=True)
    return x * noise.mul_(2).to(x.device)


def recomputes(x):
    leaf = x.clone().requires_grad_()
    checkpoint(lambda t: t * torch.rand(3).to(t.device) * t, leaf, use_reentrant=False).sum().backward()
    return leaf.grad * torch.rand(3).to(x.device)


@pytest.mark.parametrize("function", [branches, mixes, changes_its_tensors, recomputes])
def test_the_two_tapes_give_eager_s_result_and_random_state(function):
    recording, x = record_on("meta", function), torch.arange(12.0).view(4, 3) / 7
    assert not recording.graph_breaks
    replays = 0
    for seed in range(16):
        outcomes = []
        for replayed in (False, True):
            torch.manual_seed(seed)
            random.seed(seed)
            result = replay_on_cpu(recording, x) if replayed else None
            replays += result is not None
            outcomes.append((function(x) if result is None else result, torch.get_rng_state(), random.random()))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert 0 < replays < 16 if function is branches else replays == 16


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x / torch.rand([]), "gives div a scalar that it drew on the CPU"),
        (lambda x: x * len(torch.rand(4).nonzero()), "shape depends on values"),
        (lambda x: x * torch.rand(3).numpy().sum(), "reads a random number in Python"),
        (lambda x: x * COUNT.add_(torch.rand([]) < 0), "changes a CPU tensor that it did not make"),
        (lambda x: torch.rand(3), "returns a tensor that it drew on the CPU"),
        (lambda x: x * torch.rand([], generator=torch.manual_seed(12345)), "seeds a random generator"),
    ],
)
def test_refused(device, function, cause):
    torch.manual_seed(0)
    recording = record_on(device, function)
    reads = classify_reads(recording.tape, recording.reads, recording.input_buffers, [], recording.draws)
    (graph_break,) = *recording.graph_breaks, *reads.graph_breaks
    assert cause in graph_break.cause and graph_break.lines[0] == (__file__, function.__code__.co_firstlineno)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_drawn_scalar_gives_the_same_bits_from_the_gpu_s_memory(dtype):
    def function(x):
        share = torch.rand([])
        return (share * x + share - share * 3) * (share - x)

    x = torch.randn(4096, device="cuda").to(dtype)
    recording = record_once(lambda: {LOSS_KEY: function(x)}, nn.Identity(), [x])
    assert not recording.graph_breaks
    torch.manual_seed(1)
    expected = function(x)
    torch.manual_seed(1)
    assert recording.draws.draw()
    buffers = Buffers(recording.tape)
    for operation in recording.tape.operations:
        buffers.run(operation)
    assert torch.equal(buffers.take_outputs()[LOSS_KEY], expected)
