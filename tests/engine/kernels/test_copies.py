"""A view that is followed through a copy must name the same elements there."""

import random

import torch

from lanework.engine.kernels.copies import _in_copy
from lanework.engine.tape.tape import View, tensor_over


def shuffled(memory, choose):
    """Return a view of all 24 elements, with random sizes and a random order of dimensions."""
    sizes = choose.choice([[24], [4, 6], [2, 3, 4], [2, 2, 6], [2, 2, 2, 3], [1, 3, 8]])
    tensor = memory.view(choose.sample(sizes, len(sizes)))
    return tensor.permute(choose.sample(range(len(sizes)), len(sizes)))


def test_random_views_keep_their_elements_or_are_refused():
    choose, memory, followed = random.Random(0), torch.arange(24.0), 0
    for _ in range(2000):
        source, view = shuffled(memory, choose), shuffled(memory, choose)
        view = view[choose.randrange(len(view)) :]
        target = torch.cat([-torch.ones(source.shape), source.contiguous()], -1)[..., source.shape[-1] :]
        if moved := _in_copy(View.of(view), View.of(source), View.of(target, 1)):
            followed += 1
            assert torch.equal(tensor_over(target.untyped_storage(), moved), view)
    assert 200 < followed < 1800
