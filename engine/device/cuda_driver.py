"""Calls into the CUDA driver API, for what PyTorch does not offer."""

from typing import Any

from ..errors import UnavailableError


class Driver:
    """The CUDA driver API, with errors raised as UnavailableError. `purpose` completes "the CUDA driver cannot"."""

    def __init__(self, purpose: str) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise UnavailableError(
                f"to {purpose}, install the cuda-bindings package: pip install cuda-bindings"
            ) from error
        self.api: Any = driver
        self._purpose = purpose

    def call(self, function: str, *arguments: object) -> list[Any]:
        """Call a driver function by name, check its status, and return its other results."""
        status, *values = getattr(self.api, function)(*arguments)
        if int(status):
            raise UnavailableError(f"the CUDA driver cannot {self._purpose}: {status.name}")
        return values
