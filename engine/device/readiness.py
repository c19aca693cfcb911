"""Whether this PyTorch can train on this card, asked before a run, with what to do if it cannot."""

import os
import re
from dataclasses import dataclass

import torch

from ..errors import InputError
from .nvml_devices import first_card

_INSTALL = "pytorch.org/get-started gives the command"


def compute_capability(device: torch.device) -> tuple[int, int] | None:
    """ROCm reports numbers too, but they mean something else."""
    return None if torch.version.hip else torch.cuda.get_device_capability(device)


def require_usable(device: torch.device, precision: str) -> None:
    if (capability := compute_capability(device)) is None:
        return
    card = "{} (compute capability {}.{})".format(torch.cuda.get_device_name(device), *capability)
    built = [found for name in torch.cuda.get_arch_list() if (found := _Architecture.parse(name))]
    if built and not any(architecture.runs_on(capability) for architecture in built):
        too_new = capability > min(architecture.capability for architecture in built)
        raise InputError(
            f"This build of PyTorch ({torch.__version__}) has no kernels for the {card}, only for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build for {'a newer' if too_new else 'an older'} "
            f"CUDA ({_INSTALL}), or use --device cpu."
        )
    if precision == "bf16" and capability < (8, 0):
        raise InputError(
            f"bf16 needs compute capability 8.0 or more, which the {card} lacks. Use --precision fp16 or fp32."
        )


def why_gpu_is_unseen() -> str | None:
    """If the machine has an NVIDIA card and PyTorch sees none: the cause, and what to do."""
    if torch.cuda.is_available() or (card := first_card()) is None:
        return None
    found = f"This machine's {card.name} cannot be used"
    if torch.version.cuda is None:
        return f"{found}: PyTorch {torch.__version__} was built without CUDA. Install a CUDA build; {_INSTALL}."
    if card.newest_cuda[0] < int(torch.version.cuda.partition(".")[0]):  # Within a major version, any driver does.
        newest = "{}.{}".format(*card.newest_cuda)
        return (
            f"{found}: its driver ({card.driver}) supports CUDA up to {newest}, and this PyTorch needs CUDA "
            f"{torch.version.cuda}. Update the driver, or install a PyTorch built for CUDA {card.newest_cuda[0]}."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"{found}: CUDA_VISIBLE_DEVICES={visible!r} hides it from PyTorch. Unset that variable to use it."
    return (
        f"{found}: NVML sees it, but CUDA does not start. Restart the machine if its driver was just updated; "
        "in a container, pass the GPU through."
    )


@dataclass(frozen=True)
class _Architecture:
    """One that the build has kernels for: `sm_80`, `sm_90a` or `compute_120`."""

    capability: tuple[int, int]
    portable: bool  # PTX, which the driver compiles for any later card.
    exact: bool

    @staticmethod
    def parse(name: str) -> "_Architecture | None":
        found = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)
        if found is None:
            return None
        return _Architecture((int(found[2]), int(found[3])), found[1] == "compute" and not found[4], found[4] == "a")

    def runs_on(self, card: tuple[int, int]) -> bool:
        if self.exact:
            return card == self.capability
        return card >= self.capability and (self.portable or card[0] == self.capability[0])
