"""A step that a replay would get wrong is refused, with the layer's name."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lanework.engine import Settings, run_experiment
from lanework.engine.capture.recorder import record_once
from lanework.engine.capture.replayable import unsupported_operations
from lanework.engine.errors import TapeError
from lanework.engine.tape.tape import LOSS_KEY
from tests.training import Net, conv, head, make_trainer, make_workload, tape_of


def record_with(forward, device):
    gate = Net(forward)
    gate.register_buffer("level", torch.ones(()))
    gate.calls, gate.memory = 0, 0
    trainer, _ = make_trainer(Net(lambda m, x: m.head(m.gate(m.stem(x))), stem=conv(2), gate=gate, head=head()), device)
    return tape_of(trainer)


def counts(m, x):
    m.calls += 1
    return x * m.calls


def counts_into_a_literal(m, x):
    m.calls += 1
    return x * torch.tensor([float(m.calls)], device=x.device)


def alternates(m, x):
    m.calls += 1
    return x.relu() if m.calls % 2 else x.tanh()


def switches_late(m, x):
    m.calls += m.training
    return x * (m.calls > 20)


def rebinds_a_buffer(m, x):
    m.level = x.detach().mean()
    return x


def rebinds_an_attribute(m, x):
    m.memory = m.memory * 0.9 + x.detach().mean()
    return x - m.memory


def reads_a_counting_buffer(m, x):
    m.level += 1
    return x if m.level < 1000 else -x


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: x if x.abs().sum() > 0 else -x, "reads a tensor's value"),
        (lambda m, x: x / x.max().item(), "reads a tensor's value"),
        (lambda m, x: x if x.flatten().tolist()[0] < 1e9 else -x, "tolist|to the CPU"),
        (lambda m, x: x if x.detach().cpu().numpy().sum() < 1e9 else -x, "numpy|to the CPU"),
        (lambda m, x: x + x[x > 0].sum(), "shape depends on values"),
        (lambda m, x: x * random.random(), "random"),
        (lambda m, x: x * torch.rand(()).item(), "reads a random number"),
        (rebinds_an_attribute, "is replaced"),
        (reads_a_counting_buffer, "reads a tensor's value"),
    ],
)
def test_refused(device, forward, cause):
    with pytest.raises(TapeError, match=f"layer 'gate'.*({cause})") as refusal:
        record_with(forward, device)
    line = refusal.value.graph_breaks[0].lines[0]
    assert line.path == __file__ and 0 <= line.number - forward.__code__.co_firstlineno <= 2


@pytest.mark.parametrize("forward", [counts, counts_into_a_literal, alternates, switches_late])
def test_a_python_counter_is_refused_at_its_line(device, forward):
    with pytest.raises(TapeError, match=r"it changes '(model\.gate|m)\.calls' in Python") as refusal:
        record_with(forward, device)
    assert refusal.value.graph_breaks[0].lines == ((__file__, forward.__code__.co_firstlineno + 1),)


def test_a_refused_network_trains_eagerly_as_a_plain_loop_would():
    """Lanework's trial steps must not have advanced the counter."""
    model = Net(lambda m, x: m.gate(m.head(x)), head=head(2), gate=Net(switches_late))
    model.gate.calls = 0
    run = run_experiment(make_workload(model), Settings.parse(network="test", device="cpu", batch=8, steps=24))
    (eager,) = run.results
    assert run.status == "failed" and "m.calls += m.training" in run.error
    assert [loss == pytest.approx(math.log(3)) for loss in eager.losses] == [True] * 20 + [False] * 4


def test_a_buffer_that_is_replaced_in_each_step_is_replaced_by_replays_too(device):
    def trained_level(schedule):
        gate = Net(rebinds_a_buffer)
        gate.register_buffer("level", torch.ones(()))
        torch.manual_seed(0)
        model = Net(lambda m, x: m.head(m.gate(x)), gate=gate, head=head(2))
        settings = Settings.parse(network="test", device=device, batch=8, steps=5, schedules=(schedule,), profile=False)
        levels = []

        def note_level(done, doing):
            if doing == f"{schedule}: training, step 5 of 5":
                levels.append(float(gate.level))

        run = run_experiment(make_workload(model), settings, on_progress=note_level)
        assert run.status == "complete" and gate.level == 1, run.error
        return levels

    assert trained_level("serial") == trained_level("eager") != [1.0]


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def numpy_s_generator(request):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param(0))
    yield
    np.random.set_bit_generator(usual)


