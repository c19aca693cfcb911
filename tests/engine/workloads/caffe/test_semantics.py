"""Caffe's layers against their definitions, written out as plain loops and formulas."""

import math
from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lanework.engine import InputError, Settings, run_experiment
from lanework.engine.tape.tape import LOSS_KEY
from lanework.engine.workloads.caffe.modules import CaffeLayer, initial_tensor
from lanework.engine.workloads.caffe.net import read_net
from lanework.engine.workloads.trainer import Trainer
from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench.jobs.networks import load_workload


def layer(kind, settings, *shapes):
    """Return a layer's module and its output shape. It reads the same input once for each of the shapes."""
    inputs = f'input: "in0" input_shape {{ dim: {list(shapes[0])} }}'
    bottoms = 'bottom: "in0" ' * len(shapes)
    net = read_net(
        f'{inputs} layer {{ name: "it" type: "{kind}" {bottoms} top: "out" loss_weight: 1 {settings} }}', "t"
    )
    weights = [torch.nn.Parameter(initial_tensor(parameter.weight)) for parameter in net.nodes[0].parameters]
    return CaffeLayer(net.nodes[0], weights), net.blob_shapes["out"]


def trainer_for(tmp_path, text, **changes):
    (tmp_path / "net.prototxt").write_text(text)
    settings = Settings.parse(network=str(tmp_path / "net.prototxt"), batch=4, **changes)
    return Trainer(load_workload(settings), settings, torch.device("cpu"))


@pytest.mark.parametrize(("setting", "side"), [("", 33), ("ceil_mode: false", 32), ("round_mode: FLOOR", 32)])
def test_pooling_rounds_up_by_default(setting, side):
    pool, shape = layer("Pooling", f"pooling_param {{ kernel_size: 3 stride: 2 pad: 1 {setting} }}", (1, 1, 64, 64))
    assert shape == pool(torch.zeros(1, 1, 64, 64))[0].shape == (1, 1, side, side)


@given(
    st.integers(3, 9),
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(0, 3),
    st.sampled_from(["MAX", "AVE"]),
)
def test_pooling_matches_caffes_windows(size, kernel, stride, pad, method):
    assume(pad < kernel <= size)
    settings = f"pooling_param {{ pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} }}"
    pool, shape = layer("Pooling", settings, (1, 1, size, size))
    x = torch.randn(size, size)
    count = math.ceil((size + 2 * pad - kernel) / stride) + 1
    if pad > 0 and (count - 1) * stride >= size + pad:
        count -= 1
    pooled = pool(x[None, None])[0][0, 0]
    assert shape[2:] == pooled.shape == (count, count)
    for row, column in product(range(count), repeat=2):
        top, left = row * stride - pad, column * stride - pad
        bottom, right = min(top + kernel, size + pad), min(left + kernel, size + pad)
        window = x[max(top, 0) : bottom, max(left, 0) : right]
        if window.numel():
            expected = window.max() if method == "MAX" else window.sum() / ((bottom - top) * (right - left))
            torch.testing.assert_close(pooled[row, column], expected)


def test_lrn_across_and_within_channels():
    x = torch.randn(1, 4, 4, 4)
    settings = "lrn_param {{ local_size: 3 alpha: 0.5 beta: 0.7 k: 2 norm_region: {} }}"
    across = layer("LRN", settings.format("ACROSS_CHANNELS"), x.shape)[0](x)[0]
    within = layer("LRN", settings.format("WITHIN_CHANNEL"), x.shape)[0](x)[0]
    torch.testing.assert_close(across[0, 0], x[0, 0] / (2 + 0.5 / 3 * x[0, :2].square().sum(0)) ** 0.7)
    torch.testing.assert_close(
        within[0, 1, 0, 0], x[0, 1, 0, 0] / (1 + 0.5 / 9 * x[0, 1, :2, :2].square().sum()) ** 0.7
    )


def test_batch_norm_has_no_weights_and_corrects_the_bias_of_its_running_averages():
    norm, _ = layer("BatchNorm", "batch_norm_param { moving_average_fraction: 0.5 }", (8, 3))
    first, second = torch.randn(8, 3) + 5, torch.randn(8, 3)
    norm(first)
    norm(second)
    mean, variance = ((0.5 * f(first, 0) + f(second, 0)) / 1.5 for f in (torch.mean, torch.var))
    assert not list(norm.parameters())
    torch.testing.assert_close(norm.eval()(first)[0], (first - mean) / (variance + 1e-5).sqrt())


