"""Makes a Program of a script's recorded step, or says why there is none."""

from dataclasses import dataclass

from ...capture.collectives import collectives_on
from ...capture.data_dependent_reads import ClassifiedReads
from ...capture.program import Program
from ...capture.replayable import unsupported_operations
from ...capture.segment_step import replay_modes
from ...errors import GraphBreak, UnreplayableError
from ...experiment.failures import MEASUREMENT_ERRORS, explain
from ...runs.run import LOSS
from .script_step import ScriptStep
from .trial_replay import host_exchanges, with_fixed_shapes


@dataclass(frozen=True)
class PreparedReplay:
    program: Program | str  # Or why there is none.
    # Why there is no Program or, if there is one, why a CUDA graph will probably refuse it.
    graph_breaks: tuple[GraphBreak, ...] = ()


def prepare_replay(step: ScriptStep, *, exact_updates: bool) -> PreparedReplay:
    """Return a Program that repeats this very step, with every value that Python read held fixed."""
    try:
        return _prepare(step, exact_updates)
    except UnreplayableError as error:
        # An operator that is known to be unsupported is the likelier cause of a failed check, and has a line.
        refusal = UnreplayableError([*unsupported_operations(step.tape)] or error.graph_breaks)
        return PreparedReplay(str(refusal), refusal.graph_breaks)
    except MEASUREMENT_ERRORS as error:
        return PreparedReplay(explain(error))


def _prepare(step: ScriptStep, exact_updates: bool) -> PreparedReplay:
    if step.omissions:
        raise UnreplayableError(step.omissions)
    assert step.observation and step.start
    if collectives_on(step.tape):
        return PreparedReplay("The step calls torch.distributed. Run the script without that.")
    with step.start.retake():
        with replay_modes(step.tape.device):
            step.start.restore()
            tape = with_fixed_shapes(step.tape)
            step.start.restore()
            exchanges = host_exchanges(tape)
        step.start.restore()
        draws = step.reads.draws
        if draws and all(operation.origin.layer == LOSS for operation in draws.tape.operations):
            draws = None  # Outside the network they sample or augment the batch, and the batch is held fixed.
        reads = ClassifiedReads(speculations=step.reads.speculations, draws=draws)
        program = Program(tape, step.steppers, reads, step.context, step.observation, exact_updates=exact_updates)
    step.observation.drop_log()
    return PreparedReplay(program, exchanges)
