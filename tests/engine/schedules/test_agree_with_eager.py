"""Each schedule, with delays injected on its lanes, against a hand-written eager loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.training import SCHEDULES, Net, assert_trains_like_eager, conv, head, make_workload, two_branches

pytestmark = pytest.mark.usefixtures("repeatable_kernels")


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_each_precision_and_optimizer(device, schedule, precision, optimizer):
    assert_trains_like_eager(two_branches(), device, schedule, precision=precision, optimizer=optimizer)


def test_composed_schedule(device):
    _, compiled = assert_trains_like_eager(two_branches(), device, "pipelined+branch-parallel")
    assert (compiled.fragments, compiled.plan.urgent_lanes) == (2, (0,))


def test_in_place_relu_on_a_tensor_that_two_branches_share(device, schedule):
    def forward(m, x):
        shared = m.stem(x)
        before = shared * 2  # Must read it before the ReLU writes it.
        m.relu(shared)
        return m.head(m.left(before) + m.right(shared))

    net = Net(forward, stem=conv(2), relu=nn.ReLU(inplace=True), left=conv(), right=conv(), head=head())
    assert_trains_like_eager(net, device, schedule)


def test_writes_into_slices_of_one_buffer(device, schedule):
    def forward(m, x):
        joined = x.new_zeros(len(x), 4, 6, 6)
        joined[:, :2] = m.left(x)
        joined[:, 2:] = m.right(x)
        return m.head(joined)

    assert_trains_like_eager(Net(forward, left=conv(2, 2), right=conv(2, 2), head=head()), device, schedule)


def test_tied_weights(device, schedule):
    net = Net(
        lambda m, x: m.head(m.a(m.stem(x)).relu() + m.b(m.stem(-x))),
        stem=conv(2),
        a=conv(),
        b=conv(),
        head=head(),
    )
    net.b.weight = net.a.weight
    assert_trains_like_eager(net, device, schedule)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_unused_and_a_frozen_parameter_are_not_updated(device, schedule, optimizer):
    net = two_branches()
    net.unused = conv()
    net.left.weight.requires_grad_(False)
    before = net.unused.weight.clone(), net.left.weight.clone()
    assert_trains_like_eager(net, device, schedule, optimizer=optimizer)
    assert torch.equal(net.unused.weight.cpu(), before[0]) and torch.equal(net.left.weight.cpu(), before[1])


def test_dropout_in_parallel_branches(device, schedule):
    """The long branch comes second on the tape but first by priority; its mask must still be second."""
    net = Net(
        lambda m, x: m.head(m.short(y := m.stem(x)) + m.long(y)),
        stem=conv(2),
        short=nn.Sequential(conv(), nn.Dropout(0.5)),
        long=nn.Sequential(nn.Dropout(0.5), conv(), conv(), nn.Dropout2d(0.3), conv()),
        head=head(),
    )
    assert_trains_like_eager(net, device, schedule)


def test_batch_norm_statistics_after_step_one(device, schedule):
    """Guards against warm-up leaking into the statistics, and against their undeclared write."""
    net = Net(
        lambda m, x: m.head(m.norm(m.a(x)) + m.norm(m.b(x))),
        a=conv(2),
        b=conv(2),
        norm=nn.BatchNorm2d(4),
        head=head(),
    )
    _, compiled = assert_trains_like_eager(net, device, schedule, steps=1)
    assert net.norm.num_batches_tracked == 2 * compiled.fragments


def test_a_batch_that_the_fragment_count_does_not_divide(device):
    assert_trains_like_eager(two_branches(), device, "pipelined", batch=7, fragments=3)


def test_a_data_set_that_the_batch_size_does_not_divide(device, schedule):
    assert_trains_like_eager(make_workload(two_branches(), samples=13), device, schedule, steps=4, batch=5)


def test_literals_and_host_tensors(device, schedule):
    def forward(m, x):
        total = torch.tensor(1.0, device=x.device)
        total += x.mean()
        scale = torch.tensor([1.0, 2.0]).to(x.device).view(1, 2, 1, 1)
        return m.head(m.stem(x[:, [1, 0]] * scale * total * torch.tensor(0.5)))

    assert_trains_like_eager(Net(forward, stem=conv(2), head=head()), device, schedule)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention(device, schedule, precision):
    encoder = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.1, batch_first=True)
    net = Net(
        lambda m, x: m.out(m.encoder(m.embed(x.flatten(1, 2))).mean(1)),
        embed=nn.Linear(6, 16),
        encoder=encoder,
        out=nn.Linear(16, 3),
    )
    assert_trains_like_eager(net, device, schedule, precision=precision)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(device, schedule, kind):
    net = Net(lambda m, x: m.out(m.rnn(x[:, 0])[0][:, -1]), rnn=kind(6, 8, batch_first=True), out=nn.Linear(8, 3))
    assert_trains_like_eager(net, device, schedule)


BLOCKS = {
    "conv": conv,
    "point": lambda: conv(size=1),
    "normed": lambda: nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
    "dropout": lambda: nn.Dropout(0.2),
    "pool": lambda: nn.AvgPool2d(3, 1, 1),
    "tanh": nn.Tanh,
}


class RandomNet(nn.Module):
    """Each node joins two earlier nodes, by sum or by concatenation, and applies a block."""

    def __init__(self, nodes):
        super().__init__()
        self.nodes, self.stem, self.head = nodes, conv(2), head()
        self.blocks = nn.ModuleList(BLOCKS[block]() for block, *_ in nodes)

    def forward(self, x):
        values = [self.stem(x)]
        for block, (_, first, second, concatenate) in zip(self.blocks, self.nodes, strict=True):
            a, b = values[first % len(values)], values[second % len(values)]
            values.append(block(torch.cat([a[:, :2], b[:, 2:]], 1) if concatenate else a + b))
        return self.head(sum(values[-3:]))


NODES = st.tuples(st.sampled_from(sorted(BLOCKS)), st.integers(0, 9), st.integers(0, 9), st.booleans())


@settings(max_examples=15)
@given(st.lists(NODES, min_size=2, max_size=8), st.integers(2, 6), st.integers(2, 4), st.integers(0, 99))
def test_random_branching_networks(device, schedule, nodes, lanes, fragments, seed):
    torch.manual_seed(seed)
    assert_trains_like_eager(RandomNet(nodes), device, schedule, 2, seed, lanes=lanes, fragments=fragments)
