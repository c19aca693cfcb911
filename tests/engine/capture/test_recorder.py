"""What the dispatcher does not show, and a tape must hold all the same."""

import ctypes

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lanework.engine import Settings, run_experiment
from lanework.engine.errors import UnreplayableError
from tests.interpreter import in_interpreter
from tests.training import Net, assert_trains_like_eager, compile_for, conv, head, make_trainer, make_workload

pytestmark = pytest.mark.usefixtures("repeatable_kernels")


def around(gate):
    torch.manual_seed(0)
    return Net(lambda m, x: m.head(m.gate(m.stem(x))), stem=conv(2), gate=gate, head=head())


def assert_checks_out(model, device, schedule="branch-parallel"):
    trainer, settings = make_trainer(model, device)
    compiled = compile_for(trainer, schedule, settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert check.passed and check.bit_identical, check.message
    return compiled


@pytest.mark.parametrize("schedule", ["branch-parallel", "pipelined", "batch-parallel"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(device, schedule, reentrant):
    def forward(m, x):
        for block in (m.first, m.second):
            x = checkpoint(block, x, use_reentrant=reentrant)
        return m.last(x)

    blocks = {name: nn.Sequential(nn.Dropout(0.4), conv(), nn.Dropout(0.2), nn.Tanh()) for name in ("first", "second")}
    assert_trains_like_eager(around(Net(forward, last=nn.Dropout(0.1), **blocks)), device, schedule)
    assert_checks_out(around(Net(forward, last=nn.Dropout(0.1), **blocks)), device, schedule)


def test_lazy_conjugates_and_negatives_are_kept(device):
    def forward(m, x):
        z = torch.fft.fft(x)
        return (z @ z.mH).real + (z * z.roll(1, 0).conj()).imag + z.conj().imag

    assert_trains_like_eager(around(Net(forward)), device, "branch-parallel", lr=1e-4)


def test_each_schedule_starts_from_the_same_private_generator_and_plain_tensor(device):
    def forward(m, x):
        m.level.mul_(0.5).add_(x.detach().mean())
        return x - m.level + torch.randn(x.shape, generator=m.generator, device=x.device)

    gate = Net(forward)
    gate.level, gate.generator = torch.ones((), device=device), torch.Generator(device).manual_seed(3)
    before = gate.generator.get_state()
    values = {"batch": 8, "steps": 4, "device": device, "profile": False, "schedules": ("eager", "branch-parallel")}
    model = around(gate)
    model.gate = Net(lambda m, x: m.inner(x) if m.training else x, inner=gate)
    run = run_experiment(make_workload(model), Settings.parse(network="test", **values))
    assert run.status == "complete" and len({result.losses for result in run.results}) == 1, run.error
    assert gate.level == 1 and torch.equal(gate.generator.get_state(), before)


def test_a_compiled_model_is_recorded_as_plain_pytorch(device):
    def backend(graph, inputs):
        raise AssertionError("nothing needs compiling")

    compiled = assert_checks_out(around(torch.compile(nn.Sequential(conv(), nn.Dropout(0.3)), backend=backend)), device)
    assert "gate._orig_mod.0" in {operation.origin.layer for operation in compiled.tape.operations}


def assert_a_triton_kernel_replays(device):
    from tests.triton_kernel import scaled

    compiled = assert_checks_out(around(Net(lambda m, x: scaled(x, 3.0))), device)
    launches = [op.origin for op in compiled.tape.operations if op.kind == "scale"]
    assert [(origin.layer, origin.phase) for origin in launches] == [("gate", "forward"), ("gate", "backward")]


def test_a_triton_kernel_that_is_launched_directly(device):
    pytest.importorskip("triton")
    if device == "cuda":
        return assert_a_triton_kernel_replays(device)
    in_interpreter(assert_a_triton_kernel_replays, device)


def test_a_write_through_data_ptr_is_refused_as_that():
    def forward(m, x):
        copy = torch.empty_like(x)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), x.nbytes)
        return x + copy

    with pytest.raises(UnreplayableError, match=r"layer 'gate': something outside PyTorch's dispatcher") as refusal:
        assert_checks_out(around(Net(forward)), "cpu")
    assert [line.number - forward.__code__.co_firstlineno for line in refusal.value.graph_breaks[0].lines] == [1, 3]


@pytest.mark.parametrize("layer", [nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4)])
def test_normalising_each_sample_alone_keeps_the_maths_of_fragments(device, layer, without_tf32):
    trainer, settings = make_trainer(around(layer), device)
    assert compile_for(trainer, "pipelined", settings).result_note is None


def test_a_weight_that_is_first_reached_through_its_storage_is_still_state(device):
    """cuDNN's RNNs read their flattened weights in this way."""

    def forward(m, x):
        alias = torch.empty(0, device=x.device).set_(m.inner.bias.untyped_storage())
        return m.inner(x + alias.sum())

    compiled = assert_checks_out(around(Net(forward, inner=conv())), device)
    assert "set_" not in {operation.kind for operation in compiled.tape.operations}
