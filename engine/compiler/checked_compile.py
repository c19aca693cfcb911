"""Compiles a user's step and checks it. If the check fails, as little speed as possible is given up.

the kernels differ on several lanes from one   ─▶  the same kernels on one lane
a few layers' new kernels differ from eager    ─▶  PyTorch's kernels in those layers
any other failure of new kernels               ─▶  PyTorch's kernels everywhere
"""

from collections.abc import Collection
from dataclasses import replace

from ..capture.program import Program
from ..checks.agreement import FailedOverlapCheck
from ..checks.suspects import FailedLocalCheck
from ..device.garbage import no_full_collections
from ..errors import RunError
from ..runs.run import Check
from ..schedules.recipe import Options
from ..spec.schedules import AUTO, FUSED, OWN_KERNELS, ScheduleSpec
from .compiled_program import CompiledProgram
from .compiler import Compiler

_MAX_UNFUSED_SHARE = 0.5  # With more of the step in suspect layers, compiling again would not pay.


def replaces_kernels(spec: ScheduleSpec, options: Options) -> bool:
    return options.fuse or FUSED in spec or OWN_KERNELS in spec


def compile_and_check(program: Program, spec: ScheduleSpec, options: Options) -> CompiledProgram:
    """Raise RunError if PyTorch's own kernels fail. The other ranks take no part, and may be doing anything else."""
    with program.alone(), no_full_collections, program.sharing_snapshots():
        compiled = Compiler.for_program(program).compile(spec, options)
        check = _check(compiled)
        if _may_be_due_to_overlap(check, compiled) and (AUTO in spec or replaces_kernels(spec, options)):
            remark = f"The step runs without overlap, because it gave other results with it. {check.message}"
            compiled = replace(compiled.on_one_lane(), failed_check_remarks=(remark,))
            check = _check(compiled)
    if check.passed:
        return compiled
    if not replaces_kernels(spec, options):
        raise RunError(f"The numerical check of {spec} failed. {check.message}")
    del compiled  # The next attempt needs its memory.
    if isinstance(check, FailedLocalCheck) and not options.unfused_layers and _are_few(check.suspect_layers, program):
        compiled = compile_and_check(program, spec, replace(options, unfused_layers=check.suspect_layers))
        remark = f"Some layers run unfused, because their fused kernels failed the check. {check.message}"
        return replace(compiled, failed_check_remarks=(*compiled.failed_check_remarks, remark))
    compiled = compile_and_check(program, spec.without(FUSED).without(OWN_KERNELS), replace(options, fuse=False))
    note = f"the fused kernels failed their check. {check.message.rstrip('.')}"
    return replace(compiled, segments=[part and replace(part, fusion_note=note) for part in compiled.segments])


def _check(compiled: CompiledProgram) -> Check:
    with compiled.start() as executor:
        return compiled.check(executor)


def _may_be_due_to_overlap(check: Check, compiled: CompiledProgram) -> bool:
    """Some kernels add in the order in which their blocks start. That may be the same in every run on one lane."""
    segments = list(filter(None, compiled.segments))
    if check.passed or all(segment.plan.lanes == 1 for segment in segments):
        return False
    return isinstance(check, FailedOverlapCheck) or not any(segment.changes_rounding for segment in segments)


def _are_few(layers: Collection[str], program: Program) -> bool:
    operations = [operation for operation in program.tape.operations if operation.origin.phase != "update"]
    count = sum(operation.origin.layer in layers for operation in operations)
    return 0 < count <= _MAX_UNFUSED_SHARE * len(operations)
