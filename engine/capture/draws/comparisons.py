"""Proves from bytecode that a call's result is only ever compared.

    if random.random() < p: …            r = torch.rand(1).item()
                                         if self.training and low < r < high: …

Python then learns nothing from the number but each comparison's yes or no. Any instruction that is not listed here
counts as another use.
"""

import dis
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType

_CALLS = {"CALL", "CALL_KW"}
_SKIPPED = {"EXTENDED_ARG", "NOP"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_FREE_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "PUSH_NULL", "KW_NAMES"}
# How many values each instruction takes from the stack.
_OPERANDS = {
    **dict.fromkeys(_LOCAL_LOADS | _FREE_LOADS, 0),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "UNARY_NEGATIVE"), 1),
    **dict.fromkeys(("BINARY_OP", "BINARY_SUBSCR"), 2),
}
_CHAINED_COMPARISON = [("SWAP", 2), ("COPY", 2)]
_READS_ALL_LOCALS = {"locals", "vars", "eval", "exec", "f_locals"}


def is_only_compared(frame: FrameType, function_name: str) -> bool:
    """Return whether the frame is calling a function by this name, and does nothing with the result but compare it."""
    return _is_only_compared(frame.f_code, frame.f_lasti, function_name)


@cache
def _is_only_compared(code: CodeType, offset: int, function_name: str) -> bool:
    instructions = [item for item in dis.get_instructions(code) if item.opname not in _SKIPPED]
    index = max(index for index, item in enumerate(instructions) if item.offset <= offset)
    if instructions[index].opname == "PRECALL":  # Python 3.11 may make the call there.
        index += 1
    if instructions[index].opname not in _CALLS or _callee_name(instructions, index) != function_name:
        return False
    user = _user_of_result(instructions, index)
    if user is None or user.opname != "STORE_FAST":
        return user is not None
    return _READS_ALL_LOCALS.isdisjoint(code.co_names) and _is_variable_only_compared(instructions, user.argval)


def _callee_name(instructions: Sequence[dis.Instruction], call: int) -> object:
    """Step back over the call's arguments, to the name that was loaded before them."""
    remaining = instructions[call].argval + (instructions[call].opname == "CALL_KW")
    index = call - 1 - (instructions[call - 1].opname == "PRECALL")
    while index > 0 and (remaining > 0 or instructions[index].opname == "PUSH_NULL"):
        remaining -= _stack_effect(instructions[index])
        index -= 1
    return instructions[index].argval


def _is_variable_only_compared(instructions: Sequence[dis.Instruction], name: str) -> bool:
    for index, item in enumerate(instructions):
        names = item.argval if isinstance(item.argval, tuple) else (item.argval,)
        if item.opcode not in dis.haslocal or name not in names or item.opname in ("STORE_FAST", "DELETE_FAST"):
            continue
        user = _user_of_result(instructions, index) if item.opname in _LOCAL_LOADS else None
        if user is None or user.opname == "STORE_FAST":
            return False
    return True


def _user_of_result(instructions: Sequence[dis.Instruction], index: int) -> dis.Instruction | None:
    """Return the instruction that compares, drops or stores what the one at `index` pushed. None is any other use."""
    above = 0  # The values on the stack above it.
    while True:
        index += 1
        item = instructions[index]
        if item.opname == "JUMP_FORWARD":
            index = next(number for number, other in enumerate(instructions) if other.offset >= item.argval) - 1
            continue
        is_chained = [(other.opname, other.arg) for other in instructions[index : index + 2]] == _CHAINED_COMPARISON
        if above <= 1 and (item.opname == "COMPARE_OP" or (is_chained and _compares(instructions, index + 2))):
            return item
        if above == 0 and item.opname in ("POP_TOP", "STORE_FAST"):
            return item
        if item.opname == "PRECALL":
            continue
        is_call = item.opname == "CALL"
        operands = item.argval + 2 if is_call else _OPERANDS.get(item.opname)
        if operands is None or operands > above:
            return None
        above += 1 - operands if is_call else _stack_effect(item)


def _compares(instructions: Sequence[dis.Instruction], index: int) -> bool:
    return instructions[index].opname == "COMPARE_OP"


def _stack_effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg)
