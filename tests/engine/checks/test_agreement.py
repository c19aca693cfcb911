"""The check must fail for each way in which a schedule could quietly go wrong."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lanework.engine.checks import agreement, perturbation
from lanework.engine.checks.agreement import check_other_kernels, check_same_kernels
from lanework.engine.planning.placement import one_lane
from lanework.engine.runtime.launcher import start_executor
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import ExternKernel, Key, Operation
from tests.training import Net, compile_for, conv, head, make_trainer, two_branches


@pytest.fixture(params=["fp32", "bf16"])
def precision(request):
    return request.param


def check(damage, device, precision, schedule, **changes):
    torch.manual_seed(0)
    net = nn.Sequential(conv(2, 2), nn.BatchNorm2d(2), two_branches())
    trainer, settings = make_trainer(net, device, precision=precision, **changes)
    compiled = compile_for(trainer, schedule, settings)
    tape = damage(compiled.tape, trainer)
    graph = operation_graph(tape)
    with start_executor(tape, graph, one_lane(graph)) as executor:
        return check_same_kernels(compiled.segment, executor)


def without(tape, unwanted):
    return replace(tape, operations=tuple(op for op in tape.operations if not unwanted(op)))


def buffer_of(tape, tensor):
    address = tensor.untyped_storage().data_ptr()
    return next(buffer for buffer, storage in tape.persistent.items() if storage.data_ptr() == address)


@pytest.mark.parametrize("schedule", ["branch-parallel", "pipelined"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_sound_tape_passes(device, precision, schedule, optimizer):
    result = check(lambda tape, _: tape, device, precision, schedule, optimizer=optimizer)
    assert result.passed, result.message
    assert result.bit_identical or device == "cuda"


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_one_dropped_update_fails(device, precision, optimizer):
    def drop(tape, trainer):
        victim = buffer_of(tape, trainer.parameters["2.left.weight"])

        def spare(op):
            if not op.name.startswith("_fused"):
                return op
            keep = [view.buffer != victim for view in op.args[0]]
            return replace(op, args=tuple([v for v, k in zip(views, keep, strict=False) if k] for views in op.args))

        return replace(tape, operations=tuple(map(spare, tape.operations)))

    result = check(drop, device, precision, "serial", optimizer=optimizer, lr=1e-4)
    assert not result.passed
    assert "2.left.weight" in result.message


@pytest.mark.parametrize("kind", ["gradient", "update"])
def test_one_wrong_element_of_a_large_tensor_fails(device, kind):
    """Such a tensor is compared by its sketch."""
    net = nn.Sequential(conv(2, 64), conv(64, 64), head(64))
    trainer, settings = make_trainer(net, device)
    compiled = compile_for(trainer, "serial", settings)
    with compiled.start() as executor:
        step = executor.step

        def faulty_step():
            step()
            victim = executor.outputs[Key("gradient", "1.weight")] if kind == "gradient" else net[1].weight.detach()
            victim[5, 6, 1, 1] += 1e-2 * victim.norm()

        executor.step = faulty_step
        result = check_same_kernels(compiled.segment, executor)
    assert not result.passed and result.worst[0].name.startswith("1.weight")
    assert kind in {deviation.kind for deviation in result.worst}


@pytest.mark.parametrize(("error", "passes"), [(2**-8, True), (0.2, False)], ids=["rounding", "a fault"])
def test_attention_may_round_its_query_gradient_differently_beside_other_kernels(error, passes, monkeypatch):
    """The gradient of `shift` nearly cancels over the tokens, which magnifies that rounding."""

    def forward(m, x):
        tokens = m.embed(x.reshape(len(x), 1, -1, 2))
        query = tokens - tokens.mean(2, keepdim=True) + m.shift(torch.ones(1))
        query = query - 0.999 * query.mean(2, keepdim=True).float()
        return m.out(nn.functional.scaled_dot_product_attention(query, tokens, tokens).flatten(1))

    def is_attention_backward(operation):
        return "scaled_dot_product" in operation.kind and "backward" in operation.kind

    def disturb(gradient):
        noise = torch.rand(gradient.shape, generator=torch.Generator().manual_seed(5)) * 2 - 1
        gradient.copy_(gradient * (1 + error * noise))

    torch.manual_seed(0)
    net = Net(forward, embed=nn.Linear(2, 8), shift=nn.Linear(1, 8, bias=False), out=nn.Linear(36 * 8, 3))
    trainer, settings = make_trainer(net, "cpu", precision="bf16")
    compiled = compile_for(trainer, "serial", settings)
    operations = list(compiled.tape.operations)
    at, backward = next(item for item in enumerate(operations) if is_attention_backward(item[1]))
    kernel = ExternKernel("another order", disturb, ("gradient",), frozenset({"gradient"}))
    operations.insert(at + 1, Operation(kernel, backward.results[:1], {}, (), (), backward.origin))
    tape = replace(compiled.tape, operations=tuple(operations))
    with start_executor(tape, operation_graph(tape), one_lane(operation_graph(tape))) as executor:
        assert not check_same_kernels(compiled.segment, executor, compiled.tape).passed  # The CPU's has a fixed order.
        for module in (agreement, perturbation):
            monkeypatch.setattr(module, "adds_in_any_order", is_attention_backward)
        assert check_same_kernels(compiled.segment, executor, compiled.tape).passed == passes


def test_a_lost_fragment_fails(device, precision):
    def lose(tape, _):
        return without(tape, lambda op: op.name == "add_" and op.origin.phase == "backward" and op.origin.fragment == 7)

    result = check(lose, device, precision, "pipelined", batch=32, fragments=8)
    assert not result.passed
    assert result.worst[0].kind == "gradient"


def test_a_stale_batch_fails(device, precision):
    def freeze(tape, trainer):
        stale = {buffer_of(tape, tensor): tensor.clone().untyped_storage() for tensor in trainer.inputs}
        return replace(tape, persistent={**tape.persistent, **stale})

    assert not check(freeze, device, precision, "branch-parallel").passed


def test_statistics_that_go_elsewhere_fail(device, precision):
    def divert(tape, trainer):
        mean = trainer.model[1].running_mean
        return replace(tape, persistent={**tape.persistent, buffer_of(tape, mean): mean.clone().untyped_storage()})

    result = check(divert, device, precision, "serial")
    assert (result.passed, result.worst[0].name) == (False, "1.running_mean")


def test_lost_momentum_fails(device):
    def forget(tape, _):
        *rest, update = tape.operations
        return replace(tape, operations=(*rest, replace(update, kwargs={**update.kwargs, "momentum": 0.8})))

    assert not check(forget, device, "fp32", "serial").passed


def test_uneven_fragments_give_the_whole_batch_gradient(device):
    trainer, _ = make_trainer(two_branches(), device, batch=7)
    assert trainer.gradient_error_of_fragments(3) < 2e-3  # Equal weights would give 0.2.


def test_a_network_that_mixes_samples_is_noticed(device):
    net = Net(lambda m, x: m.head(m.stem(x - x.mean(0))), stem=conv(2), head=head())
    trainer, _ = make_trainer(net, device)
    assert trainer.gradient_error_of_fragments(4) > 0.1


def cut_check(damage, device, precision, overlapped_only=False):
    torch.manual_seed(0)
    trainer, settings = make_trainer(two_branches(), device, precision=precision, lanes=2)
    compiled = compile_for(trainer, "intra-layer", settings)
    sound = compiled.tape

    def start(tape):
        return start_executor(tape, operation_graph(tape), one_lane(operation_graph(tape)))

    with start(damage(sound)) as executor, start(sound if overlapped_only else damage(sound)) as alone:
        return check_other_kernels(compiled.segment, executor, alone)


def lose_a_part(tape):
    return without(tape, lambda op: op.name == "add_ (join)" and op.origin.layer == "left")


def test_other_kernels_pass_within_rounding(device, precision):
    result = cut_check(lambda tape: tape, device, precision)
    assert result.passed and result.gradient_error <= 2 * result.rounding_error + 1e-4 < 0.1


def test_a_lost_part_fails_against_eager(device, precision):
    result = cut_check(lose_a_part, device, precision)
    assert not result.passed and "differs from the recording of eager PyTorch" in result.message


def test_a_fault_of_overlap_alone_fails_against_the_same_kernels(device, precision):
    result = cut_check(lose_a_part, device, precision, overlapped_only=True)
    assert not result.passed and "the same kernels run one at a time" in result.message
