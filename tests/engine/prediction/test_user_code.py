"""What a network's own Python may do while no GPU is there and nothing is computed."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lanework.engine import InputError, Settings, Workload
from lanework.engine.errors import TapeError
from lanework.engine.workloads.data.feed import Feed
from lanework.engine.workloads.data.samples import Data, TensorSamples
from tests.engine.prediction.networks import emulated_tape
from tests.training import Net


def kinds_of(body, prepare=lambda model: None, **settings):
    """Return the operators of a step on images that are too large to be computed unless they are read."""

    def load(_):
        model = Net(lambda m, x: body(m, x).mean((2, 3)), conv=nn.Conv2d(3, 4, 1))
        prepare(model)
        return Workload(model, data=(torch.full((10, 3, 128, 128), 2.0), torch.arange(10) % 4))

    tape = emulated_tape(Settings.parse(network="test", batch=4, **settings), load)
    return [operation.kind for operation in tape.operations]


def test_values_that_follow_from_the_batch_or_from_frozen_weights_are_real():
    def prepare(model):
        model.frozen = nn.Conv2d(3, 3, 1, bias=False).requires_grad_(False)
        nn.init.ones_(model.frozen.weight)
        model.register_buffer("rounds", torch.tensor(2))

    def body(model, images):
        features = model.frozen(images)
        features.sub_(1)
        assert features[0, 0, 0, :2].tolist() == [5, 5] and (images == 2).all()
        for _ in range(int(features.mean()) + model.rounds.item()):
            images = images.sin()
        return model.conv(images)

    assert kinds_of(body, prepare).count("sin") == 7


def test_initialisation_may_read_weights():
    def prepare(model):
        weight = nn.init.trunc_normal_(nn.Linear(400, 400).weight, std=0.1)
        assert weight.std().item() == pytest.approx(0.1, rel=0.05)
        model.scale = None

    def body(model, images):
        features = model.conv(images)
        model.scale = model.scale or 1 / features.std().item()
        return features * model.scale

    assert "std" not in kinds_of(body, prepare)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda features: features / features.max().item(), "reads a tensor's value in Python"),
        (lambda features: features + features[features > 0].sum(), "shape depends on values"),
        (lambda features: features if features.isfinite().all() else None, "depends on the weights"),
    ],
)
def test_a_step_that_reads_trained_values_is_refused(read, message):
    with pytest.raises(TapeError, match=message):
        kinds_of(lambda model, images: read(model.conv(images)))


def test_code_that_names_cuda_runs():
    def prepare(model):
        torch.cuda.set_device(0)
        model.to("cuda").cuda(0)
        model.shift = torch.tensor([1.0], device="cuda:0") + torch.cuda.FloatTensor([1.0])
        model.generator = torch.Generator("cuda")

    def body(model, images):
        assert images.is_cuda
        images = images.type("torch.cuda.FloatTensor") + torch.randn(1, device=0, generator=model.generator)
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", enabled=False):
            features = model.conv(images.to(torch.device("cuda"), non_blocking=True))
        assert features.dtype == torch.float32
        torch.cuda.synchronize()
        return features + model.shift + functional.one_hot(features.argmax(-1), 128)

    assert {"randn", "scatter_"} <= set(kinds_of(body, prepare, precision="bf16"))


def test_code_that_needs_a_real_gpu_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"(?s)needs a real GPU.*get_device_properties"):
        kinds_of(lambda model, images: torch.cuda.get_device_properties(0))


@torch.library.custom_op("prediction_test::doubled", mutates_args=(), device_types="cuda")
def doubled(values: torch.Tensor) -> torch.Tensor:
    return 2 * values


doubled.register_fake(torch.empty_like)


def test_an_operator_that_has_only_a_cuda_kernel_is_recorded():
    assert "doubled" in kinds_of(lambda model, images: model.conv(images + doubled(images[:1, :, :1])))


def test_the_path_that_most_batches_take_is_predicted():
    def load(_):
        model = Net(lambda m, x: m.head(x.cos() if x.sum() > 0 else x.sin()), head=nn.Linear(1, 2))
        first = next(Feed(Data("", TensorSamples([torch.arange(10)]), []), 1, 0, torch.device("cpu")).batches())[0]
        values = torch.ones(10, 1).index_fill(0, first, -1)
        return Workload(model, data=(data := (values, torch.zeros(10).long())), held_out=data)

    kinds = {operation.kind for operation in emulated_tape(Settings(network="test", batch=1), load).operations}
    assert "cos" in kinds and "sin" not in kinds


def test_small_tensors_may_use_kernels_that_only_cuda_has():
    def body(model, images):
        return model.conv(images) * torch.ones(128, dtype=torch.float16).softmax(0)

    assert "_softmax" in kinds_of(body, precision="fp16")


def test_layer_drop_is_predicted_with_its_likeliest_branches():
    def body(model, images):
        features = model.conv(images) * functional.dropout(torch.ones(4, 1, 1, 1), 0.5)
        for _ in range(4):
            if torch.rand([]) > 0.3:
                features = functional.dropout(features.sin(), 0.1)
        return features

    kinds = kinds_of(body)
    assert (kinds.count("sin"), kinds.count("native_dropout"), kinds.count("rand")) == (4, 5, 0)
