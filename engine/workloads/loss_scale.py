"""fp16's loss scale. It lives on the device, so a replay skips an overflowed update as eager does."""

import torch
from torch import Tensor

from ..device.torch_private import scaler_state
from ..tape.tape import Key, Tensors

FIRST_SCALE = 2.0**16


class LossScale:
    """PyTorch's GradScaler, which never waits for the host if the optimizer is fused. Off, it does nothing."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._scaler = torch.amp.GradScaler(device.type, FIRST_SCALE, enabled=enabled)
        self.state: Tensors = {}
        self.factor: Tensor | None = None
        if enabled:
            self._scaler.scale(torch.zeros((), device=device))  # Its tensors are made on first use.
            self.factor, good_steps = scaler_state(self._scaler)
            self.state = {Key("buffer", "(loss scale)"): self.factor, Key("buffer", "(steps at scale)"): good_steps}

    def scaled(self, tensor: Tensor) -> Tensor:
        return self._scaler.scale(tensor)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscale the gradients in place, and update unless one has overflowed."""
        self._scaler.unscale_(optimizer)
        self._scaler.step(optimizer)

    def adjust(self) -> None:
        """Once a step, after every optimizer."""
        self._scaler.update()
