"""Records a Workload's step as a GPU would run it, with the ordinary Trainer and recorder on an emulated GPU."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..capture.data_dependent_reads import ClassifiedReads, classify_reads
from ..capture.draws.host_draws import CallDraws
from ..capture.recorder import recording
from ..capture.replayable import unsupported_operations
from ..capture.segment_step import Segment, StepContext
from ..capture.source_lines import call_step
from ..errors import InputError, TapeError, UnreplayableError
from ..runs.run import WorkloadFacts
from ..spec.settings import Settings
from ..tape.tape import Key, Tape, leaves
from ..tape.triton_launches import intercepting_triton
from ..workloads.data.samples import Batch
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload, detailed
from .emulation.emulated_gpu import emulated_gpu
from .emulation.recurrent import flatten_weights
from .emulation.values import ValueTracker

GPU = torch.device("cuda", 0)  # Only a label, for the rewrites and the planner. Nothing may use it.

_BATCHES_SURVEYED = 9  # Fewer than `run` surveys, since each may have to be computed on the CPU.
_ASSIGNMENTS = ("fill_", "index_put_", "masked_fill_")
_READS_WEIGHTS = (
    "Cannot predict the step: its Python reads a value that depends on the weights, and a prediction computes none. "
    "Keep the choice in tensors, as torch.where(mask, a, b) does. With a placeholder for that value, this happened:"
)

WorkloadLoader = Callable[[Settings], Workload]


@dataclass(frozen=True)
class UncomputedStep:
    """A step that was recorded without a GPU. Its tapes can be rewritten and planned, but not run."""

    segments: dict[int, Segment]  # By the number of fragments that the batch is cut into.
    value_guards: dict[int, int]  # How many each of those has.
    workload: WorkloadFacts
    input_bytes: tuple[int, ...]
    notes: tuple[str, ...]


def record_without_gpu(load: WorkloadLoader, settings: Settings, fragment_counts: Collection[int]) -> UncomputedStep:
    """Load the network, and record its step once for each number of fragments.

    Raises InputError if the network fails, and TapeError if its step cannot be replayed.
    """
    with emulated_gpu() as values:
        workload = load(settings)
        try:
            with intercepting_triton(lambda kernel, args: values.forget(leaves(args, Tensor))):
                trainer = _UncomputedTrainer(workload, settings, values)
                segments = {count: trainer.record(count) for count in sorted(fragment_counts)}
        except InputError as error:
            if not values.has_read_unknown:
                raise
            raise TapeError(f"{_READS_WEIGHTS}\n{error}") from error.__cause__
        facts = trainer.describe().model_copy(update={"layers": segments[min(segments)].tape.layers})
    input_bytes = tuple(tensor.nbytes for tensor in trainer.inputs)
    return UncomputedStep(segments, trainer.value_guards, facts, input_bytes, tuple(trainer.prepared.notes))


class _UncomputedTrainer(Trainer):
    """A Trainer whose weights have no values. It has no state to restore, and no loss scale to choose."""

    def __init__(self, workload: Workload, settings: Settings, values: ValueTracker) -> None:
        self.value_guards: dict[int, int] = {}  # How many each recording has, by its number of fragments.
        self._values = values
        for module in detailed(workload).modules().values():
            flatten_weights(module)
            self._forget_weights(module)
        super().__init__(workload, settings, torch.device("cpu"))

    def record(self, fragments: int) -> Segment:
        """Record the step. If its Python reads the batch or random numbers, record the usual path, as `run` does."""
        tape, reads = self._record_likeliest_branches(fragments)
        if reads.value_guards and (batch := self._batch_of_more_common_path(reads)):
            self.load(batch)
            tape, reads = self._record_likeliest_branches(fragments)
        self.value_guards[fragments] = len(reads.value_guards)
        tape = replace(_without_assigned_numbers(tape), device=GPU, drops_gradients=True)
        return Segment(tape, StepContext(self.model, self.precision))

    def _record_likeliest_branches(self, fragments: int) -> tuple[Tape, ClassifiedReads]:
        tape, reads = self._record_loaded_batch(fragments)
        if reads.draws and reads.draws.guards:
            reads.draws.start_likeliest_path()
            if not reads.draws.hold(CallDraws()):
                return self._record_loaded_batch(fragments)
        return tape, reads

    def _record_loaded_batch(self, fragments: int) -> tuple[Tape, ClassifiedReads]:
        with self.capturing(fragments), recording(self.model, self.inputs, locate_python_random=False) as finish:
            outputs = call_step(partial(self.run, fragments))
        recorded = finish(outputs)
        # An unfused AdamW reads its step counts. `run` would call it from the host, so that is no graph break.
        pass_reads = [read for read in recorded.reads if read.origin.phase != "update"]
        reads = classify_reads(
            recorded.tape, pass_reads, recorded.input_buffers, self.parameters.values(), recorded.draws
        )
        tape = reads.without_verified_checks(recorded.tape)
        if graph_breaks := [*recorded.graph_breaks, *unsupported_operations(tape), *reads.graph_breaks]:
            raise UnreplayableError(graph_breaks)
        return tape, reads

    def _batch_of_more_common_path(self, reads: ClassifiedReads) -> Batch | None:
        """Return a batch of the commonest path through the step's Python, unless that is the recorded path."""
        by_failed_guard: dict[object, list[Batch]] = {None: []}
        for batch in islice(self.batches(), _BATCHES_SURVEYED):
            self.load(batch)
            by_failed_guard.setdefault(reads.first_failed_guard(), []).append(batch)
        most_common = max(by_failed_guard.values(), key=len)
        return None if most_common is by_failed_guard[None] else most_common[0]

    def _take_trial_step(self) -> set[Key]:
        """Create the optimizers' state, and whatever the network makes on its first call. One micro-batch will do."""
        self._forget_weights(self.model)  # Lazy layers have their weights by now.
        micro_batches, self._micro_batches = self._micro_batches, 1
        batch = self.inputs if micro_batches == 1 else [tensor.tensor_split(micro_batches)[0] for tensor in self.inputs]
        self.train_step(*batch)
        self._update_every_parameter()
        self._micro_batches = micro_batches
        return set()

    def _choose_loss_scale(self) -> None:
        pass

    def _forget_weights(self, module: nn.Module) -> None:
        self._values.forget(weight for weight in module.parameters() if weight.requires_grad and not is_lazy(weight))


def _without_assigned_numbers(tape: Tape) -> Tape:
    """Drop the operation that makes a tensor of the number in `x[i] = 0`. On a GPU, that tensor stays on the host."""
    assigned = {view.buffer for op in tape.operations if op.kind in _ASSIGNMENTS for view in list(op.views())[1:]}
    operations, persistent = [], dict(tape.persistent)
    for operation in tape.operations:
        source = operation.args[0] if operation.kind == "clone" else None
        if source and source.buffer in tape.constants and not source.sizes and operation.allocates[0] in assigned:
            persistent[operation.allocates[0]] = persistent[source.buffer]
        else:
            operations.append(operation)
    return replace(tape, operations=tuple(operations), persistent=persistent)
