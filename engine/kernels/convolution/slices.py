"""Copy a channel slice once for a convolution, such as the part of a concatenation's gradient that it gets.

PyTorch would copy it inside the operator, with a slow kernel, and again for each of the two gradients.
"""

from dataclasses import replace

import torch

from ...tape.tape import View
from ...tape.work import CONVOLUTIONS
from ..channelwise.sums import add_up
from ..flow import Flow, Position
from ..layouts import are_channel_rows
from ..rule import KernelRule, call


def _copy_slice(flow: Flow, position: Position) -> None:
    convolution = flow[position]
    images: View = convolution.args[0]
    if len(images.sizes) != 4 or images.is_dense or not are_channel_rows(images) or images.sizes[2:] == (1, 1):
        return
    strides = torch.empty(images.sizes, device="meta", memory_format=torch.channels_last).stride()
    dense = flow.new_view(images.sizes, strides, images.dtype)
    copy = call(add_up, convolution.origin, creates=[dense], terms=[images], result=dense)
    flow.put(position, copy, replace(convolution, args=(dense, *convolution.args[1:])))


RULE = KernelRule(CONVOLUTIONS, _copy_slice)
