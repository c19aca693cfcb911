"""Which patterns the kernel rules match, and whether their kernels agree with PyTorch's."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss

from lanework.engine import Settings, run_experiment
from lanework.engine.analysis.speedup import matched_share
from lanework.engine.kernels.channelwise.batch_norm import batch_norm, batch_norm_backward
from lanework.engine.kernels.layouts import row_stride_of
from lanework.engine.kernels.tiling import Tiling, force_tiling
from lanework.engine.kernels.transformer.cross_entropy import cross_entropy as own_cross_entropy
from lanework.engine.kernels.transformer.gelu import fast_gelu, fast_gelu_backward
from lanework.engine.planning.races import check_races
from lanework.engine.rewrites import own_kernels
from lanework.engine.schedules.recipe import Options, recipe_for
from lanework.engine.spec.schedules import ScheduleSpec
from lanework.engine.tape.effects import normalises_over_batch, operation_graph
from lanework.engine.tape.tape import Key
from tests.engine.kernels.own_steps import (
    TinyStep,
    branching,
    count_kinds,
    depthwise,
    patches,
    pretending_a_gpu,
    residual,
    stem,
    through_fx,
    transformer,
    unit,
)
from tests.interpreter import in_interpreter
from tests.training import Net, compile_for, delays, head, make_trainer, make_workload, tape_of


def rewritten(build, **options):
    with pretending_a_gpu(inexact_updates=True):
        return TinyStep(build, **{"momentum": 0.9} | options).rewritten()


def calls(tape, kind, *names):
    """Summarise these arguments of each such call, by its layer: a string as itself, and tensors by their number."""

    def brief(value):
        if isinstance(value, str):
            return value
        return len(value) if isinstance(value, list) else int(value is not None)

    return {
        op.origin.layer: tuple(brief(op.argument(name)) for name in names) for op in tape.operations if op.kind == kind
    }


def test_batch_norm_absorbs_its_add_its_activation_and_the_sum_of_its_gradients():
    tape = rewritten(residual, dtype=torch.bfloat16)
    assert calls(tape, "batch_norm", "residual", "activation", "num_batches_tracked") == {
        "stem.1": (0, "relu", 1),
        "first.1": (1, "relu", 1),
        "side.1": (0, 0, 1),
        "second.1": (1, "relu", 1),
        "swish.1": (0, "silu", 1),
    }
    assert calls(tape, "batch_norm_backward", "gradients", "activation", "saved", "preactivation_gradient") == {
        "stem.1": (2, "relu", 0, 0),
        "first.1": (2, "relu", 1, 1),
        "side.1": (1, 0, 0, 0),
        "second.1": (1, "relu", 1, 1),
        "swish.1": (1, "silu", 0, 0),
    }
    assert not {"add", "add_", "relu", "clone", "_fused_sgd_"} & set(count_kinds(tape))
    assert "_to_copy" not in count_kinds(tape)  # The loss's are in chains, and the others in buckets.


def test_branches_write_into_a_concatenation_without_waiting_for_each_other():
    tape = rewritten(branching)
    assert not {"cat", "relu", "threshold_backward", "add"} & set(count_kinds(tape))
    graph = operation_graph(tape)
    norms = {op.origin.layer: index for index, op in enumerate(tape.operations) if op.kind == "batch_norm"}
    left, right = (tape.operations[norms[name]].argument("result") for name in ("left.1", "right.1"))
    assert left.buffer == right.buffer and (left.offset, right.offset) == (0, 13)
    assert not graph.has_edge(norms["left.1"], norms["right.1"])


def test_a_convolution_reads_a_dense_copy_of_its_slice_of_a_concatenation_s_gradient():
    def forward(m, x):
        return m.last(torch.cat([m.up(x), m.skip(x)], 1))

    layers = {"up": nn.ConvTranspose2d(4, 6, 1), "skip": nn.Conv2d(4, 2, 1), "last": nn.Conv2d(8, 8, 1)}
    tape = rewritten(lambda: Net(forward, **layers))
    gradients = {op.origin.layer: op.args[0] for op in tape.operations if op.kind == "convolution_backward"}
    assert (gradients["up"].strides, gradients["skip"].strides) == ((90, 1, 18, 6), (30, 1, 6, 2))


def test_transformer_kernels_absorb_casts_adds_and_bias_sums():
    tape = rewritten(transformer, dtype=torch.float16)
    assert calls(tape, "layer_norm_backward", "gradients", "residual", "result", "result_16_bit") == {
        "entry_norm": (1, 0, 0, 1),
        "before": (1, 1, 1, 0),
        "after": (3, 0, 1, 1),
    }
    sums = {"entry_norm": (3,), "before": (2,), "after": (3,), "up": (1,), "key": (1,)}
    assert sums.items() <= calls(tape, "sum_partial", "results").items()
    kinds = count_kinds(tape)
    assert (kinds["fast_gelu"], kinds["fast_gelu_backward"], kinds["cross_entropy_backward"]) == (1, 2, 1)
    assert any("fast_gelu, mul" in operation.name for operation in tape.operations)  # The gated one is in a chain.
    assert not any("softmax" in kind or "nll" in kind for kind in kinds)


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(partial(cross_entropy, label_smoothing=0.1), id="smoothed labels"),
        pytest.param(partial(cross_entropy, weight=torch.rand(5)), id="weighted classes"),
        pytest.param(partial(cross_entropy, reduction="none"), id="a loss for each sample"),
        pytest.param(lambda x, y: nll_loss(logs := x.log_softmax(1), y) + logs.mean(), id="log-probs are read"),
        pytest.param(lambda x, y: nll_loss(x.log_softmax(0), y), id="over the samples"),
    ],
)
def test_other_cross_entropies_stay_with_pytorch(loss):
    def build():
        return Net(lambda m, x: loss(m.out(x.mean((2, 3))), torch.tensor([4, 0])), out=nn.Linear(4, 5))

    assert "cross_entropy" not in count_kinds(rewritten(build))


@pytest.mark.parametrize(
    "options",
    [{"out_channels": 8}, {"groups": 2}, {"dilation": 2}, {"kernel_size": (3, 1)}, {"kernel_size": 9}, {"stride": 3}],
    ids=str,
)
def test_other_grouped_convolutions_stay_with_pytorch(options):
    def kinds(**options):
        layer = partial(nn.Conv2d, **{"in_channels": 4, "out_channels": 4, "kernel_size": 3, "groups": 4} | options)
        return count_kinds(rewritten(layer, dtype=torch.float16, size=(2, 4, 9, 9)))

    assert "depthwise_convolution" in kinds() and not any("depthwise" in kind for kind in kinds(**options))


def after_norm(then):
    return lambda: Net(
        lambda m, x: then(m.unit(x), m.other(x)), unit=unit(4, activation=None), other=nn.Conv2d(4, 8, 1, bias=False)
    )


@pytest.mark.parametrize(
    ("then", "absorbed"),
    [
        pytest.param(lambda y, z: y.relu() * y + z, (0, 0), id="its result is read twice"),
        pytest.param(lambda y, z: (y * 2) + y.relu_() * z, (0, 0), id="its result is read before the ReLU changes it"),
        pytest.param(lambda y, z: torch.add(y, z, alpha=2).relu(), (0, 0), id="the add scales"),
        pytest.param(lambda y, z: z.add_(y).relu_(), (0, 0), id="the add writes into the residual"),
        pytest.param(lambda y, z: (y + z[:1]).relu(), (0, 0), id="the add broadcasts"),
        pytest.param(lambda y, z: (y + y).relu() * z, (0, 0), id="it is added to itself"),
        pytest.param(lambda y, z: (y + z, z.neg_())[0].relu(), (1, 0), id="the residual changes before the ReLU"),
        pytest.param(lambda y, z: nn.functional.silu(y + z), (1, 0), id="the SiLU's backward needs the sum"),
    ],
)
def test_a_pattern_stops_where_fusing_would_change_a_result(then, absorbed):
    assert calls(rewritten(after_norm(then)), "batch_norm", "residual", "activation") == {"unit.1": absorbed}


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4, affine=False), nn.InstanceNorm2d(4, affine=True)], ids=str
)
def test_other_normalisations_stay_with_pytorch(norm):
    assert not {"batch_norm", "batch_norm_backward"} & set(
        count_kinds(rewritten(lambda: nn.Sequential(nn.Conv2d(4, 4, 1), norm)))
    )


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "maximize": True}, {"optimizer": torch.optim.Adam, "weight_decay": 0.1}]
)
def test_other_updates_stay_with_pytorch(options):
    with pretending_a_gpu(inexact_updates=True):
        assert sum(op.kind.startswith("_fused") for op in TinyStep(residual, **options).rewritten().operations) == 1


@pytest.mark.parametrize("drops_gradients", [False, True])
def test_a_gradient_is_stored_in_fp32_unless_only_the_check_reads_it(drops_gradients):
    with pretending_a_gpu(inexact_updates=True):
        tape = TinyStep(residual, dtype=torch.bfloat16, momentum=0.9).rewritten(drops_gradients=drops_gradients)
    assert tape.outputs[Key("gradient", "last.weight")].dtype == (torch.bfloat16 if drops_gradients else torch.float32)


@pytest.mark.parametrize("schedule", ["pipelined", "batch-parallel", "intra-layer+branch-parallel"])
def test_other_schedules_rewrite_and_place_own_kernels_without_a_race(schedule):
    trainer, settings = make_trainer(classifier(), "cpu", precision="bf16", optimizer="adamw")
    recipe = recipe_for(ScheduleSpec.parse(f"{schedule}+own-kernels"), Options.of(settings, trainer.device))
    tape = tape_of(trainer, recipe.fragments)
    with pretending_a_gpu(inexact_updates=True):
        for rewrite in recipe.rewrites:
            tape = rewrite(tape)
    graph = operation_graph(tape)
    check_races(graph, recipe.place(graph, switches=recipe.switches))
    assert count_kinds(tape)["batch_norm"] == 8 * recipe.fragments and any(map(normalises_over_batch, tape.operations))
    assert ("adam_update" in count_kinds(tape)) == (schedule != "batch-parallel")


@pytest.mark.parametrize(
    ("experts", "shift", "dtype"), [(256, 0, torch.uint8), (257, 0, torch.int16), (256, 300, torch.int64)]
)
def test_a_router_s_choices_are_sorted_in_a_dtype_that_holds_them(experts, shift, dtype, device):
    def forward(m, x):
        scores, chosen = (m.router(x.flatten(2).mT) + m.preference).topk(2)
        chosen = chosen.clone().add_(shift) if shift else chosen
        in_order, tokens = chosen.flatten().sort()
        return scores.flatten()[tokens] * in_order / experts

    def build():
        net = Net(forward, router=nn.Linear(4, experts))
        net.register_buffer("preference", torch.linspace(0, 9, experts))  # The last experts get tokens.
        return net

    step = TinyStep(build, device)
    with pretending_a_gpu() if device == "cpu" else nullcontext():
        tape = step.rewritten(own_kernels.with_faster_library_calls)
    assert [operation.args[0].dtype for operation in tape.operations if operation.kind == "sort"] == [dtype]
    step.assert_replays(tape, steps=1)


def test_an_unsupported_device_keeps_its_tape():
    step = TinyStep(residual, momentum=0.9)
    assert count_kinds(step.rewritten())["native_batch_norm"] == 5


@pytest.mark.parametrize(
    ("sizes", "strides", "row_stride"),
    [
        ((2, 8, 3, 3), (72, 1, 24, 8), 8),
        ((2, 8, 3, 3), (180, 1, 60, 20), 20),
        ((2, 8, 1, 1), (8, 1, 1, 1), 8),
        ((5, 8), (8, 1), 8),
        ((2, 8, 3, 3), (72, 9, 3, 1), None),
        ((2, 8, 3, 2), (72, 1, 24, 8), None),
        ((2, 8, 3, 3), (0, 1, 0, 0), None),
        ((2**20, 2**11), (2**11, 1), None),
    ],
)
def test_which_layouts_are_rows_of_channels(sizes, strides, row_stride):
    assert row_stride_of(sizes, strides) == row_stride


def check_in_interpreter():
    small_tiles = partial(Tiling, warps=1, channels=8)
    three_launches = small_tiles(elements=64, reduce_per_sm=1, apply_per_sm=1.5, launches=3)
    with pretending_a_gpu(inexact_updates=True):
        for build, tiling, options in (
            (residual, three_launches, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
            (residual, small_tiles(elements=128), {"optimizer": torch.optim.AdamW, "eps": 1e-2}),
            (branching, replace(three_launches, launches=2), {"momentum": 0.9}),
        ):
            with force_tiling(tiling):
                step = TinyStep(build, **options)
                step.assert_replays(step.rewritten(), steps=1, rtol=1e-4, atol=1e-5)

        for size, stride, bias in ((7, 2, False), ((3, 2), 1, True)):
            step = TinyStep(partial(stem, size, stride, bias), dtype=torch.float16, size=(2, 3, 9, 8), momentum=0.9)
            step.assert_replays(step.rewritten(own_kernels.use_own_kernels), steps=1, rtol=1e-2, atol=1e-3)

        tiling = small_tiles(elements=128, reduce_per_sm=1, apply_per_sm=1, pixels=3)
        windows = (3, 1, 1), (5, 2, 2), (3, 2, 0)
        for build, size, kind in (
            *((partial(depthwise, *window), (2, 4, 6, 7), "depthwise_input_gradient") for window in windows),
            (patches, (2, 3, 19, 7), "mm"),
            (transformer, (2, 4, 5, 3), "layer_norm_backward"),
        ):
            with force_tiling(tiling):
                step = TinyStep(build, size=size, dtype=torch.float16, momentum=0.9)
                tape = step.rewritten(own_kernels.use_own_kernels)
                assert kind in count_kinds(tape)
                step.assert_replays(tape, steps=1, rtol=1e-2, atol=2e-4)

        with force_tiling(tiling):
            tape = step.rewritten(own_kernels.use_own_updates, drops_gradients=True)
            step.assert_replays(tape, steps=1, check_dtype=False)
        run_graph = through_fx(step)
        with torch.no_grad():
            fused = run_graph()
        torch.testing.assert_close(tuple(fused), step.passes(), rtol=1e-2, atol=2e-4)


def test_the_kernels_match_pytorch_in_the_interpreter():
    in_interpreter(check_in_interpreter)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "size"), [(residual, (2, 4, 5, 3)), (residual, (9, 4, 37, 41)), (branching, (9, 4, 37, 41))]
)
def test_a_step_with_own_kernels_matches_pytorch(build, size, without_tf32):
    step = TinyStep(build, "cuda", size=size, momentum=0.9)
    tape = step.rewritten()
    assert {"batch_norm", "batch_norm_backward", "sgd_update"} <= set(count_kinds(tape))
    step.assert_replays(tape, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {"momentum": 0.8, "weight_decay": 0.01, "nesterov": True}),
        (torch.optim.AdamW, {"capturable": True}),
        (torch.optim.Adam, {"capturable": True}),
    ],
)
def test_updates_and_their_casts_are_bit_identical_to_pytorch_even_after_weights_are_loaded(
    optimizer, options, repeatable_kernels
):
    step = TinyStep(
        lambda: nn.Sequential(*(unit(n, 75) for n in (4, *[75] * 7))), "cuda", optimizer, torch.bfloat16, **options
    )
    tape = step.rewritten(own_kernels.use_own_updates)
    assert count_kinds(tape)["_to_copy"] == 2 and not any(kind.startswith("_fused") for kind in count_kinds(tape))
    step.assert_replays(tape, steps=3, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [700, 70_001])
def test_the_variance_is_stable_and_the_results_are_deterministic(rows):
    """Squares of these values leave nothing of their variance in fp32. The first row is far from the rest."""
    torch.manual_seed(0)
    values, gradient = 1000 + 0.01 * torch.randn(rows, 40, device="cuda"), torch.randn(rows, 40, device="cuda")
    values[0] += 0.5

    def once():
        result, input_gradient = torch.empty(2, rows, 40, device="cuda")
        ones = torch.ones(40, device="cuda")
        mean, rstd, *gradients = torch.empty(4, 40, device="cuda")
        batch_norm(values, None, ones, ones, None, None, None, 0.1, 0.0, None, result, mean, rstd)
        batch_norm_backward([gradient], values, None, ones, None, mean, rstd, None, None, input_gradient, *gradients)
        return rstd, result, input_gradient, *gradients

    first = once()
    torch.testing.assert_close(first[0].double(), 1 / values.double().std(0, correction=0), rtol=1e-4, atol=0)
    torch.testing.assert_close([once() for _ in range(5)], [first] * 5, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "stride", "bias"), [(7, 2, False), (3, 2, True), ((3, 5), 1, True), (4, 4, False)])
def test_the_first_convolution_matches_pytorch_within_rounding(size, stride, bias, monkeypatch):
    monkeypatch.setattr("lanework.engine.kernels.convolution.stem.needs_trial", lambda device: False)
    step = TinyStep(partial(stem, size, stride, bias), "cuda", dtype=torch.float16, size=(9, 3, 63, 70), momentum=0.9)
    tape = step.rewritten(own_kernels.use_own_kernels)
    assert (
        not any(kind.startswith("convolution") for kind in count_kinds(tape)) and count_kinds(tape)["pad_images"] == 1
    )
    step.assert_replays(tape, rtol=1e-2, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(3, 1, 1, 48), (3, 2, 0, 6), (5, 2, 2, 40), (5, 1, 4, 7), (7, 1, 3, 96)], ids=str)
def test_depthwise_convolutions_match_pytorch_within_rounding(window):
    step = TinyStep(partial(depthwise, *window), "cuda", dtype=torch.float16, size=(5, 4, 23, 30), momentum=0.9)
    tape = step.rewritten(own_kernels.use_own_kernels)
    assert sum("depthwise" in kind for kind in count_kinds(tape)) == 3 and count_kinds(tape)["transpose_taps"] == 1
    step.assert_replays(tape, rtol=1e-2, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "size", "kind"),
    [
        (patches, (3, 3, 40, 20), "mm"),
        (transformer, (2, 4, 5, 3), "layer_norm_backward"),
        (partial(transformer, 776, 5000), (3, 4, 31, 17), "cross_entropy_backward"),
        (partial(transformer, 4096, 2049), (1, 4, 5, 3), "fast_gelu_backward"),
    ],
)
def test_transformer_kernels_match_pytorch_within_rounding(build, size, kind):
    step = TinyStep(build, "cuda", dtype=torch.float16, size=size, momentum=0.9)
    tape = step.rewritten(own_kernels.use_own_kernels)
    assert kind in count_kinds(tape)
    step.assert_replays(tape, steps=1, rtol=1e-2, atol=3e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "approximate"), [("gelu", "none"), ("gelu tanh", "tanh")])
def test_gelu_and_its_derivative_are_as_exact_as_fp32(variant, approximate):
    values = torch.linspace(-30, 30, 2**16, device="cuda").view(-1, 64)
    exact = nn.functional.gelu(as_double := values.double().requires_grad_(), approximate=approximate)
    result, derivative = torch.empty(2, *values.shape, device="cuda")
    fast_gelu(values, variant, result)
    fast_gelu_backward(torch.ones_like(values), values, variant, derivative, values.new_empty(4, 64))
    torch.testing.assert_close(result.double(), exact.detach(), rtol=2e-6, atol=1e-6)
    torch.testing.assert_close(derivative.double(), torch.autograd.grad(exact.sum(), as_double)[0], rtol=0, atol=1e-5)


@pytest.mark.gpu
def test_cross_entropy_takes_masked_and_large_logits_and_gives_nan_for_a_target_out_of_range():
    logits, targets = 1e4 + torch.randn(3, 5000, device="cuda"), torch.tensor([4999, -100, 3000], device="cuda")
    logits[:, :2500] = -torch.inf
    loss, count = torch.empty(2, device="cuda")
    own_cross_entropy(logits, logits.shape[1], targets, -100, True, logits.new_empty(3, 2), loss, count)
    torch.testing.assert_close((loss, count.item()), (cross_entropy(logits, targets), 2.0))
    own_cross_entropy(logits, logits.shape[1], targets + 1, -99, True, logits.new_empty(3, 2), loss, count)
    assert loss.isnan()


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 1), branching(), nn.AvgPool2d(3, 1, 1), unit(8, 4), residual(), head(8))


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["branch-parallel", "pipelined", "batch-parallel"])
def test_own_kernels_agree_under_delays(schedule, repeatable_kernels):
    trainer, settings = make_trainer(classifier(), "cuda", precision="bf16", optimizer="adamw")
    compiled = compile_for(trainer, f"{schedule}+own-kernels", settings)
    with compiled.start(delays("cuda", 0)) as executor:
        check = compiled.check(executor)
    assert check.passed and not compiled.tape.unfused, check.message
    assert schedule == "branch-parallel" or "BatchNorm" in compiled.result_note


@pytest.mark.gpu
def test_auto_with_own_kernels_names_the_layer_of_every_kernel():
    settings = Settings.parse(
        network="test", batch=8, steps=3, schedules=("auto+own-kernels",), precision="bf16", device="cuda", budget=3
    )
    run = run_experiment(make_workload(classifier()), settings)
    result = run.result("auto+own-kernels")
    assert run.status == "complete" and "own-kernels" in result.search.chosen and matched_share(result) >= 0.99, (
        run.error
    )
    named = {(kernel.layer, kernel.phase) for kernel in result.timeline if kernel.name.startswith("batch_norm")}
    assert {("4.first.1", "forward"), ("4.first.1", "backward"), ("1.left.1", "forward")} <= named
