import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from lanework.engine import Settings, run_experiment
from lanework.engine.analysis.speedup import matched_share
from lanework.engine.capture.origins import OriginTracker
from lanework.engine.capture.recorder import record_once, run_extern_kernel
from lanework.engine.device.torch_private import compile_graph
from lanework.engine.kernels.rule import OwnKernel
from lanework.engine.kernels.workarounds import AVG_POOL_GRADIENT_BUG
from lanework.engine.rewrites import own_kernels
from lanework.engine.rewrites.fusion import fused_tape, graph_rewrites, opaque_ops
from lanework.engine.rewrites.fusion.allocations import allocate_late
from lanework.engine.rewrites.fusion.fx_graph import trace_graph
from lanework.engine.rewrites.fusion.graph_kernels import use_own_kernels
from lanework.engine.rewrites.fusion.graph_rewrites import cast_once
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import ExternKernel, Key, Origin
from tests.engine.kernels.own_steps import pretending_a_gpu
from tests.training import Net, compile_for, conv, delays, head, make_trainer, make_workload, tape_of, trace_passes


def inception(*extra):
    def unit(inputs):
        return nn.Sequential(conv(inputs, 16), nn.BatchNorm2d(16), nn.ReLU(inplace=True))

    torch.manual_seed(0)
    return Net(
        lambda m, x: m.head(m.last(torch.cat([m.left(y := m.stem(x)), m.right(y)], 1))),
        stem=unit(2),
        left=unit(16),
        right=nn.Sequential(nn.MaxPool2d(3, 1, 1), *unit(16)),
        last=nn.Sequential(*unit(32), *extra),
        head=head(16),
    )


def run_fused(device, *extra, **changes):
    values = {"network": "test", "batch": 8, "steps": 3, "schedules": ("branch-parallel",), "fuse": True}
    return run_experiment(make_workload(inception(*extra)), Settings.parse(**values | changes, device=device))


def test_the_traced_graph_trains_the_model_s_own_tensors_and_knows_its_layers():
    trainer, _ = make_trainer(inception(), "cpu")
    one_pass, traced = trace_passes(trainer)
    graph_rewrites.read_back_from_concatenations(traced.module.graph)
    traced.module.recompile()
    (joined,) = traced.module.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    assert [len(branch.users) for branch in joined.args[0]] == [1, 1]
    origins = {(origin.layer, origin.phase) for name, origin in traced.origins.items() if "convolution" in name}
    assert origins == {
        (layer, phase) for layer in ("stem.0", "left.0", "right.1", "last.0") for phase in ("forward", "backward")
    }

    trainer.load(list(zip(range(3), trainer.feed.batches(), strict=False))[-1][1])
    outcomes = []
    for passes in (lambda: traced.module(*traced.inputs), one_pass):
        with trainer.snapshot():
            outcomes.append((list(passes()), copy.deepcopy(trainer.state())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_value_that_python_reads_from_constants_is_a_constant_of_the_graph():
    """GPT-2 and Llama ask in this way whether their positions hold several packed sequences."""

    def forward(m, x):
        positions = torch.arange(6)
        packed = bool((positions.diff() != 1).any()) or not torch.equal(positions, positions.abs())
        return m.head(x * (positions.max().item() + positions.tolist()[1]) * (not packed))

    trainer, _ = make_trainer(Net(forward, head=head(2)), "cpu")
    one_pass, traced = trace_passes(trainer)
    assert not any(torch.Tag.data_dependent_output in getattr(n.target, "tags", ()) for n in traced.module.graph.nodes)
    torch.testing.assert_close(list(traced.module(*traced.inputs)), one_pass(), rtol=0, atol=0)


def test_one_kernel_rule_serves_tapes_and_graphs_alike():
    trainer, _ = make_trainer(
        inception(nn.AvgPool2d(3, 1, 1), nn.MaxPool2d((1, 3), 1, (0, 1))), "cpu", precision="bf16"
    )
    with pretending_a_gpu():
        on_tape = own_kernels.use_own_kernels(tape_of(trainer)).operations
    _, traced = trace_passes(trainer)
    graph = traced.module.graph
    use_own_kernels(graph, traced.origins, trainer.device)
    graph.lint()
    for operators in ([op.operator for op in on_tape], [node.target for node in graph.nodes]):
        assert [str(one).removesuffix(".default") for one in operators if "pool" in str(one)] == [
            *("lanework.max_pool", "lanework.average_pool", "aten.max_pool2d_with_indices"),
            *("aten.max_pool2d_with_indices_backward", "lanework.average_pool_backward", "lanework.max_pool_backward"),
        ]
    in_graph = [opaque_ops._CALLS[node.args[0]][0].operation for node in graph.nodes if "opaque" in str(node.target)]
    ours, theirs = (
        [(op.kind, op.origin.layer, op.argument("activation")) for op in operations if "norm" in op.kind]
        for operations in (on_tape, in_graph)
    )
    assert ours == theirs and len(ours) == 8
    others = {"cat": 1, "_to_copy": 11 + 5, "cross_entropy": 1, "cross_entropy_backward": 1}
    assert Counter(op.kind for op in in_graph if "norm" not in op.kind) == others


@pytest.mark.parametrize(
    ("work", "casts"),
    [
        pytest.param(lambda x: x.half() * x.half() + x.bfloat16(), 2, id="alike"),
        pytest.param(lambda x: x.half() * x.add_(1).half() * x.half(), 3, id="its input changes"),
        pytest.param(lambda x: x.half().t().add_(1) * x.half(), 2, id="one of them changes"),
        pytest.param(lambda x: (x.half(), x.half().t()), 2, id="they are given out"),
    ],
)
def test_casts_of_one_tensor_become_one_unless_something_could_tell(work, casts):
    module = make_fx(work)(torch.eye(2))
    cast_once(module.graph)
    module.recompile()
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default)) == casts
    torch.testing.assert_close(module(torch.eye(2)), work(torch.eye(2)))


