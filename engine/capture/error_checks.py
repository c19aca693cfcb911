"""Operators that neither allocate nor write. A tape may leave one out only if it is known to be pure.

The others return a number, which is a data-dependent read, or raise an error for some values, as `_assert_async` and
the check after `linalg.cholesky` do. Whether such a check passes is read like `if tensor.all()`, so that a batch which
fails it runs eagerly, and raises just as it would without Lanework. Where that is impossible, the check stays on the
tape if the device can run it there.
"""

import dis
import sys
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType

import torch

from ..tape.effects import ASSERTION, LINALG_CHECK
from ..tape.tape import Operation
from .source_lines import Owner, call_step, owner_of

# For each check, an operator that reduces its first argument to the yes or no that decides it.
CONDITIONS = {ASSERTION: torch.ops.aten.all.default, LINALG_CHECK: torch.ops.aten.any.default}

# These make their check inside, where the recorder cannot separate it.
_CHECK_THEIR_VALUES = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_lstsq", "linalg_pinv", "multinomial"}
_PURE_NAMESPACES = {"prim", "profiler", "inductor"}
# These read no tensor's values, or only print.
_PURE_PREFIXES = ("sym_", "_use_cudnn_", "_use_miopen_", "_can_use_")
_PURE_OPERATORS = {
    "_assert_scalar",
    "_assert_tensor_metadata",
    "_fused_sdp_choice",
    "_has_compatible_shallow_copy_type",
    "_has_same_storage_numel",
    "_print",
    "can_cast",
    "cudnn_is_acceptable",
    "dim",
    "is_complex",
    "is_conj",
    "is_contiguous",
    "is_floating_point",
    "is_inference",
    "is_neg",
    "is_non_overlapping_and_dense",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "is_signed",
    "is_strides_like_format",
    "numel",
    "promote_types",
    "record_stream",
    "result_type",
    "size",
    "storage_offset",
    "stride",
}


def is_known_to_be_pure(operation: Operation, *, returns_tensors: bool) -> bool:
    """Return whether an operation that allocated and wrote nothing may be left off the tape."""
    namespace = getattr(operation.operator, "namespace", None)
    if namespace != "aten":
        return namespace in _PURE_NAMESPACES or (returns_tensors and getattr(operation.operator, "is_view", False))
    return returns_tensors or operation.kind in _PURE_OPERATORS or operation.kind.startswith(_PURE_PREFIXES)


def can_stay_on_tape(check: Operation, device: torch.device) -> bool:
    """Return whether the running check would have the same effect if a replay ran it."""
    if device.type == "cuda":  # A CUDA graph can hold a device-side assert, but cannot wait for the host.
        return check.kind == ASSERTION
    return not _is_error_caught()


def may_raise_into_handler(operator_name: str) -> bool:
    """Return whether the running CPU operator raises for some values, where the user's code catches errors."""
    return operator_name in _CHECK_THEIR_VALUES and _is_error_caught()


def _is_error_caught() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not call_step.__code__:
        if owner_of(frame.f_code.co_filename) is Owner.USER and _handles_errors(frame.f_code):
            return True
        frame = frame.f_back
    return False


@cache
def _handles_errors(code: CodeType) -> bool:
    """Return whether the code has an `except` clause, which a replay would skip."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)
