"""Compile all of a tape's own kernels before it first runs."""

from ..tape.tape import Tape
from .loading import load_kernels
from .rule import is_own


def precompile(tape: Tape) -> None:
    """Compile and load the Triton kernels of Lanework's operations on this tape, in parallel."""
    load_kernels(list(filter(is_own, tape.operations)), tape.device)
