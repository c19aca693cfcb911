"""The settings that a script usually makes in a `with` block around a forward pass only."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...device.torch_private import autocast_depth

_ATTENTION_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@dataclass(frozen=True)
class ForwardModes:
    device_type: str
    autocast_dtype: torch.dtype | None
    caches_casts: bool
    attention_backends: list[SDPBackend]
    uses_cudnn: bool

    @classmethod
    def current(cls, device_type: str) -> "ForwardModes":
        return cls(
            device_type,
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
            torch.is_autocast_cache_enabled(),
            [backend for backend, is_enabled in _ATTENTION_BACKENDS.items() if is_enabled()],
            torch.backends.cudnn.enabled,
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = self.current(self.device_type)
        # In a region of the script's that is still open, a cached cast would lead out of the block's own graph.
        caches_casts = self.caches_casts and not autocast_depth()
        with ExitStack() as stack:
            is_enabled = self.autocast_dtype is not None
            stack.enter_context(torch.autocast(self.device_type, self.autocast_dtype, is_enabled, caches_casts))
            if now.attention_backends != self.attention_backends:
                stack.enter_context(sdpa_kernel(self.attention_backends))
            if now.uses_cudnn != self.uses_cudnn:
                stack.callback(setattr, torch.backends.cudnn, "enabled", now.uses_cudnn)
                torch.backends.cudnn.enabled = self.uses_cudnn
            yield
