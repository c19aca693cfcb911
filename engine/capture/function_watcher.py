"""Watches the functions that a step calls, for what they do without a dispatched operator.

`.tolist()` reads a tensor's memory directly. So do `torch.tensor([a, b])`, an index such as `x[[i, j]]`, and a few
operators that take sizes as a tensor, as `tensor_split` does.
"""

import dis
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType, FrameType, FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from ..device.torch_private import during_backward
from ..tape.tape import leaves
from .draws.compared_number import ComparedNumber
from .draws.comparisons import is_only_compared
from .source_lines import STEP_OWNERS, Owner, owner_of

_READS_ALL_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_", "map2_"}
# These normally dispatch an operator, but not when a constructor such as `torch.Tensor([a, b])` calls them.
_READS_ONE_VALUE = {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"}
_TAKES_NESTED_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
# The position and the name of the parameter that holds sizes.
_TAKES_SIZES = {
    "tensor_split": (1, "tensor_indices_or_sections"),
    "_pack_padded_sequence": (1, "lengths"),
    "_pad_packed_sequence": (1, "batch_sizes"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (1, "batch_sizes")),
}


class ReadListener(Protocol):
    in_instance_norm: bool  # The dispatcher sees an InstanceNorm only as a BatchNorm.
    operators_seen: int

    @property
    def is_recording(self) -> bool: ...

    def note_python_read(self, tensor: Tensor, how: str) -> None: ...


class FunctionWatcher(TorchFunctionMode):
    def __init__(self, listener: ReadListener) -> None:
        super().__init__()
        self._listener = listener

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block. A mode is off inside the functions that it handles, so `backward()` must enter it again."""
        with self, during_backward(self):
            yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        func = _behind_user_patch(func, sys._getframe(1))
        listener = self._listener
        try:  # The tracer intercepts getattr, which makes it slow.
            name = func.__name__
        except AttributeError:
            name = ""
        if name == "item" and listener.is_recording and _is_compared_number(args[0], sys._getframe(1)):
            return ComparedNumber(args[0])
        if name in _READS_ALL_VALUES:
            listener.note_python_read(args[0], "reads a tensor's values in Python (.tolist() or .numpy())")
        elif name == "__repr__" and not _is_being_printed(sys._getframe(1)):
            listener.note_python_read(args[0], "reads a tensor's values as text, with str() or repr()")
        elif name in _TAKES_NESTED_DATA:
            for tensor in _tensors_in_data(name, [*args, *kwargs.values()]):
                listener.note_python_read(tensor, "reads a list of tensors as numbers, which torch.stack would not")
        elif name in _TAKES_SIZES:
            position, keyword = _TAKES_SIZES[name]
            sizes = args[position] if len(args) > position else kwargs.get(keyword)
            if isinstance(sizes, Tensor) and not sizes.is_floating_point():  # An unpacked RNN's state has that place.
                listener.note_python_read(sizes, f"gives {name} its sizes as a tensor")
        elif name == "ctc_loss":
            args = _with_lengths_as_lists(args)
        operators_before = listener.operators_seen
        listener.in_instance_norm = name == "instance_norm"
        try:
            result = func(*args, **kwargs)
        finally:
            listener.in_instance_norm = False
        if name in _READS_ONE_VALUE and listener.operators_seen == operators_before:
            listener.note_python_read(args[0], "reads a tensor's value in Python")
        return result


def _is_compared_number(tensor: Tensor, caller: FrameType) -> bool:
    """Return whether the step's code calls `tensor.item()` only to compare the number that it gives."""
    return (
        type(tensor) is Tensor
        and (tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64))
        and tensor.numel() == 1
        and owner_of(caller.f_code.co_filename) in STEP_OWNERS
        and is_only_compared(caller, "item")
    )


def _with_lengths_as_lists(args: Sequence[Any]) -> Sequence[Any]:
    """Return ctc_loss's arguments, with lists in place of lengths that are on another device than its input.

    PyTorch converts them itself, but not under a dispatch mode, where it raises an error instead.
    """
    lengths = args[2:4]
    if len(lengths) < 2 or not all(isinstance(tensor, Tensor) for tensor in lengths):
        return args
    if all(tensor.device == args[0].device for tensor in lengths):
        return args
    return *args[:2], *(tensor.flatten().tolist() for tensor in lengths), *args[4:]


def _is_being_printed(frame: FrameType) -> bool:
    """Return whether the text that this call makes goes straight to `print` or to a logger, and so steers nothing."""
    while frame.f_back and owner_of(frame.f_code.co_filename) in (Owner.TORCH, Owner.LANEWORK):
        frame = frame.f_back
    if frame.f_code.co_filename == logging.__file__:
        return True
    instructions = [item for item in dis.get_instructions(frame.f_code) if item.offset <= frame.f_lasti]

    def start(instruction: dis.Instruction) -> object:
        return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)

    return any(item.argval == "print" and start(item) == start(instructions[-1]) for item in instructions)


def _behind_user_patch(func: Callable[..., Any], caller: FrameType) -> Callable[..., Any]:
    """Return the function of PyTorch's that is being called, where the user has replaced it with a wrapper.

    Such a function looks itself up by name to tell a mode what is called. It then finds the wrapper, which is already
    running, and must not run twice.
    """
    if type(func) is not FunctionType or owner_of(func.__code__.co_filename) not in STEP_OWNERS:
        return func
    if caller.f_code is handle_torch_function.__code__ and caller.f_back:
        is_torch = owner_of(caller.f_back.f_code.co_filename) is Owner.TORCH
        return _function_of(caller.f_back) if is_torch else func
    names = [name for name, method in vars(Tensor).items() if method is func]
    return getattr(Tensor.__base__, names[0], func) if names else func


def _function_of(frame: FrameType) -> FunctionType:
    """Return a copy of the function that a frame is running, with the frame's arguments as its defaults."""
    code, variables = frame.f_code, frame.f_locals
    positional = code.co_varnames[: code.co_argcount]
    keyword_only = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    cells = tuple(CellType(variables[name]) for name in code.co_freevars)
    function = FunctionType(code, frame.f_globals, argdefs=tuple(variables[name] for name in positional), closure=cells)
    function.__kwdefaults__ = {name: variables[name] for name in keyword_only}
    return function


def _tensors_in_data(name: str, arguments: Sequence[Any]) -> Iterator[Tensor]:
    """Yield the tensors inside those sequences from which the function builds a new tensor."""
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1]
        # An index's own items are used as they are. PyTorch treats a short list that holds tensors as a tuple.
        is_tuple = isinstance(index, tuple) or (isinstance(index, list) and len(index) < 32)
        arguments = index if is_tuple else [index]
    for argument in arguments:
        if not isinstance(argument, Tensor):
            yield from leaves(argument, Tensor)
