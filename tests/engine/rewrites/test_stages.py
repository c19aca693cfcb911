"""A user's step, fused by `accelerate`, and the views that its stages rebuild."""

import gc
import os
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, strategies
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lanework.engine import load_run
from lanework.engine.capture.origins import OriginTracker
from lanework.engine.capture.recorder import record_once
from lanework.engine.checks.planted_errors import with_error
from lanework.engine.compiler import search
from lanework.engine.compiler.compiled_segment import CompiledSegment
from lanework.engine.planning.placement import one_lane
from lanework.engine.prediction.emulation.emulated_gpu import emulated_gpu
from lanework.engine.rewrites.fusion import fused_tape, stages
from lanework.engine.rewrites.fusion.division import divide_into_stages
from lanework.engine.rewrites.fusion.fx_graph import trace_graph
from lanework.engine.rewrites.fusion.process_state import compiling
from lanework.engine.rewrites.fusion.views import can_derive, derive_view
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import LOSS_KEY, View
from tests.loops import Loop, layers, train
from tests.simulated_gpu import with_simulated_gpu
from tests.training import Net, conv, head, make_trainer, tape_of

pytestmark = pytest.mark.usefixtures("without_tf32")

OPTIONS = {"schedule": "branch-parallel", "lanes": 2, "fuse": True}


def view_of(tensor):
    return View(0, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)


@given(strategies.data())
def test_a_derived_view_has_the_same_elements(data):
    shapes = strategies.sampled_from([(24,), (2, 3, 4), (4, 1, 6), (2, 2, 3, 2), (1, 24)])
    memory = torch.arange(24.0)
    base, wanted = (memory.view(data.draw(shapes)) for _ in range(2))
    base, wanted = (x.permute(data.draw(strategies.permutations(range(x.dim())))) for x in (base, wanted))
    for dimension, size in enumerate(wanted.shape):
        start = data.draw(strategies.integers(0, size - 1))
        wanted = wanted.narrow(dimension, start, data.draw(strategies.integers(1, size - start)))
    wanted = wanted.expand([3 if size == 1 and data.draw(strategies.booleans()) else size for size in wanted.shape])
    derived = derive_view(base, view_of(base), view_of(wanted))
    assert torch.equal(derived, wanted) and derived.data_ptr() == wanted.data_ptr()


@given(
    dimensions=strategies.lists(strategies.tuples(strategies.integers(1, 4), strategies.integers(0, 13)), max_size=3),
    offset=strategies.integers(0, 30),
)
def test_any_strides_within_the_tensor_are_derived(dimensions, offset):
    memory = torch.arange(200.0)
    base = memory[5:65].view(3, 4, 5).permute(2, 0, 1)
    wanted = memory.as_strided([size for size, _ in dimensions], [stride for _, stride in dimensions], offset)
    derived = derive_view(base, view_of(base), view_of(wanted))
    if wanted.min() >= 5 and wanted.max() < 65:
        assert torch.equal(derived, wanted) and derived.data_ptr() == wanted.data_ptr()
    else:
        assert derived is None


def test_the_views_of_attention_and_of_a_concatenation_are_derived():
    projection, joined = torch.randn(8, 18), torch.randn(2, 3, 3, 7).permute(0, 3, 1, 2)
    keys = projection.view(2, 4, 18)[..., 6:12].unflatten(2, (3, 2)).transpose(1, 2)
    for base, wanted in ((projection, keys), (projection, projection.t()), (joined, joined[:, 2:5])):
        assert can_derive(view_of(base), view_of(wanted), writable=True)
        assert torch.equal(derive_view(base, view_of(base), view_of(wanted)), wanted)


@contextmanager
def compiled_graphs():
    """Yield a list of the graphs that go to Inductor."""
    graphs = []
    compile_graph = fused_tape.compile_graph

    def noting(module, *arguments):
        graphs.append(module)
        return compile_graph(module, *arguments)

    with patch.object(fused_tape, "compile_graph", noting):
        yield graphs


def planting(error):
    """Let `error` edit each graph on its way to Inductor. It takes the place of pinning draws, which these lack."""
    return patch.object(fused_tape, "pin_draws", error)


