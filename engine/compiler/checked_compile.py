"""Compiles a user's step and checks it. If other kernels than eager's fail the check, as few as possible are given up.

they differ on several lanes from one   ─▶  the same kernels on one lane
a few layers differ from eager          ─▶  PyTorch's kernels in those layers
anything else, or a second failure      ─▶  PyTorch's kernels everywhere
"""

from collections.abc import Collection
from dataclasses import replace

from ..capture.program import Program
from ..checks.agreement import FailedOverlapCheck
from ..checks.suspects import FailedLocalCheck
from ..errors import RunError
from ..runs.run import Check
from ..schedules.recipe import Options
from ..spec.schedules import FUSED, OWN_KERNELS, ScheduleSpec
from .compiled_program import CompiledProgram
from .compiler import Compiler

_MAX_UNFUSED_SHARE = 0.5  # With more of the step in suspect layers, compiling again would not pay.


def replaces_kernels(spec: ScheduleSpec, options: Options) -> bool:
    return options.fuse or FUSED in spec or OWN_KERNELS in spec


def compile_and_check(program: Program, spec: ScheduleSpec, options: Options) -> CompiledProgram:
    """Raise RunError if PyTorch's own kernels fail. The other ranks take no part, and may be doing anything else."""
    with program.alone(), program.sharing_snapshots():
        compiled = Compiler.for_program(program).compile(spec, options)
        check = _check(compiled)
        if isinstance(check, FailedOverlapCheck) and replaces_kernels(spec, options):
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


def _are_few(layers: Collection[str], program: Program) -> bool:
    operations = [operation for operation in program.tape.operations if operation.origin.phase != "update"]
    count = sum(operation.origin.layer in layers for operation in operations)
    return 0 < count <= _MAX_UNFUSED_SHARE * len(operations)
