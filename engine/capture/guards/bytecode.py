"""What a code object's instructions tell about the names that it uses."""

import dis
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from types import CodeType, FrameType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_BOOKKEEPING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "KW_NAMES", "NOP")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")


@dataclass(frozen=True)
class GlobalUses:
    """How a code object reaches state outside its own variables."""

    paths: frozenset[tuple[str, ...]]  # Each is a global, and the attributes read from it: ("torch", "nn", "ReLU").
    imports: frozenset[str]  # As written, so with leading dots if relative.
    uses_any_global: bool  # It calls globals(), other than to look up a literal name.


@cache
def global_uses(code: CodeType) -> GlobalUses:
    instructions = _instructions(code)
    paths: set[tuple[str, ...]] = set()
    imports = set()
    uses_any_global = False
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            imports.add("." * instructions[index - 2].argval + instruction.argval)
        elif instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
            following = instructions[index + 1 : index + 8]
            attributes = takewhile(lambda other: other.opname in _ATTRIBUTE_LOADS, following)
            paths.add((instruction.argval, *(attribute.argval for attribute in attributes)))
            if instruction.argval == "globals":
                if key := _literal_key(following[1:]):
                    paths.add((key,))
                else:
                    uses_any_global = True
    return GlobalUses(frozenset(paths), frozenset(imports), uses_any_global)


def strings_in(constants: Iterable[object]) -> Iterator[str]:
    """Yield the strings among a code object's constants, and the parts of those like "loss.weight" or "{0.weight}"."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
            if "." in constant and (" " not in constant or "{" in constant) and "\n" not in constant:
                yield from re.findall(r"\w+", constant)
        elif isinstance(constant, tuple | frozenset):
            yield from strings_in(constant)


def append_only_names(code: CodeType) -> set[str]:
    """Return the variables that the code uses only as `name.append(...)`."""
    names = [str(item.argval) for item in _instructions(code) if isinstance(item.argval, str | tuple)]
    appended_to, used_otherwise = set(), set()
    for name, following in pairwise([*names, ""]):
        if following == "append":
            appended_to.add(name)
        else:
            used_otherwise.add(name)
    return appended_to - used_otherwise


def is_passing_a_value(frame: FrameType) -> bool:
    """Return whether the call that a frame is making has a last argument that is certainly not None."""
    *before, call = (item for item in _instructions(frame.f_code) if item.offset <= frame.f_lasti)
    if call.opname not in ("CALL", "CALL_KW") or not call.arg:
        return False
    if call.opname == "CALL_KW":
        before.pop()  # The keywords' names.
    attributes: list[str] = []
    while before[-1].opname == "LOAD_ATTR":
        attributes.insert(0, before.pop().argval)
    source = before[-1]
    if source.opname in _CONSTANT_LOADS:
        return source.argval is not None
    if not source.opname.startswith("LOAD_"):
        return source.opname == "BINARY_OP" and source.argrepr != "[]"
    value = (frame.f_globals | dict(frame.f_locals)).get(source.argval)
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return value is not None


def _literal_key(instructions: list[dis.Instruction]) -> str | None:
    """Return "KEY" if the instructions are `["KEY"]` or `.get("KEY", constant)` on a dictionary."""
    is_get = bool(instructions) and instructions[0].argval == "get"
    operands = instructions[1:] if is_get else instructions
    constants = list(takewhile(lambda item: item.opname in _CONSTANT_LOADS, operands))
    if not constants or len(constants) == len(operands) or not isinstance(constants[0].argval, str):
        return None
    consumer = operands[len(constants)]
    if consumer.opname in ("CALL", "BINARY_SUBSCR", "STORE_SUBSCR") or consumer.argrepr == "[]":
        return constants[0].argval
    return None


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [item for item in dis.get_instructions(code) if item.opname not in _BOOKKEEPING]
