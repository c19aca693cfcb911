"""Which errors a measurement survives, and how it words them."""

import torch

from ..device import ranks
from ..device.hardware import is_out_of_memory
from ..errors import LaneworkError, first_line
from ..workloads.user_code import describe

MEASUREMENT_ERRORS = (LaneworkError, RuntimeError, MemoryError)


def explain(error: BaseException) -> str:
    """Return a message for the user."""
    cause = error.__cause__ or error
    if ranks.world_size() > 1 and type(cause) is RuntimeError and "gloo" in str(cause).lower():
        return ranks.LOST  # Gloo has no exception class for a closed connection.
    if isinstance(error, LaneworkError):
        return str(error)
    if is_out_of_memory(error):
        return "The device ran out of memory. Try a smaller batch, fewer lanes or fewer schedules."
    if isinstance(error, torch.AcceleratorError):
        return f"The GPU faulted, which ends this run but not the next: {first_line(error)}"
    return describe(error)
