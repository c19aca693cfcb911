"""A Caffe Net as a Workload. Layers that need the label, and the losses, run as the Workload's loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...runs.outside_files import decode, read_bytes
from ...spec.settings import Settings
from ..data.datasets import native_shape
from ..data.samples import Batch, Data, Samples, fit_images
from ..workload import DetailedWorkload
from . import actions
from .modules import CaffeLayer, filled
from .net import Net, Node, read_net
from .text_format import MAX_BYTES

# Caffe's solvers for unscaled pixels go as low as this, and the usual rate diverges on some.
_RAW_PIXEL_LR = 0.001


class CaffeNet(nn.Module):
    def __init__(self, net: Net) -> None:
        super().__init__()
        self._net = net
        self._layers: dict[int, CaffeLayer] = {}
        weights: dict[str, nn.Parameter] = {}
        self._multipliers: dict[nn.Parameter, float] = {}
        learning = net.learning_keys()
        for node in net.nodes:
            for parameter in (p for p in node.parameters if p.key not in weights):
                weights[parameter.key] = nn.Parameter(filled(parameter.weight), parameter.key in learning)
                self._multipliers[weights[parameter.key]] = parameter.lr_mult
            self._layers[id(node)] = CaffeLayer(node, [weights[parameter.key] for parameter in node.parameters])
        self._early, self._late = _split_at_label(net)
        self._scores = _class_scores(self._late)
        nodes = (*self._early, *self._late)
        kept = {self._scores, *(top for node in nodes if any(node.loss_weights) for top in node.tops)}
        self._last_reader = {blob: node for node in nodes for blob in node.bottoms if blob not in kept}
        repeats: Counter[str] = Counter()
        for node in net.nodes:
            name = stem = node.name.replace(".", "_")
            while hasattr(self, name) or name in ("input_shape", "layer_kind"):
                repeats[stem] += 1
                name = f"{stem}'{repeats[stem] if repeats[stem] > 1 else ''}"
            self.add_module(name, self._layers[id(node)])

    def forward(self, images: Tensor) -> dict[str, Any]:
        blobs = self._run(self._early, {0: images})
        scores = blobs.get(self._scores) if self._scores is not None else None
        return {"logits": scores, "blobs": _Blobs(blobs)}

    def total_loss(self, output: dict[str, Any], labels: Tensor) -> Tensor:
        blobs = dict(output["blobs"].tensors)
        if self._net.label is not None:
            blobs[self._net.label] = labels.reshape(-1, *self._net.shapes[self._net.label][1:])
        self._run(self._late, blobs)
        first, *rest = (
            (blobs[top].sum() if blobs[top].dim() else blobs[top]) * weight
            for node in (*self._early, *self._late)
            for top, weight in zip(node.tops, node.loss_weights, strict=False)
            if weight
        )
        return sum(rest, first)

    def label_limit(self) -> int | None:
        """The fewest classes that any loss has, since labels must fit all of them."""
        return min(
            (self._net.shapes[node.bottoms[0]][1] for node in self._late if _takes_classes(node)),
            default=None,
        )

    def lr_multiplier(self, parameter: nn.Parameter) -> float:
        return self._multipliers[parameter]

    def _run(self, nodes: Sequence[Node], blobs: dict[int, Tensor]) -> dict[int, Tensor]:
        for node in nodes:
            blobs.update(zip(node.tops, self._layers[id(node)](*(blobs[blob] for blob in node.bottoms)), strict=True))
            for blob in node.bottoms:  # Or eager would hold every activation, and look greedy.
                if self._last_reader.get(blob) is node:
                    blobs.pop(blob, None)
        return blobs


@dataclass(frozen=True)
class _Blobs:
    """Wrapped, so that nothing takes them for class scores."""

    tensors: dict[int, Tensor]


def _takes_classes(node: Node) -> bool:
    return isinstance(node.action, actions.Loss) and node.action.function.startswith(("softmax", "hinge"))


def _class_scores(late: Sequence[Node]) -> int | None:
    """The main head: that of the heaviest loss, and of those the last."""
    heads = [node for node in reversed(late) if _takes_classes(node)]
    return max(heads, key=lambda node: node.loss_weights).bottoms[0] if heads else None


def _split_at_label(net: Net) -> tuple[list[Node], list[Node]]:
    early: list[Node] = []
    late: list[Node] = []
    late_blobs = {net.label}
    for node in net.trained_nodes():
        if isinstance(node.action, actions.Loss) or late_blobs.intersection(node.bottoms):
            late_blobs.update(node.tops)
            late.append(node)
        else:
            early.append(node)
    return early, late


@dataclass(frozen=True)
class _Pairs:
    """Each image with another, stacked as channels, and whether the two are of one class."""

    samples: Samples
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Tensor) -> Batch:
        (first, labels), (second, others) = (
            self.samples.take(indices),
            self.samples.take((indices * 7919 + 1) % len(self)),
        )
        half = (self.shape[0] // 2, *self.shape[1:])
        return torch.cat([fit_images(first, half), fit_images(second, half)], 1), (labels == others).long()


def _as_caffe_would(net: Net, data: Data) -> Data:
    shape = net.shapes[0][1:]
    if net.paired and data.fit_to and len(shape) == 3 and shape[0] % 2 == 0:
        data = replace(data, train=_Pairs(data.train, shape), held_out=_Pairs(data.held_out, shape), classes=2)
    if net.pixels is None or data.fit_to is None:
        return data
    low, high = data.value_range
    if net.pixels.centred:  # The file's mean is that of other images; this data's own stands in for it.
        zero = float(fit_images(data.train.take(torch.arange(min(len(data.train), 64)))[0], shape).mean())
    else:
        zero = low
    return replace(data, zero=zero, gain=255 * net.pixels.scale / (high - low))


def load_prototxt(path: Path, stages: Sequence[str], settings: Settings) -> DetailedWorkload:
    text = decode(read_bytes(path, 4 * MAX_BYTES))
    net = read_net(
        text,
        path.name,
        stages=stages,
        input_shape=settings.input_shape,
        data_shape=partial(native_shape, settings.data),
    )
    if not net.learning_keys():
        raise InputError(f"{path.name}: no loss depends on a weight that can be trained.")
    model = CaffeNet(net)
    raw = net.pixels is not None and net.pixels.scale > 0.1 and settings.optimizer == "sgd" and settings.lr is None
    return DetailedWorkload(
        model,
        loss=model.total_loss,
        input_shape=net.shapes[0][1:],
        adapt_data=partial(_as_caffe_would, net),
        lr=_RAW_PIXEL_LR if raw else None,
        lr_multiplier=model.lr_multiplier,
        label_limit=model.label_limit(),
        blob_shapes=net.blob_shapes,
        notes=(
            *net.notes,
            *net.warnings,
            *([f"The file leaves pixels unscaled, so the learning rate is {_RAW_PIXEL_LR}."] if raw else []),
        ),
    )
