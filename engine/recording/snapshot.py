"""A copy of all that a step may change, and putting it back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tape.tape import Tensors


@dataclass(frozen=True)
class Snapshot:
    tensors: Tensors
    cpu_random: Tensor
    cuda_random: Tensor | None


def take_snapshot(state: Tensors, device: torch.device, keep_on: torch.device | None = None) -> Snapshot:
    tensors = {key: tensor.detach().to(keep_on or tensor.device, copy=True) for key, tensor in state.items()}
    return Snapshot(tensors, torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None)


@torch.no_grad()
def restore_snapshot(state: Tensors, snapshot: Snapshot, device: torch.device) -> None:
    """In place, because tapes and graphs hold these tensors' addresses. Newer optimizer state becomes zero."""
    for key, tensor in state.items():
        if key in snapshot.tensors:
            tensor.copy_(snapshot.tensors[key])
        elif key.kind == "optimizer state":
            tensor.zero_()
    torch.set_rng_state(snapshot.cpu_random)
    if snapshot.cuda_random is not None:
        torch.cuda.set_rng_state(snapshot.cuda_random, device)