def clipped(device):
    model = layers(device, nn.BatchNorm1d(12), nn.Dropout(0.2))
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.zeros(12, device=device)

    def step(x, y):
        logits = model(x)
        loss = functional.cross_entropy(logits, y) + logits[:, 1:].t().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        average.lerp_(model[0].bias.detach(), 0.1)
        return loss.detach()

    return Loop(device, model, optimizer=optimizer, step=step, watched=average.clone)


def adversarial(device):
    """The second backward pass needs what the first forward pass saved, and the critic's new weights."""
    model = nn.ModuleList([layers(device), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)])
    (generator, critic), optimizers = model, [torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in model]

    def step(x, y):
        model.zero_grad()
        made = generator(x)
        (critic(made.detach()) - critic(x[:, :3])).sigmoid().mean().backward()
        optimizers[1].step()
        loss = -critic(made).sigmoid().mean()
        loss.backward()
        optimizers[0].step()
        return loss.detach()

    return Loop(device, model, optimizer=optimizers, step=step)


def scaled(device):
    """Its optimizer stays a host call, and what the scaler found is needed after that."""
    model, scaler = layers(device), torch.amp.GradScaler(device, init_scale=8.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return Loop(device, model, optimizer=optimizer, step=step)


def padded(device):
    """A tensor with gaps has views that only `as_strided` gives, and an `out=` argument grows."""
    model = layers(device)

    def loss(x, y):
        with_gaps = torch.empty_strided((5, 6), (8, 1), device=device).copy_(x.sin())
        grown = torch.mul(with_gaps.t()[1:].t(), 2, out=x.new_empty(0))
        return functional.cross_entropy(model(functional.pad(grown, (0, 1)) + with_gaps), y)

    return Loop(device, model, loss)


@pytest.mark.parametrize(("make", "passes"), [(clipped, 1), (adversarial, 2), (scaled, 1), (padded, 1)])
@with_simulated_gpu
def test_a_fused_step_follows_the_plain_one(device, make, passes):
    with compiled_graphs() as graphs:
        actual, ran, step = train(make, device, 8, **OPTIONS)
    assert "unfused" not in step.explain(), step.explain()
    torch.testing.assert_close(actual, train(make, device, 8)[0], rtol=1e-4, atol=1e-5)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel+fused", (ran, step.schedule)
    assert len(graphs) == passes, len(graphs)
    assert not any("as_strided" in graph.code or "foreach" in graph.code for graph in graphs)


def spoil_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default):
        node.target = torch.ops.aten.sigmoid_backward.default


@with_simulated_gpu
def test_only_the_layers_around_a_wrong_kernel_run_unfused(device):
    def make(device):
        return Loop(device, layers(device, *(layer for _ in range(4) for layer in (nn.Linear(12, 12), nn.SiLU()))))

    with planting(spoil_tanh):
        actual, ran, step = train(make, device, 6, **OPTIONS)
    torch.testing.assert_close(actual, train(make, device, 6)[0], rtol=1e-4, atol=1e-5)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel+fused", step.explain()
    assert "Some layers run unfused" in step.explain() and "layer '9'" in step.explain()
    operations = step._cache.entries[-1].compiled.main.tape.operations
    kinds = [operation.kind for operation in operations]
    assert "tanh_backward" in kinds and kinds.count("silu_backward") <= 1  # The one between two suspects may stay.


def racing(kind):
    """Make the first operation of this kind wrong, in any plan with several lanes."""
    start = CompiledSegment.start

    def start_with_a_race(compiled, *args):
        kinds = [operation.kind for operation in compiled.tape.operations]
        if compiled.plan.lanes > 1 and kind in kinds:
            tape = with_error(compiled.tape, kinds.index(kind), 0.05)
            graph = operation_graph(tape)
            compiled = replace(compiled, tape=tape, graph=graph, plan=one_lane(graph))
        return start(compiled, *args)

    return patch.object(CompiledSegment, "start", start_with_a_race)