@pytest.mark.parametrize(
    ("options", "tied", "left"),
    [({}, True, 0), ({"padding_idx": 2}, True, 0), ({}, False, 1), ({"scale_grad_by_freq": True}, True, 2)],
)
def test_an_embedding_s_rows_are_added_into_its_other_gradients(options, tied, left):
    def work():
        hidden = table(tokens).sin() * table(tokens.flip(1))
        scores = hidden @ table.weight.t() if tied else hidden
        return list(torch.autograd.grad(scores.square().sum(), table.weight))

    table, tokens = nn.Embedding(7, 3, **options), torch.tensor([[1, 2, 2, 5], [0, 1, 6, 1]])
    with (tracker := OriginTracker(table)).following():
        traced = trace_graph(work, tracker, tokens.device)
    graph_rewrites.scatter_into_sums(traced.module.graph, traced.origins)
    traced.module.recompile()
    assert traced.module.code.count("aten.embedding_dense_backward") == left
    torch.testing.assert_close(list(traced.module(*traced.inputs)), work())


def test_a_fused_kernel_is_not_named_after_the_later_call_that_reads_it(monkeypatch):
    """Inductor notes LayerNorm's backward above its forward kernel, and timelines showed that in the backward pass."""
    origins = {"native_layer_norm": Origin("norm", "forward"), "opaque_3": Origin("norm", "backward")}
    monkeypatch.setattr(fused_tape, "running_source_nodes", lambda: list(origins))
    assert fused_tape._running_origin(origins, {"opaque_3"}, fused=True).phase == "forward"
    assert fused_tape._running_origin(origins, {"opaque_3"}, fused=False).phase == "backward"


def test_views_of_an_own_kernel_s_result_survive_in_the_graph(monkeypatch):
    """The kernel is PyTorch's here. One view is taken before the ReLU, and one changes the result's shape in place."""

    def by_pytorch(
        kernel, source, residual, weight, bias, mean, variance, counter, momentum, eps, activation, *results
    ):
        computed = torch.native_batch_norm(source, weight, bias, mean, variance, True, momentum, eps)
        for result, value in zip(results[:3], (computed[0].relu(), *computed[1:]), strict=True):
            result.copy_(value)

    def work():
        early = (normalised := norm(images))[:, :2]
        normalised.relu_().transpose_(2, 3)
        return [early * 2, normalised + 1, normalised * 3]

    norm, images = nn.BatchNorm2d(4).requires_grad_(False), torch.randn(2, 3, 5, 4).permute(0, 3, 1, 2)
    with (tracker := OriginTracker(norm)).following():
        traced = trace_graph(work, tracker, images.device)
    use_own_kernels(traced.module.graph, traced.origins, images.device)
    traced.module.recompile()
    monkeypatch.setattr(OwnKernel, "__call__", by_pytorch)
    assert "opaque" in traced.module.code and "relu" not in traced.module.code
    torch.testing.assert_close(traced.module(*traced.inputs), work())