def test_a_number_from_numpy_that_the_step_computes_with_is_refused(numpy_s_generator):
    """Normal numbers come in pairs. Taking the second, or drawing from another kind of generator, must show too."""
    net = Net(lambda m, x: m.stem(x) * np.random.randn(), stem=nn.Linear(2, 2))
    x = torch.ones(1, 2)
    for _ in range(2):
        (graph_break,) = record_once(lambda: {LOSS_KEY: net(x).sum()}, net, [x]).graph_breaks
        assert "NumPy's random numbers" in graph_break.cause


GENERATORS = {
    "python": lambda: random.Random(0),
    "numpy": lambda: np.random.default_rng(0),
    "legacy": lambda: np.random.RandomState(0),
}
UNSEEDED = [
    lambda m, x: x if np.random.default_rng().random() < 2 else -x,
    lambda m, x: x if random.Random().random() < 2 else -x,
    lambda m, x: x if random.SystemRandom().randrange(9) < 9 else -x,
]


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
@pytest.mark.parametrize("place", ["layer", "loss"])
def test_a_draw_from_a_private_generator_is_refused(make, place):
    """Both recordings take the same path, as most do under LayerDrop."""
    chance = make()
    if place == "layer":
        workload = make_workload(Net(lambda m, x: m.head(x if m.chance.random() < 2 else -x), head=head(2)))
        workload.model.chance = chance
    else:
        workload = replace(make_workload(head(2)), loss=lambda scores, y: scores.mean() * (chance.random() < 2))
    with pytest.raises(TapeError, match=r"it draws from '(model\.)?chance'") as refusal:
        tape_of(make_trainer(workload, "cpu")[0])
    assert refusal.value.graph_breaks[0].lines[0].path == __file__


@pytest.mark.parametrize("forward", UNSEEDED)
def test_a_draw_from_an_unseeded_generator_is_refused(forward):
    with pytest.raises(TapeError, match="a generator that the system seeds") as refusal:
        record_with(forward, "cpu")
    assert [one.lines[0].number for one in refusal.value.graph_breaks] == [forward.__code__.co_firstlineno]


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_generator_that_is_seeded_in_the_step_or_left_alone_is_no_graph_break(make):
    idle = make()
    tape = record_with(lambda m, x: x * (make().random() if m.training else idle.random()), "cpu")
    assert any(make().random() in operation.args[1:] for operation in tape.operations if operation.kind == "mul")


def test_every_graph_break_is_listed_at_once_with_its_line(device):
    def forward(m, x):
        size = x.abs().max().item()
        for _ in range(3):
            size += random.random()
        torch.manual_seed(1)
        return torch.dropout(x, 0.1, True) / size + x[x > 0].sum()

    with pytest.raises(TapeError) as refusal:
        record_with(forward, device)
    start = forward.__code__.co_firstlineno
    found = sorted((one.lines[0].number - start, one.cause.split()[1]) for one in refusal.value.graph_breaks)
    assert found == [(1, "reads"), (3, "draws"), (5, "makes"), (5, "seeds")]
    assert f"{__file__}, line {start + 1}: size = x.abs().max().item()" in str(refusal.value)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.sigmoid() if m.level > 0 else x,
        lambda m, x: x.sigmoid() * torch.arange(3, device=x.device).sum().item(),
        lambda m, x: x.sigmoid() if x.shape[1] == 4 else x,
    ],
)
def test_a_branch_on_what_never_changes_is_allowed(device, forward):
    assert "sigmoid" in {operation.name for operation in record_with(forward, device).operations}


@pytest.mark.gpu
def test_cudnn_rnn_dropout_is_refused():
    rnn = nn.LSTM(6, 8, 2, dropout=0.5, batch_first=True)
    trainer, _ = make_trainer(Net(lambda m, x: m.out(m.rnn(x[:, 0])[0][:, -1]), rnn=rnn, out=nn.Linear(8, 3)), "cuda")
    with pytest.raises(TapeError, match="layer 'rnn'"):
        tape_of(trainer)


@pytest.mark.parametrize(("dtype", "is_refused"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_grouped_product_is_refused_where_a_gpu_would_read_its_groups_on_the_host(dtype, is_refused):
    tokens, experts, ends = torch.ones(8, 8, dtype=dtype), torch.ones(2, 8, 8, dtype=dtype), torch.tensor([3, 8]).int()
    tape = record_once(lambda: {LOSS_KEY: torch._grouped_mm(tokens, experts, ends)}, nn.Module(), [tokens]).tape
    assert not any(unsupported_operations(tape))
    assert any(unsupported_operations(replace(tape, device=torch.device("cuda")))) == is_refused