def test_scale_and_eltwise():
    x = torch.randn(2, 3, 2, 2)
    scale, _ = layer("Scale", "scale_param { bias_term: true filler { value: 2 } bias_filler { value: 1 } }", x.shape)
    assert scale.weight.shape == (3,)
    torch.testing.assert_close(scale(x)[0], 2 * x + 1)
    torch.testing.assert_close(
        layer("Eltwise", "eltwise_param { coeff: 1 coeff: -3 }", x.shape, x.shape)[0](x, x)[0], -2 * x
    )


@pytest.mark.parametrize(
    ("filler", "deviation"),
    [
        ('type: "gaussian" std: 0.1', 0.1),
        ('type: "xavier"', math.sqrt(1 / 288)),
        ('type: "msra" variance_norm: FAN_OUT', math.sqrt(2 / 1152)),
        ('type: "uniform" min: -1 max: 1', math.sqrt(1 / 3)),
        ('type: "gaussian" sparse: 32', 0.5),
    ],
)
def test_fillers_and_groups(filler, deviation):
    torch.manual_seed(0)
    settings = f"convolution_param {{ num_output: 128 group: 2 kernel_size: 3 weight_filler {{ {filler} }} }}"
    convolution, _ = layer("Convolution", settings, (1, 64, 5, 5))
    assert convolution.weight.shape == (128, 32, 3, 3)
    assert convolution.weight.std().item() == pytest.approx(deviation, rel=0.05)


TWO_HEADS = """
layer { name: "d" type: "Input" top: "x" top: "y" input_param { shape { dim: [4, 1, 4, 4] } shape { dim: 4 } } }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" param { name: "w" lr_mult: 3 } param { lr_mult: 0 }
        inner_product_param { num_output: 10 } }
layer { name: "b" type: "InnerProduct" bottom: "x" top: "b" param { name: "w" }
        inner_product_param { num_output: 10 bias_filler { type: "gaussian" } } }
layer { name: "relu" type: "ReLU" bottom: "b" top: "b" }
layer { name: "aux" type: "SoftmaxWithLoss" bottom: "b" bottom: "y" top: "aux" loss_weight: 0.3 }
layer { name: "main" type: "SoftmaxWithLoss" bottom: "a" bottom: "y" top: "main" }
"""


def test_shared_weights_weighted_losses_and_lr_mult(tmp_path):
    trainer = trainer_for(tmp_path, TWO_HEADS, lr=0.1)
    model = trainer.model
    x, y = trainer.inputs
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    logits = x.flatten(1) @ before["a.weight"].T
    cross_entropy = torch.nn.functional.cross_entropy
    outputs = trainer.run()
    torch.testing.assert_close(
        outputs[LOSS_KEY], cross_entropy(logits, y) + 0.3 * cross_entropy((logits + before["b.bias"]).relu(), y)
    )
    assert model.a.weight is model.b.weight and torch.equal(model.a.bias, before["a.bias"])
    torch.testing.assert_close(model.a.weight, before["a.weight"] - 0.3 * outputs["gradient", "a.weight"])
    torch.testing.assert_close(model.b.bias, before["b.bias"] - 0.1 * outputs["gradient", "b.bias"])


