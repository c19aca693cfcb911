"""Checks before a run that this build of PyTorch can train on this GPU, and says what to do if it cannot."""

import os
import re
from dataclasses import dataclass

import torch

from ..errors import InputError
from .nvml_devices import first_gpu

_INSTALL_HINT = "pytorch.org/get-started gives the command"


def compute_capability(device: torch.device) -> tuple[int, int] | None:
    """Return the CUDA compute capability, or None on ROCm, whose numbers mean something else."""
    return None if torch.version.hip else torch.cuda.get_device_capability(device)


def require_usable(device: torch.device, precision: str) -> None:
    """Raise InputError if PyTorch has no kernels for this GPU, or the GPU lacks this precision."""
    capability = compute_capability(device)
    if capability is None:
        return
    major, minor = capability
    gpu = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    architectures = list(filter(None, map(_Architecture.parse, torch.cuda.get_arch_list())))
    if architectures and not any(architecture.runs_on(capability) for architecture in architectures):
        too_new = capability > min(architecture.capability for architecture in architectures)
        raise InputError(
            f"This build of PyTorch ({torch.__version__}) has no kernels for the {gpu}, only for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build for {'a newer' if too_new else 'an older'} "
            f"CUDA ({_INSTALL_HINT}), or use --device cpu."
        )
    if precision == "bf16" and capability < (8, 0):
        raise InputError(
            f"bf16 needs compute capability 8.0 or more, which the {gpu} lacks. Use --precision fp16 or fp32."
        )


def why_gpu_is_unseen() -> str | None:
    """If the machine has an NVIDIA GPU but PyTorch sees none, return the cause and what to do about it."""
    if torch.cuda.is_available():
        return None
    gpu = first_gpu()
    if gpu is None:
        return None
    problem = f"This machine's {gpu.name} cannot be used"
    if torch.version.cuda is None:
        return f"{problem}: PyTorch {torch.__version__} was built without CUDA. Install a CUDA build; {_INSTALL_HINT}."
    driver_major, driver_minor = gpu.max_cuda_version
    if driver_major < int(torch.version.cuda.partition(".")[0]):  # Within a major version, any driver works.
        return (
            f"{problem}: its driver ({gpu.driver_version}) supports CUDA up to {driver_major}.{driver_minor}, and this "
            f"PyTorch needs CUDA {torch.version.cuda}. Update the driver, or install a PyTorch built for CUDA "
            f"{driver_major}."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"{problem}: CUDA_VISIBLE_DEVICES={visible!r} hides it from PyTorch. Unset that variable to use it."
    return (
        f"{problem}: NVML sees it, but CUDA does not start. Restart the machine if its driver was just updated; "
        "in a container, pass the GPU through."
    )


@dataclass(frozen=True)
class _Architecture:
    """An architecture that PyTorch was compiled for, such as `sm_80`, `sm_90a` or `compute_120`."""

    capability: tuple[int, int]
    is_portable_ptx: bool  # The driver can compile it for any later GPU.
    needs_exact_match: bool  # The suffix "a" marks code for this one capability.

    @staticmethod
    def parse(name: str) -> "_Architecture | None":
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)
        if match is None:
            return None
        kind, major, minor, suffix = match.groups()
        return _Architecture(
            capability=(int(major), int(minor)),
            is_portable_ptx=kind == "compute" and not suffix,
            needs_exact_match=suffix == "a",
        )

    def runs_on(self, capability: tuple[int, int]) -> bool:
        if self.needs_exact_match:
            return capability == self.capability
        same_major_version = capability[0] == self.capability[0]
        return capability >= self.capability and (self.is_portable_ptx or same_major_version)