def test_branches_fill_their_slices_of_one_buffer_without_waiting_for_each_other():
    fill = ExternKernel("fused", lambda source, target: None, ("source", "target"), frozenset({"target"}))

    def step():
        fork = source + 1
        joined, own = (torch.empty_strided((4, 6), (6, 1)) for _ in range(2))
        run_extern_kernel(fill, (fork, joined[:, :2]))
        run_extern_kernel(fill, (fork, joined[:, 2:]))
        run_extern_kernel(fill, (joined, own))
        return {Key("result", "own"): own}

    source = torch.zeros(4, 6)
    tape = allocate_late(record_once(step, nn.Identity(), [source]).tape)
    assert [(op.name, len(op.creates)) for op in tape.operations] == [
        ("add", 0),
        ("empty", 1),
        ("fused", 0),
        ("fused", 0),
        ("fused", 1),
    ]
    graph = operation_graph(tape)
    assert [set(graph.pred[at]) for at in (1, 2, 3, 4)] == [{0}, {0, 1}, {0, 1}, {1, 2, 3}]


def test_a_cpu_says_that_it_cannot_and_runs_unfused():
    run = run_fused("cpu", profile=False)
    result = run.result("branch-parallel")
    assert run.status == "complete" and not result.fused and "CPU" in result.fusion_note
    assert any("ran unfused" in note for note in run.notes)


@pytest.mark.gpu
def test_a_failing_compiler_says_so_and_runs_unfused(monkeypatch):
    monkeypatch.setattr(fused_tape, "compile_graph", lambda *_: 1 / 0)
    run = run_fused("cuda", profile=False)
    assert run.status == "complete" and "ZeroDivisionError" in run.result("branch-parallel").fusion_note


@pytest.mark.gpu
def test_fused_kernels_overlap_and_name_their_layers():
    run = run_fused("cuda", nn.AvgPool2d(3, 1, 1), precision="bf16")
    result = run.result("branch-parallel")
    assert run.status == "complete" and result.fused and not run.baseline.fused, (run.error, run.notes)
    assert result.same_maths and AVG_POOL_GRADIENT_BUG.note not in run.notes and result.check.gradient_error < 0.2
    assert matched_share(result) >= 0.99 and len(result.timeline) < len(run.baseline.timeline)
    named = {(kernel.layer, kernel.phase) for kernel in result.timeline if kernel.name.startswith("batch_norm")}
    assert any(kernel.name.startswith("triton") and kernel.layer == "(loss)" for kernel in result.timeline)
    assert not {"cat", "_fused_sgd_"} & {operation.name for operation in result.operations}
    assert {(layer, phase) for layer in ("stem.1", "left.1", "right.2") for phase in ("forward", "backward")} <= named


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["branch-parallel", "pipelined"])
def test_fused_steps_agree_under_delays_with_dropout_and_adamw(schedule, without_tf32):
    trainer, settings = make_trainer(inception(nn.Dropout(0.3)), "cuda", fuse=True, optimizer="adamw")
    compiled = compile_for(trainer, schedule, settings)
    assert compiled.fusion_note is None
    with compiled.start(delays("cuda", 0)) as executor:
        check = compiled.check(executor)
    assert check.passed and check.gradient_error < 1e-3, check.message


@pytest.mark.gpu
def test_torch_compile_is_timed_in_the_same_rounds():
    run = run_fused("cuda", fuse=False, schedules=("auto",), plain_graph=True, compiled_peers=True, profile=False)
    assert run.status == "complete" and len(run.peers) == 3, run.error
    assert all(len(peer.rounds_ms) == len(run.baseline.rounds_ms) and peer.peak_memory_mib > 0 for peer in run.peers)


@pytest.mark.gpu
def test_an_unknown_operator_behind_many_forks_compiles():
    """Under torch 2.11 this took 2⁴⁰ steps, and so GoogLeNet and Inception never finished."""

    @torch.library.custom_op("lanework_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def forks(x):
        for _ in range(40):
            x = x @ x
        return [doubled(x)]

    doubled.register_fake(torch.empty_like)
    identity = torch.eye(32, device="cuda")
    compiled = compile_graph(make_fx(forks)(identity), [identity], {"fx_graph_cache": False})
    assert torch.equal(compiled(identity)[0], 2 * identity)
