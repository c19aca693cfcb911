"""Makes a Workload from a prototxt.

A Workload's model sees only the image, but in Caffe the label is a blob like any other. So the network is split: the
losses, and every layer that depends on the label, run in the Workload's loss function.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...runs.input_files import decode, read_bytes
from ...spec.settings import Settings
from ..data.datasets import native_shape
from ..data.samples import Batch, Data, Samples, fit_images
from ..workload import DetailedWorkload
from .modules import CaffeLayer, initial_tensor
from .net import IMAGE_BLOB, Net, read_net
from .nodes import CaffeNode, nodes_feeding_a_loss
from .specs import LossSpec, Shape
from .text_format import MAX_BYTES

# A data layer with a larger scale than this leaves the pixels at about 0 to 255.
_MAX_NORMALIZING_SCALE = 0.1
# Caffe's solvers for such pixels go as low as this, and some of those networks diverge at Lanework's default rate.
_UNSCALED_PIXELS_LR = 0.001
_SAMPLES_FOR_MEAN = 64
# Lanework looks these attributes up on a model, so no layer may be named after one.
_RESERVED_NAMES = ("input_shape", "layer_kind")


def load_prototxt(path: Path, stages: Sequence[str], settings: Settings) -> DetailedWorkload:
    """Read a prototxt file, and return its network with newly initialised weights."""
    text = decode(read_bytes(path, 4 * MAX_BYTES))  # A character takes up to four bytes.
    net = read_net(
        text,
        path.name,
        stages=stages,
        input_shape=settings.input_shape,
        data_shape=partial(native_shape, settings.data),
    )
    if not net.trainable_keys():
        raise InputError(f"{path.name}: no loss depends on a weight that can be trained.")

    notes = [*net.notes, *net.warnings]
    lr = None
    has_unscaled_pixels = net.pixels is not None and net.pixels.scale > _MAX_NORMALIZING_SCALE
    if has_unscaled_pixels and settings.optimizer == "sgd" and settings.lr is None:
        lr = _UNSCALED_PIXELS_LR
        notes.append(f"The file leaves pixels unscaled, so the learning rate is {lr}.")

    model = CaffeNet(net)
    return DetailedWorkload(
        model,
        loss=model.total_loss,
        input_shape=net.shapes[IMAGE_BLOB][1:],
        adapt_data=partial(_preprocess_like_caffe, net),
        lr=lr,
        lr_multiplier=model.lr_multiplier,
        label_limit=model.label_limit(),
        blob_shapes=net.blob_shapes,
        notes=tuple(notes),
    )


class CaffeNet(nn.Module):
    """A Caffe network, with one submodule for each layer."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self._net = net
        self._layers: dict[int, CaffeLayer] = {}  # By the id of the node.
        self._lr_mults: dict[nn.Parameter, float] = {}
        self._forward_nodes, self._loss_nodes = _split_at_label(net)
        self._logits_blob = _main_logits_blob(self._loss_nodes)

        nodes = (*self._forward_nodes, *self._loss_nodes)
        outputs = {self._logits_blob, *(top for node in nodes if any(node.loss_weights) for top in node.tops)}
        self._last_readers = {blob: node for node in nodes for blob in node.bottoms if blob not in outputs}
        self._create_layers()
        self._register_layers()

    def forward(self, images: Tensor) -> dict[str, Any]:
        """Run the layers that do not need the label. Return the main logits, and the blobs that the losses need."""
        blobs = {IMAGE_BLOB: images}
        self._run(self._forward_nodes, blobs)
        logits = None if self._logits_blob is None else blobs.get(self._logits_blob)
        return {"logits": logits, "blobs": _OpaqueBlobs(blobs)}

    def total_loss(self, output: dict[str, Any], labels: Tensor) -> Tensor:
        """Run the remaining layers on the output of `forward`, and return the weighted sum of the losses."""
        blobs = dict(output["blobs"].tensors)
        label_blob = self._net.label_blob
        if label_blob is not None:
            blobs[label_blob] = labels.reshape(-1, *self._net.shapes[label_blob][1:])
        self._run(self._loss_nodes, blobs)

        terms = []
        for node in (*self._forward_nodes, *self._loss_nodes):
            for top, loss_weight in zip(node.tops, node.loss_weights, strict=False):
                if loss_weight:
                    loss = blobs[top].sum() if blobs[top].dim() else blobs[top]
                    terms.append(loss * loss_weight)
        return sum(terms[1:], start=terms[0])  # Starting from 0 would launch one more kernel.

    def label_limit(self) -> int | None:
        """Return the smallest number of classes of any classification loss, since the labels must fit them all."""
        class_counts = [self._net.shapes[node.bottoms[0]][1] for node in self._loss_nodes if _is_classifier(node)]
        return min(class_counts, default=None)

    def lr_multiplier(self, parameter: nn.Parameter) -> float:
        return self._lr_mults[parameter]

    def _create_layers(self) -> None:
        """Create every node's module. Nodes that share a weight get the same Parameter."""
        trainable_keys = self._net.trainable_keys()
        weights: dict[str, nn.Parameter] = {}
        for node in self._net.nodes:
            for parameter in node.parameters:
                if parameter.key not in weights:
                    weight = nn.Parameter(
                        initial_tensor(parameter.weight), requires_grad=parameter.key in trainable_keys
                    )
                    weights[parameter.key] = weight
                    self._lr_mults[weight] = parameter.lr_mult
            self._layers[id(node)] = CaffeLayer(node, [weights[parameter.key] for parameter in node.parameters])

    def _register_layers(self) -> None:
        """Add each layer as a submodule. If its name is taken, `relu` becomes `relu'`, then `relu'2`, and so on."""
        collisions: Counter[str] = Counter()
        for node in self._net.nodes:
            base_name = node.name.replace(".", "_")
            name = base_name
            while hasattr(self, name) or name in _RESERVED_NAMES:
                collisions[base_name] += 1
                name = f"{base_name}'" if collisions[base_name] == 1 else f"{base_name}'{collisions[base_name]}"
            self.add_module(name, self._layers[id(node)])

    def _run(self, nodes: Sequence[CaffeNode], blobs: dict[int, Tensor]) -> None:
        """Run nodes in order, and add their tops to `blobs`."""
        for node in nodes:
            tops = self._layers[id(node)](*(blobs[blob] for blob in node.bottoms))
            blobs.update(zip(node.tops, tops, strict=True))
            # Free a blob after its last use. Otherwise eager would keep every activation, and overstate its memory.
            for blob in node.bottoms:
                if self._last_readers.get(blob) is node:
                    blobs.pop(blob, None)


