"""Tiny networks go through `run`'s fusion path: Inductor's CUDA code, a replay on several lanes, and the check."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.engine.kernels.own_steps import count_kinds
from tests.simulated_gpu import assert_fuses, with_simulated_gpu
from tests.training import Net, conv, head

pytestmark = pytest.mark.usefixtures("without_tf32")


def inception():
    def unit(inputs, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, 4, 3, stride, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(m, x):
        x = m.stem(x)
        return m.head(m.last(torch.cat([m.left(x), m.right(x)], 1)))

    right = nn.Sequential(nn.MaxPool2d(2), *unit(4))
    last = nn.Sequential(*unit(8), nn.Dropout(0.3))
    model = Net(forward, stem=unit(2), left=unit(4, stride=2), right=right, last=last, head=head(1))
    return model.to(memory_format=torch.channels_last)


def depthwise():
    stem = nn.Conv2d(2, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()
    separable = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Tanh(), nn.Conv2d(16, 16, 1)
    return nn.Sequential(*stem, *separable, head(16)).to(memory_format=torch.channels_last)


def transformer():
    def forward(m, images):
        x = m.entry(images.flatten(2))
        x = x + m.positions(torch.arange(x.shape[1], device=x.device))
        query, key, value = m.qkv(m.first_norm(x)).chunk(3, -1)
        x = x + (query @ key.mT / 4).softmax(-1) @ value
        x = x + m.down(functional.gelu(m.up(m.second_norm(x))))
        return m.out(x[:, 0]).float()  # As language models do. On a GPU, autocast would leave the log-softmax in bf16.

    layers = {"entry": nn.Linear(36, 16), "positions": nn.Embedding(8, 16), "qkv": nn.Linear(16, 48)}
    layers |= {"first_norm": nn.LayerNorm(16), "second_norm": nn.RMSNorm(16)}
    return Net(forward, up=nn.Linear(16, 32), down=nn.Linear(32, 16), out=nn.Linear(16, 3), **layers)


def small():
    return nn.Sequential(conv(2), nn.Tanh(), head())


def swin_head():
    """Pooling gives LayerNorm's backward a permuted gradient. Eager's result is contiguous, but Inductor's is not."""

    def forward(m, images):
        x = m.norm(m.entry(images.permute(0, 2, 3, 1).contiguous()))
        return m.out(functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1))

    return Net(forward, entry=nn.Linear(2, 8), norm=nn.LayerNorm(8), out=nn.Linear(8, 3))


def unusual_views():
    """No reshape and slice gives these views, and Inductor makes the convolution's result channels-last."""

    def forward(m, images):
        x = m.second(m.first(images).tanh())
        windows = x.unfold(2, 3, 2).square().mean((2, 3, 4))
        y = x * 2
        y.diagonal(0, 2, 3).mul_(3)
        z = y.sin()
        return m.out(windows + z[:, :, 1::4, ::5].mean((2, 3)) + z.diagonal(1, 2, 3).mean(2) + z[:, :, :0].sum((2, 3)))

    return Net(forward, first=conv(2, 8), second=conv(8, 8), out=nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("build", "settings", "kinds"),
    [
        (inception, {}, {"batch_norm", "batch_norm_backward", "max_pool", "max_pool_backward"}),
        (depthwise, {"precision": "bf16"}, {"depthwise_convolution", "depthwise_weight_gradient"}),
        (transformer, {"optimizer": "adamw"}, set()),
        (transformer, {"precision": "bf16"}, {"layer_norm_backward", "fast_gelu", "cross_entropy"}),
        (small, {"batch": 4, "accumulate": 2}, set()),
        (swin_head, {}, set()),
        (unusual_views, {}, set()),
    ],
    ids=[
        "inception",
        "depthwise in bf16",
        "transformer",
        "transformer in bf16",
        "accumulation",
        "Swin's head",
        "unusual views",
    ],
)
@with_simulated_gpu
def test_a_fused_network_passes_the_check(device, build, settings, kinds):
    torch.manual_seed(0)
    found = set(count_kinds(assert_fuses(build(), device, **settings).tape))
    assert kinds <= found and "cat" not in found, found


@with_simulated_gpu
def test_fused_fragments_accumulate_their_gradients(device):
    torch.manual_seed(0)
    assert assert_fuses(small(), device, "pipelined", batch=4).fragments > 1


@with_simulated_gpu
def test_swin_fuses(device):
    from torchvision.models import SwinTransformer

    torch.manual_seed(0)
    swin = SwinTransformer(patch_size=[2, 2], embed_dim=8, depths=[2], num_heads=[2], window_size=[2, 2], num_classes=3)
    assert_fuses(nn.Sequential(nn.Conv2d(2, 3, 1), swin), device, replay=device == "cuda")