def test_labels_beyond_the_outputs_are_refused(tmp_path):
    with pytest.raises(InputError, match="10 classes, but the network has 5 outputs"):
        trainer_for(tmp_path, TWO_HEADS.replace("num_output: 10", "num_output: 5"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_deploy_file_trains_under_each_schedule(tmp_path, device, precision):
    extra = """layer { name: "n" type: "BatchNorm" bottom: "join" top: "join"
                batch_norm_param { use_global_stats: true } }
        layer { name: "s" type: "Scale" bottom: "join" top: "join"
                scale_param { bias_term: true } param { lr_mult: 2 } }
        layer { name: "l" type: "LRN" bottom: "join" top: "join" lrn_param { alpha: 0.01 } }
        layer { name: "drop" type: "Dropout" bottom: "join" top: "join" }
        layer { name: "pool" """
    (tmp_path / "n.prototxt").write_text(EXAMPLE_PROTOTXT.read_text().replace('layer { name: "pool" ', extra))
    options = {"steps": 40, "batch": 16, "input_shape": (1, 8, 8), "profile": False, "precision": precision}
    settings = Settings.parse(network=str(tmp_path / "n.prototxt"), device=device, **options)
    run = run_experiment(load_workload(settings), settings)
    assert run.status == "complete", run.error
    assert min(result.accuracy for result in run.results) > 0.5


def gradients(trainer):
    return {key[1]: value for key, value in trainer.run().items() if key != LOSS_KEY}


def test_every_output_of_a_deploy_file_trains(tmp_path):
    heads = TWO_HEADS[: TWO_HEADS.index('layer { name: "relu"')].replace('name: "w"', "")
    assert set(gradients(trainer_for(tmp_path, heads))) == {"a.weight", "b.weight", "b.bias"}


def test_layers_that_share_a_weight_share_its_lr_mult():
    later = TWO_HEADS.replace(" lr_mult: 3", "").replace(
        'top: "b" param { name: "w"', 'top: "b" param { name: "w" lr_mult: 5'
    )
    assert [node.parameters[0].lr_mult for node in read_net(later, "t").nodes[:2]] == [5, 5]
    with pytest.raises(InputError, match="line 5: 'w' has lr_mult 3 elsewhere, but 5 here"):
        read_net(TWO_HEADS.replace('{ name: "w" }', '{ name: "w" lr_mult: 5 }'), "t")


def test_propagate_down_stops_a_gradient(tmp_path):
    text = TWO_HEADS.replace('top: "aux"', 'top: "aux" propagate_down: [false, false]')
    trainer = trainer_for(tmp_path, text)
    x, y = trainer.inputs
    weight = trainer.model.a.weight.detach().clone().requires_grad_()
    torch.nn.functional.cross_entropy(x.flatten(1) @ weight.T, y).backward()
    torch.testing.assert_close(gradients(trainer), {"a.weight": weight.grad})
    with pytest.raises(InputError, match="no loss depends on a weight"):
        trainer_for(tmp_path, text.replace('top: "main"', 'top: "main" propagate_down: [0, 0]'))
    with pytest.raises(InputError, match="one propagate_down for each bottom"):
        read_net(text.replace("false, false", "false"), "t")


@pytest.mark.parametrize(
    ("kind", "settings", "in_training", "in_testing"),
    [
        ("Dropout", "", True, False),
        ("Dropout", "phase: TEST", False, False),
        ("Dropout", "phase: TRAIN", True, True),
        ("BatchNorm", "phase: TEST", False, False),
        ("BatchNorm", "phase: TRAIN", True, True),
        ("BatchNorm", "phase: TRAIN batch_norm_param { use_global_stats: true }", False, False),
        ("BatchNorm", "phase: TEST batch_norm_param { use_global_stats: false }", True, True),
    ],
)
def test_a_layers_own_phase_overrides_the_networks(kind, settings, in_training, in_testing):
    x = torch.randn(64, 3) + 9
    for training, changes_input in ((True, in_training), (False, in_testing)):
        module, _ = layer(kind, settings, x.shape)
        (output,) = module.train(training)(x)
        assert torch.allclose(output, x, rtol=1e-3) != changes_input


@pytest.mark.parametrize(("settings", "scale"), [("scale_bias: true", 1), ("scale_filler { value: 3 }", 3)])
def test_nvidias_batch_norm_has_a_scale_and_a_bias(settings, scale):
    norm, _ = layer("BatchNorm", f"param {{ lr_mult: 0 }} batch_norm_param {{ {settings} }}", (8, 3))
    x = torch.randn(8, 3)
    assert [parameter.shape for parameter in norm.parameters()] == [(3,), (3,)]
    torch.testing.assert_close(norm(x)[0], scale * (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt())


@pytest.mark.parametrize(("norm", "power"), [("1", 1), ("L1", 1), ("2", 2), ("L2", 2)])
def test_hinge_norms_are_numbered_from_one(norm, power):
    text = TWO_HEADS.replace(
        '"main" type: "SoftmaxWithLoss"', f'"main" type: "HingeLoss" hinge_loss_param {{ norm: {norm} }}'
    )
    loss = CaffeLayer(read_net(text, "t").nodes[-1], [])(torch.tensor([[-1.0, 2.0]]), torch.tensor([0]))[0]
    assert loss == 2**power + 3**power
