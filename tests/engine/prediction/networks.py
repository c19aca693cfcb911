"""Small networks whose operators differ between the CPU and a GPU, and a description of a tape to compare them by."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lanework.engine import Settings, Workload
from lanework.engine.capture.recorder import record_once
from lanework.engine.prediction.recording import record_without_gpu
from lanework.engine.workloads.trainer import Trainer
from tests.training import Net

IMAGES, SEQUENCES = (8, 12, 12), (10, 32)
_LAUNCH_NOTHING = {"empty", "set_"}


def _on_images(*layers):
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), *layers, nn.Flatten(), nn.LazyLinear(3)), IMAGES


def _on_sequences(function, **layers):
    def forward(model, values):
        return model.head(function(model, model.entry(values)).flatten(1))

    return Net(forward, entry=nn.Linear(32, 32), head=nn.LazyLinear(3), **layers), SEQUENCES


def _attention(head_size=16, mask=None, key_heads=4, **options):
    def attend(model, values):
        query, key, value = (
            layer(values).unflatten(-1, (-1, head_size)).transpose(1, 2) for layer in (model.q, model.k, model.v)
        )
        given = mask(model, values) if mask else None
        return functional.scaled_dot_product_attention(query, key, value, given, **options).transpose(1, 2)

    key, value = (nn.Linear(32, key_heads * head_size) for _ in range(2))
    bias = nn.Parameter(torch.zeros(1, 4, 10, 10))
    return _on_sequences(attend, q=nn.Linear(32, 4 * head_size), k=key, v=value, bias=bias)


def _recurrent(layer):
    return _on_sequences(lambda model, values: model.rnn(values)[0], rnn=layer)


def _cells(model, values):
    hidden = state = None
    for step in values.unbind(1)[:3]:
        state = model.lstm(step, state)
        hidden = model.gru(state[0], hidden)
    return hidden


def _elementwise(model, values):
    logits = torch.einsum("btc,bsc->bts", values, values).softmax(-1)
    mixed = torch.cat([logits.cumsum(-1).log(), functional.softplus(values), values.pow(2)], -1)
    mixed[:, 0] = 0
    mixed = mixed * functional.one_hot(values.argmax(-1), 74)
    return torch.addcmul(mixed, mixed, mixed.norm(dim=-1, keepdim=True)) + values.sum(-1, keepdim=True).exp()


def _resampling(model, images):
    images = model.stem(images)
    doubled = functional.interpolate(images, scale_factor=2, mode="bilinear")
    doubled = doubled + functional.interpolate(images, scale_factor=2) + model.up(images)
    padded = functional.pad(functional.pixel_shuffle(doubled, 2), (1, 1, 1, 1), mode="reflect")
    return model.head(functional.adaptive_avg_pool2d(padded, 3).flatten(1))


NETWORKS = {
    "batch norm": lambda: _on_images(nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.2)),
    "frozen batch norm": lambda: _on_images(nn.BatchNorm2d(16).eval(), nn.BatchNorm2d(16, affine=False)),
    "other norms": lambda: _on_images(
        nn.GroupNorm(4, 16), nn.InstanceNorm2d(16, affine=True), nn.Conv2d(16, 16, 1), nn.LayerNorm(12)
    ),
    "convolutions": lambda: _on_images(
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 8, 3, padding="same"),
        nn.PReLU(),
        nn.AvgPool2d(2),
        nn.Dropout2d(),
    ),
    "activations": lambda: _on_images(
        nn.SiLU(), nn.Hardswish(), nn.GELU(), nn.ReLU6(), nn.LeakyReLU(), nn.ELU(), nn.Tanh()
    ),
    "resampling": lambda: (
        Net(_resampling, stem=nn.Conv2d(8, 8, 1), up=nn.ConvTranspose2d(8, 8, 2, 2), head=nn.LazyLinear(3)),
        IMAGES,
    ),
    "signals": lambda: _on_sequences(
        lambda model, values: model.body(values.transpose(1, 2)),
        body=nn.Sequential(nn.Conv1d(32, 16, 3), nn.BatchNorm1d(16), nn.MaxPool1d(2), nn.Flatten(), nn.BatchNorm1d(64)),
    ),
    "rms norm": lambda: _on_sequences(lambda model, values: model.norm(values.float()), norm=nn.RMSNorm(32)),
    "elementwise": lambda: _on_sequences(_elementwise),
    "causal attention": lambda: _attention(is_causal=True, dropout_p=0.1),
    "masked attention": lambda: _attention(mask=lambda model, values: (values[:, None, None, :, 0] > 0).contiguous()),
    "attention with a learnt bias": lambda: _attention(mask=lambda model, values: model.bias),
    "attention with odd heads": lambda: _attention(head_size=10),
    "attention with wide heads": lambda: _attention(head_size=320),
    "grouped attention": lambda: _attention(key_heads=2, enable_gqa=True),
    "encoder": lambda: _on_sequences(
        lambda model, values: model.layer(values), layer=nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    ),
    "checkpointed": lambda: _on_sequences(
        lambda model, values: checkpoint(model.body, values, use_reentrant=False),
        body=nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)),
    ),
    "lstm": lambda: _recurrent(nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: _recurrent(nn.GRU(32, 16)),
    "cells": lambda: _on_sequences(_cells, lstm=nn.LSTMCell(32, 16), gru=nn.GRUCell(16, 16)),
}


def load(settings):
    model, shape = NETWORKS[settings.network]()
    return Workload(model, data=(torch.randn(10, *shape), torch.randint(3, (10,))))


def settings_for(name, precision):
    return Settings.parse(
        network=name, precision=precision, batch=4, optimizer="sgd" if precision == "fp32" else "adamw"
    )


def emulated_tape(settings, load=load):
    return record_without_gpu(load, settings, [1]).segments[1].tape


def real_tape(settings, load=load):
    trainer = Trainer(load(settings), settings, torch.device("cuda", 0))
    return record_once(trainer.run, trainer.model, trainer.inputs).tape


def describe(tape):
    """Return each operation as a line of text, with the dtypes, sizes and strides of its tensors."""

    def layout(view):
        if view.dtype == torch.uint8:
            return "reserve"  # Only cuDNN knows its size.
        strides = [stride if size > 1 else 0 for size, stride in zip(view.sizes, view.strides, strict=True)]
        return f"{str(view.dtype).removeprefix('torch.')}{list(view.sizes)}{strides}".replace(" ", "")

    def inputs(operation):
        """Once any RNN in the process has used dropout, PyTorch passes its state to those without dropout too."""
        unused = None if operation.argument("dropout") else operation.argument("dropout_state")
        return (view for view in operation.views() if view != unused)

    return [
        " ".join([operation.kind, *map(layout, inputs(operation)), "->", *map(layout, filter(None, operation.results))])
        for operation in tape.operations
        if operation.kind not in _LAUNCH_NOTHING
    ]