@with_simulated_gpu
def test_fused_kernels_that_differ_only_when_they_overlap_run_on_one_lane(device):
    with racing("fused"):
        actual, ran, step = train(deep, device, 6, **OPTIONS)
    torch.testing.assert_close(actual, train(deep, device, 6)[0], rtol=1e-4, atol=1e-5)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel+fused", step.explain()
    assert "runs without overlap" in step.explain() and step._cache.entries[-1].compiled.main.plan.lanes == 1


def test_auto_gives_up_an_overlap_that_changes_the_result(device):
    def on_two_lanes(searcher):
        return searcher._compile(search._ScheduleCandidate(ScheduleSpec.parse("branch-parallel"), 2))

    with racing("tanh"), patch.object(search.Searcher, "choose", on_two_lanes):
        actual, ran, step = train(deep, device, 6, schedule="auto")
    torch.testing.assert_close(actual, train(deep, device, 6)[0], rtol=0, atol=0)
    assert ran == [0, 1, 2] and "runs without overlap" in step.explain()
    main = step._cache.entries[-1].compiled.main
    assert main.recipe.place(main.graph, switches=main.recipe.switches).lanes == 1  # As another shape is planned.


@with_simulated_gpu
def test_a_wrong_kernel_gives_way_to_pytorchs(device):
    def make(device):
        return Loop(device, layers(device))

    with planting(spoil_tanh):
        actual, ran, step = train(make, device, 6, **OPTIONS)
    torch.testing.assert_close(actual, train(make, device, 6)[0], rtol=1e-6, atol=1e-7)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel"
    assert "the step ran unfused: the fused kernels failed their check" in step.explain()


def deep(device):
    repeated = [layer for _ in range(3) for layer in (nn.Linear(12, 12), nn.Tanh())]
    return Loop(device, layers(device, *repeated, nn.Softplus()))


@with_simulated_gpu
def test_only_the_part_that_inductor_fails_on_runs_unfused(device):
    def fail_on_softplus(graph):
        if graph.find_nodes(op="call_function", target=torch.ops.aten.softplus_backward.default):
            raise NotImplementedError("no lowering")

    with planting(fail_on_softplus):
        actual, ran, step = train(deep, device, 6, **OPTIONS)
    torch.testing.assert_close(actual, train(deep, device, 6)[0], rtol=1e-4, atol=1e-5)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel+fused"
    (count,) = re.findall(r"runs unfused: (\d+) operations .* NotImplementedError: no lowering", step.explain())
    assert int(count) <= 8


@with_simulated_gpu
def test_a_stage_is_traced_with_real_indices_from_an_earlier_one(device):
    """On a GPU, an index that is out of bounds would end the process."""

    def make(device):
        model = deep(device).model

        def loss(x, y):
            logits = model(x)
            (order,) = torch._foreach_add([logits.detach().sum(1).argsort()], 100)  # Inductor does not get this.
            return functional.cross_entropy(logits[order - 100].tanh(), y)

        return Loop(device, model, loss)

    actual, _, step = train(make, device, 4, **OPTIONS)
    torch.testing.assert_close(actual, train(make, device, 4)[0], rtol=1e-4, atol=1e-5)
    assert step.schedule == "branch-parallel+fused" and "unfused" not in step.explain(), step.explain()


def checkpointed(device):
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.GELU()) for _ in range(2)]
    model = nn.ModuleList([*blocks, layers(device)]).to(device)

    def loss(x, y):
        for block in blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return functional.cross_entropy(model[-1](x), y)

    return Loop(device, model, loss)


@with_simulated_gpu
def test_checkpointing_with_dropout_is_fused(device):
    actual, ran, step = train(checkpointed, device, 6, **OPTIONS)
    torch.testing.assert_close(actual, train(checkpointed, device, 6)[0], rtol=1e-4, atol=1e-5)
    assert ran == [0, 1, 2] and step.schedule == "branch-parallel+fused", step.explain()


