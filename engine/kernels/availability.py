"""Whether Lanework's Triton kernels can run on a device, and if not, what to install."""

import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch

from ..device.readiness import compute_capability
from ..errors import UnavailableError, first_line
from .loading import is_out_of_resources
from .pooling.operators import PoolWindow, max_pool

_MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton supports no older GPU.


def supports_device(device: torch.device) -> bool:
    """Return whether the device is a GPU that Lanework's kernels support."""
    return device.type == "cuda" and (compute_capability(device) or (0, 0)) >= _MIN_COMPUTE_CAPABILITY


@cache
def require_triton(device: torch.device) -> None:
    """Raise UnavailableError unless Triton works here. It needs a C toolchain, so only a trial launch can tell."""
    try:
        images = torch.zeros(1, 64, 4, 4, dtype=torch.bfloat16, device=device)
        window = PoolWindow(size=3, stride=2, padding=0, count_include_pad=1)
        max_pool(images.contiguous(memory_format=torch.channels_last), (1, 64, 1, 1), list(window))
    except ImportError as error:
        raise UnavailableError(f"Triton cannot be loaded: {first_line(error)}") from error
    except Exception as error:
        if is_out_of_resources(error):
            return  # The kernel was built, so Triton works. The rules leave out each kernel that does not fit.
        cause = _missing_build_tool() or first_line(error)
        raise UnavailableError(f"Triton cannot build kernels here: {cause}") from error


def _missing_build_tool() -> str | None:
    """Return advice on the part of Triton's C toolchain that is missing, looking where Triton does."""
    compiler = os.environ.get("CC")
    if compiler and not shutil.which(compiler):
        return f"CC names {compiler}, which is not installed; install gcc, and unset CC"
    has_compiler = bool(compiler or shutil.which("gcc") or shutil.which("clang"))
    has_headers = (_python_include_dir() / "Python.h").exists()
    if not has_compiler and not has_headers:
        return "there is no C compiler and no Python.h; install gcc and python3-dev"
    if not has_compiler:
        return "there is no C compiler; install gcc"
    if not has_headers:
        return f"Python.h is missing; install python3-dev (for Python {sysconfig.get_python_version()})"
    return None


def _python_include_dir() -> Path:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's own scheme points into /usr/local, where the headers are not.
        scheme = "posix_prefix"
    return Path(sysconfig.get_paths(scheme)["include"])