@dataclass(frozen=True)
class _OpaqueBlobs:
    """Hides intermediate blobs from the code that searches a model's output for its logits."""

    tensors: dict[int, Tensor]


def _split_at_label(net: Net) -> tuple[list[CaffeNode], list[CaffeNode]]:
    """Return the nodes that can run without the label, and then the losses and the nodes that depend on the label."""
    forward_nodes = []
    loss_nodes = []
    loss_blobs = {net.label_blob}
    for node in nodes_feeding_a_loss(net.nodes):
        if isinstance(node.spec, LossSpec) or loss_blobs.intersection(node.bottoms):
            loss_blobs.update(node.tops)
            loss_nodes.append(node)
        else:
            forward_nodes.append(node)
    return forward_nodes, loss_nodes


def _is_classifier(node: CaffeNode) -> bool:
    return isinstance(node.spec, LossSpec) and node.spec.takes_class_labels


def _main_logits_blob(loss_nodes: Sequence[CaffeNode]) -> int | None:
    """Return the input of the classification loss with the largest weight. In a tie, the last one wins."""
    classifiers = [node for node in reversed(loss_nodes) if _is_classifier(node)]
    if not classifiers:
        return None
    return max(classifiers, key=lambda node: node.loss_weights).bottoms[0]


@dataclass(frozen=True)
class _ImagePairs:
    """The samples of a Siamese network: two images stacked as channels, and whether they are of the same class."""

    samples: Samples
    shape: Shape

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, indices: Tensor) -> Batch:
        partner_indices = (indices * 7919 + 1) % len(self)  # A prime stride scatters the partners, repeatably.
        images, labels = self.samples.take(indices)
        partners, partner_labels = self.samples.take(partner_indices)
        image_shape = (self.shape[0] // 2, *self.shape[1:])
        stacked = torch.cat([fit_images(images, image_shape), fit_images(partners, image_shape)], 1)
        return stacked, (labels == partner_labels).long()


def _preprocess_like_caffe(net: Net, data: Data) -> Data:
    """Pair the images for a Siamese network, and scale the pixels as the file's data layer would."""
    shape = net.shapes[IMAGE_BLOB][1:]
    if net.is_siamese and data.fit_to and len(shape) == 3 and shape[0] % 2 == 0:
        data = replace(
            data, train=_ImagePairs(data.train, shape), held_out=_ImagePairs(data.held_out, shape), classes=2
        )
    if net.pixels is None or data.fit_to is None:
        return data

    low, high = data.value_range
    zero = low
    if net.pixels.subtracts_mean:  # The file's mean belongs to another data set, so use this one's.
        images = data.train.take(torch.arange(min(len(data.train), _SAMPLES_FOR_MEAN)))[0]
        zero = float(fit_images(images, shape).mean())
    return replace(data, zero=zero, gain=255 * net.pixels.scale / (high - low))