@pytest.mark.parametrize(("normed", "value"), [(True, 0.0), (True, 0.1), (False, 0.0)])
@with_simulated_gpu
def test_a_bias_gradient_may_be_zero_only_before_a_batch_norm(device, normed, value):
    """Before a BatchNorm, eager's bias gradient is all rounding error, and Inductor sums unrounded values."""

    def zero_bias(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default)
        (bias,) = (user for user in node.users if user.args[1] == 2)
        with graph.inserting_after(bias):
            zeros = graph.call_function(torch.ops.aten.full_like.default, (bias, value))
        bias.replace_all_uses_with(zeros, lambda user: user is not zeros)

    def make(device):
        norm = nn.BatchNorm2d(8) if normed else nn.Identity()
        convolution = nn.Unflatten(1, (2, 3, 2)), nn.Conv2d(2, 8, 1), norm, nn.Flatten()
        model = layers(device, *convolution, nn.Linear(48, 12))
        return Loop(
            device, model, torch.autocast(device, torch.bfloat16)(lambda x, y: model(x).float().square().mean())
        )

    is_right = normed and value == 0
    with planting(zero_bias):
        *_, step = train(make, device, 4, **OPTIONS)
    assert step.schedule.endswith("+fused") == is_right
    assert ("gradient of 2.bias" in step.explain()) != is_right


def test_a_cpu_says_that_it_cannot_fuse():
    *_, step = train(clipped, "cpu", 4, **OPTIONS)
    assert step.schedule == "branch-parallel" and "the step ran unfused: on a CPU" in step.explain()


@pytest.mark.gpu
def test_a_fused_run_has_own_kernels_and_inductors():
    def make(device):
        convolutions = nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.GELU()
        model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(96, 3)).to(
            device, memory_format=torch.channels_last
        )

        def loss(x, y):
            with torch.autocast(device, torch.bfloat16):
                images = (x.view(5, 2, 3, 1) * torch.arange(16, device=device)).sin().permute(0, 3, 1, 2)
                return functional.cross_entropy(model(images), y)

        return Loop(device, model, loss)

    (losses, *_), _, step = train(make, "cuda", 8, **OPTIONS)
    torch.testing.assert_close(losses, train(make, "cuda", 8)[0][0], rtol=0.05, atol=0.05)
    result = load_run(step.save_run()).result("branch-parallel")
    assert result.fused and result.check.passed and "Given eager's inputs" in result.check.message
    assert {"fused", "batch_norm", "sgd_update", "cast_all"} <= {node.name for node in result.operations}


@with_simulated_gpu
def test_a_near_tie_in_a_router_is_no_false_alarm(device):
    """In bf16 many tokens have two experts with equal scores, and Inductor's unrounded scores tell them apart."""

    def make(device):
        model = nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 32), nn.Linear(16, 3), nn.Embedding(32, 16)]).to(device)
        project, router, head, experts = model
        offsets = torch.randn(64, 1, 6, device=device)

        @torch.autocast(device, torch.bfloat16)
        def loss(x, y):
            hidden = project(x + offsets).tanh()
            weights, chosen = (0.05 * router(hidden)).softmax(-1).topk(2)
            mixed = (32 * weights.unsqueeze(-1) * experts(chosen)).sum(-2)
            return functional.cross_entropy(head(hidden * mixed).mean(0), y)

        return Loop(device, model, loss)

    *_, step = train(make, device, 4, **OPTIONS)
    assert step.schedule == "branch-parallel+fused", step.explain()


@pytest.mark.parametrize(
    ("dtype", "take", "is_derived"),
    [
        (torch.float32, lambda x: torch.view_as_complex(x[1:]), True),
        (torch.float32, lambda x: x.view(torch.int32)[:, 1], True),
        (torch.complex64, lambda x: x.imag.mT, True),
        (torch.complex64, torch.view_as_real, True),
        (torch.complex64, lambda x: x[1].conj(), False),
        (torch.complex64, lambda x: x.conj().imag, False),
        (torch.float32, lambda x: x[1:].view(torch.int16)[..., 1], False),
    ],
)
def test_memory_is_read_as_another_type_or_as_its_conjugate(dtype, take, is_derived):
    base = torch.randn(3, 4, 2, dtype=dtype)
    wanted = take(base)
    known, view = view_of(base), replace(view_of(wanted), conjugate=wanted.is_conj(), negative=wanted.is_neg())
    assert can_derive(known, view, writable=False) == is_derived
    found = [stages._as_strided(view, {known: base}), *([derive_view(base, known, view)] if is_derived else [])]
    assert all(torch.equal(tensor, wanted) and tensor.data_ptr() == wanted.data_ptr() for tensor in found)


