from dataclasses import replace

import pytest
import torch
from torch import nn

from lanework.engine.device.cuda_driver import Driver
from lanework.engine.device.torch_private import spin
from lanework.engine.measure.cuda_timeline import trace_events
from lanework.engine.runtime.memsets import as_word, replace_memsets
from tests.training import Net, compile_for, head, make_trainer


@pytest.mark.parametrize(
    ("value", "element_bytes", "word"),
    [(0, 1, 0), (0xAB, 1, 0xABABABAB), (0xFFFFFFAB, 1, 0xABABABAB), (0x1234, 2, 0x12341234), (0x1234, 4, 0x1234)],
)
def test_an_element_is_repeated_over_a_word(value, element_bytes, word):
    assert as_word(value, element_bytes) == word


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "element_bytes", "start", "count", "replaced"),
    [
        ("cuMemsetD8Async", 1, 4, 4, 1),
        ("cuMemsetD16Async", 2, 8, 1030, 1),
        ("cuMemsetD32Async", 4, 12, 700_001, 1),
        ("cuMemsetD8Async", 1, 1, 8, 0),
        ("cuMemsetD8Async", 1, 4, 7, 0),
    ],
)
def test_the_kernel_fills_the_same_bytes_in_the_same_order(function, element_bytes, start, count, replaced):
    value = 0x01020304 % 256**element_bytes

    def after_a_replay(*, edited):
        memory, graph = torch.zeros(3_000_000, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(graph):
            spin(1_000_000)
            memory.fill_(7)
            stream = torch.cuda.current_stream().cuda_stream
            Driver("fill").call(function, memory.data_ptr() + start, value, count, stream)
            memory += 1
        assert not edited or replace_memsets(graph, -1) == replaced
        graph.replay()
        return memory.cpu()

    expected = after_a_replay(edited=False)
    assert (expected != 8).sum() == count * element_bytes
    assert torch.equal(after_a_replay(edited=True), expected)


@pytest.mark.gpu
def test_own_kernels_replace_every_memset_and_give_identical_weights():
    """A sum over a long column takes several blocks, whose counter PyTorch clears with a memset."""
    model = Net(lambda m, x: m.head(x) + m.long.sum(), head=head(2), long=nn.Parameter(torch.randn(2**22) / 2**11))
    trainer, settings = make_trainer(model, "cuda")
    with_own_kernels = compile_for(trainer, "branch-parallel+own-kernels", settings)

    def one_step(compiled):
        with trainer.snapshot(), compiled.start() as executor:
            names = [event.name for event in trace_events(executor.step, trainer.device) if "emset" in event.name]
            return names, torch.cat([weight.detach().flatten() for weight in trainer.parameters.values()])

    kernels, weights = one_step(with_own_kernels)
    memsets, expected = one_step(replace(with_own_kernels, tape=replace(with_own_kernels.tape, own_memsets=False)))
    assert memsets and "memset_words" not in memsets
    assert kernels == ["memset_words"] * len(memsets)
    assert torch.equal(weights, expected)
