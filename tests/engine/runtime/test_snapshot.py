"""Snapshots share their copies of large tensors, and must still restore every bit."""

import pytest
import torch

from lanework.engine.runtime.snapshot import Snapshot

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t(),
    "channels last": lambda x: x.view(2, 8, 64, -1).contiguous(memory_format=torch.channels_last),
    "with gaps": lambda x: x[:, ::2],
    "at an offset": lambda x: x[3:],
    "16-bit and unaligned": lambda x: x.bfloat16().view(-1)[1:-1],
    "an odd number of bytes": lambda x: (x > 0).view(-1)[:-1],
    "conjugate": lambda x: torch.complex(x, x).conj(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nested_snapshots_restore_their_own_values(device, layout):
    tensor = LAYOUTS[layout](torch.randn(512, 600, device=device))
    last = (-1,) * tensor.dim()
    tensor[last] = 1
    first = tensor.clone()
    with Snapshot([tensor]):
        tensor[last] = 0
        second = tensor.clone()
        with Snapshot([tensor]):
            tensor.fill_(1)
        assert torch.equal(tensor, second)
    assert torch.equal(tensor, first)


def test_unchanged_values_are_saved_once(device):
    weight = torch.randn(512, 600, device=device)
    outer, inner = Snapshot([weight]), Snapshot([weight])
    weight[100, 100] *= -1
    later = Snapshot([weight])
    addresses = [snapshot.saved_value(weight).data_ptr() for snapshot in (outer, inner, later)]
    assert addresses[0] == addresses[1] != addresses[2]