@with_simulated_gpu
def test_a_step_with_complex_numbers_is_fused(device):
    def make(device):
        model = layers(device)

        def loss(x, y):
            spectrum = torch.fft.fft(model[1](model[0](x))) * 0.5j
            return functional.cross_entropy(model[2]((spectrum * spectrum.conj()).real.tanh()), y)

        return Loop(device, model, loss)

    actual, _, step = train(make, device, 5, **OPTIONS)
    torch.testing.assert_close(actual, train(make, device, 5)[0], rtol=1e-4, atol=1e-5)
    assert step.schedule == "branch-parallel+fused" and "unfused" not in step.explain(), step.explain()


@pytest.mark.parametrize(
    ("layer", "kinds"),
    [
        (nn.LSTM(6, 6, batch_first=True), {"_cudnn_rnn", "_cudnn_rnn_backward"}),
        (nn.RReLU(), {"rrelu_with_noise"}),
        (Net(lambda m, x: torch.linalg.slogdet(x)[::-1]), {"_linalg_slogdet", "linalg_lu_solve"}),
    ],
    ids=["cuDNN's RNN", "RReLU", "a factorisation"],
)
def test_operators_that_inductor_gets_wrong_stay_as_recorded(layer, kinds):
    def step():
        layer(images * 2)[0].sum().backward()
        return {}

    with emulated_gpu():
        images = torch.randn(2, 6, 6, requires_grad=True)
        tape = record_once(step, layer, [images]).tape
    uncompiled = [stage for stage in divide_into_stages(tape) if not stage.is_compiled]
    assert kinds <= {operation.kind for stage in uncompiled for operation in stage.operations}


def test_a_stage_that_fails_on_its_first_run_is_halved_too():
    def compile_stage(function):
        traced = trace_graph(function, OriginTracker(trainer.model), trainer.device)

        def run(inputs):
            assert "softplus_backward" not in traced.module.code, "wrong strides"
            return traced.module(*inputs)

        return stages.CompiledStage(run, traced.inputs)

    trainer, _ = make_trainer(nn.Sequential(conv(2), nn.Softplus(), conv(), nn.Tanh(), head()), "cpu")
    divided = stages.Stages(tape_of(trainer))
    divided.compile_and_run(compile_stage)
    ((stage, error),) = divided.failures
    assert "softplus_backward" in {operation.kind for operation in stage.operations}
    assert len(stage.operations) <= 8 and "wrong strides" in str(error)


def test_a_later_stage_is_traced_on_values_that_it_can_normalise():
    """On zeros, the cosine is NaN. binary_cross_entropy then raises on a CPU, and ends the process on a GPU."""

    def step():
        features = functional.rrelu(layer(torch.ones(4, 8)), training=True)  # It runs as recorded, between two stages.
        cosine = features[0] @ features[1] / (features[0].norm() * features[1].norm())
        loss = functional.binary_cross_entropy(cosine.sigmoid(), torch.ones(()))
        loss.backward()
        return {LOSS_KEY: loss.detach()}

    def compile_stage(function):
        traced = trace_graph(function, OriginTracker(layer), torch.device("cpu"))
        return stages.CompiledStage(lambda inputs: traced.module(*inputs), traced.inputs)

    layer = nn.Linear(8, 8)
    divided = stages.Stages(record_once(step, layer, [], torch.device("cpu")).tape)
    divided.compile_and_run(compile_stage)
    assert not divided.failures


def test_compiling_leaves_the_environment_as_it_was(monkeypatch):
    """transformers reads environment variables in each step, so a change would discard the fused replay."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "cache")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before = dict(os.environ), gc.get_threshold()
    with compiling():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR="/cache", TRITON_CACHE_DIR="/cache/triton")
    assert (dict(os.environ), gc.get_threshold()) == before
