"""Lanework's kernels, by the PyTorch operator that each stands in for."""

from ..tape.tape import Tape
from . import pooling
from .rule import Fault

RULES = {**pooling.RULES}


def faults_in(tape: Tape) -> list[Fault]:
    faults = dict.fromkeys(rule.fault for rule in RULES.values() if rule.fault)
    return [fault for fault in faults if any(fault.strikes(operation, tape.device) for operation in tape.operations)]
