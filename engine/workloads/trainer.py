"""Builds an ordinary PyTorch step function for a Workload, from a stock optimizer, GradScaler and DDP."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..capture.capturer import CapturedCall
from ..capture.from_batches import capture_on_batches
from ..capture.origins import begin_pass
from ..capture.recorded_call import gradients_of
from ..capture.recorder import record_once, uncompiled
from ..capture.step_function import StepFunction
from ..capture.watchers import UndoLog
from ..checks.digests import digests_of
from ..checks.distances import whole_gradient_error
from ..compiler.compiler import BatchSplitting, Compiler
from ..device import ranks
from ..device.streams import allocating_apart
from ..device.torch_private import scaler_state
from ..errors import InputError, TapeError
from ..runs.run import WorkloadFacts
from ..runtime.generators import GLOBAL_GENERATORS
from ..runtime.snapshot import HOST, Snapshot
from ..runtime.step import Step
from ..schedules.recipe import Options
from ..spec.settings import Settings
from ..tape.tape import LOSS_KEY, Key, Tensors
from .as_given import add_weights
from .data.samples import Batch
from .data_parallel import DataParallelLoss, mean_over_ranks
from .preparation import BATCHES_PROBED, MAX_HELD_OUT, PreparedWorkload, describe_shapes, require_rows
from .turns import Turn, make_turns
from .user_code import as_input_error
from .workload import Workload, detailed

FIRST_LOSS_SCALE = 2.0**16

_MIN_LOSS_SCALE = 2.0**-8
_LOSS_SCALE_HEADROOM = 4
_PADDING_ADVICE = "Pad each batch to one fixed shape."


class Trainer(Step):
    """Holds the model and its optimizers. As a Step, it is eager PyTorch."""

    description = "eager PyTorch"

    def __init__(self, workload: Workload, settings: Settings, device: torch.device) -> None:
        workload = detailed(workload)
        self.prepared = PreparedWorkload(workload, settings, device)
        self.device = device
        self.precision = settings.precision
        self.model = workload.model
        self.feed = self.prepared.feed
        self.inputs = tuple(tensor.clone() for tensor in next(self.feed.batches()))
        self.parameters = {name: p for name, p in self._named(nn.Module.named_parameters) if p.requires_grad}
        self.turns = make_turns(workload, settings, self.prepared.losses)
        # Restoring these undoes what forward passes have done in Python, such as counting their calls.
        self.initial_attributes = Snapshot()
        for model in self.prepared.modules.values():
            for module in model.modules():
                self.initial_attributes.add_container(vars(module))
        self._user_losses = workload.loss, *(loss for _, loss in workload.turns)
        self._micro_batches = settings.accumulate
        self._varying_shapes = self.prepared.varying_shapes()
        self._compile_mode: Callable[[], AbstractContextManager[Any]] = uncompiled
        self._captured: dict[int, CapturedCall] = {}
        # With a fused optimizer, a GradScaler never waits for the host, so a replay skips overflows as eager does.
        self._scaler = torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE, enabled=self.precision == "fp16")
        self._scaler.scale(torch.zeros((), device=device))  # It creates its tensors on first use.
        self._other_state: list[Tensor] = []
        with as_input_error(self.prepared.failure_subject):
            gradients = self._take_trial_step()
            self._zero_optimizer_state()
            if ranks.active():
                self._make_data_parallel(gradients)
            if self._scaler.is_enabled():
                self._choose_loss_scale()

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape[1:]) for index, tensor in enumerate(self.inputs) if index != self.feed.target)

    def train_step(self, *batch: Tensor, fragments: int = 1) -> Tensor:
        """Take a forward pass, a backward pass and an update for each turn. Return the sum of their mean losses."""
        self.zero_grad()
        losses = []
        for turn in self.turns:
            losses.append(self._accumulate_gradients(turn, batch, self._micro_batches * fragments))
            self._scaler.unscale_(turn.optimizer)
            self._scaler.step(turn.optimizer)
        self._scaler.update()
        return sum(losses[1:], losses[0])

    def step_function(self, fragments: int = 1) -> StepFunction:
        return StepFunction(
            partial(self.train_step, fragments=fragments),
            [turn.optimizer for turn in self.turns],
            description=f"{self.description} accumulating {fragments} fragments" if fragments > 1 else self.description,
            model=self.model,
            parameter_names={parameter: name for name, parameter in self.parameters.items()},
            precision=self.precision,
            roots={"model": self.model, "loss": self._user_losses},
            static_inputs=self.inputs,
            constant_hyperparameters=True,
        )

    def capture(self, fragments: int = 1) -> CapturedCall:
        """Return the captured step, with its batch cut into fragments. The state ends as it was."""
        if fragments not in self._captured:
            with self.capturing(fragments), self.snapshot():
                self._captured[fragments] = capture_on_batches(self.step_function(fragments), self.batches)
        return self._captured[fragments]

    def capturing(self, fragments: int) -> AbstractContextManager[None]:
        """Refuse batches that cannot be captured in so many fragments. Return a context for the step's errors."""
        if self._varying_shapes:
            cause = f"its batches change shape ({self._varying_shapes}), and a replay is for one shape"
            raise TapeError(f"Cannot replay the step: {cause}. {_PADDING_ADVICE}")
        require_rows(self.feed.data, fragments)
        if fragments == 1:
            return as_input_error("The step fails")
        return as_input_error(f"The network fails on a batch cut into {fragments} fragments")

    def describe(self) -> WorkloadFacts:
        data = self.feed.data
        return WorkloadFacts(
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            input_shapes=self.input_shapes,
            data=data.name,
            reading=data.reading,
            synthetic=data.synthetic,
            held_out_samples=min(len(data.held_out), MAX_HELD_OUT),
        )

    def compiler(self) -> Compiler:
        max_fragments = self.feed.batch_size // ranks.world_size() if self.feed.data.splittable else 1
        splitting = BatchSplitting(max_fragments, self.gradient_error_of_fragments)
        return Compiler(lambda fragments: self.capture(fragments).program, splitting)

    def compile_options(self, settings: Settings) -> Options:
        return replace(Options.of(settings, self.device), keep_gradients=False, exclusive_device=True)

    def run(self, fragments: int = 1) -> Tensors:
        try:
            return {LOSS_KEY: self.train_step(*self.inputs, fragments=fragments), **gradients_of(self.parameters)}
        finally:
            self.zero_grad()

    def gradient_error_of_fragments(self, fragments: int) -> float:
        """Return how far cutting the loaded batch moves the whole gradient, relative to its norm."""
        with self.snapshot() as start:
            whole = digests_of(self.run())
            start.restore()
            return whole_gradient_error(digests_of(self.run(fragments)), whole)

    def with_losses(self, wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> "Trainer":
        """Return a Trainer of the same weights and optimizers, whose losses are wrapped, as by torch.compile."""
        trainer = copy.copy(self)
        trainer._compile_mode = nullcontext
        trainer.turns = [replace(turn, loss=wrap(turn.loss)) for turn in self.turns]
        return trainer

    def zero_grad(self) -> None:
        for turn in self.turns:
            turn.optimizer.zero_grad()

    def batches(self) -> Iterator[Batch]:
        return self.feed.batches()

    def load(self, batch: Sequence[Tensor]) -> None:
        if self._varying_shapes:  # Only eager runs such a step, and it needs no static buffers.
            self.inputs = tuple(tensor.clone() for tensor in batch)
            return
        self.require_usual_shapes(batch)
        super().load(batch)

    def require_usual_shapes(self, batch: Sequence[Tensor]) -> None:
        if [tensor.shape for tensor in batch] != [tensor.shape for tensor in self.inputs]:
            shapes = f"{describe_shapes(self.inputs)}, then {describe_shapes(batch)}"
            raise InputError(f"Batches must keep one shape: got {shapes}. {_PADDING_ADVICE}")

    def state(self) -> Tensors:
        state = {Key("parameter", name): tensor.detach() for name, tensor in self._named(nn.Module.named_parameters)}
        state |= {Key("buffer", name): tensor for name, tensor in self._named(nn.Module.named_buffers)}
        for parameter_name, parameter in self.parameters.items():
            for turn in self.turns:
                for name, value in turn.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        state[Key("optimizer state", f"{parameter_name} {name}")] = value
        if self._scaler.is_enabled():
            scale, growth_tracker = scaler_state(self._scaler)
            state |= {Key("buffer", "(loss scale)"): scale, Key("buffer", "(steps at scale)"): growth_tracker}
        return state | {Key("buffer", f"changed tensor {n}"): tensor for n, tensor in enumerate(self._other_state)}

    def snapshot(self, device: torch.device | None = HOST) -> Snapshot:
        snapshot = add_weights(super().snapshot(device), self.prepared.modules.values())
        for parameter in self.parameters.values():
            snapshot.add_gradient_attribute(parameter)
        return snapshot

    def _accumulate_gradients(self, turn: Turn, batch: Sequence[Tensor], piece_count: int) -> Tensor:
        """Run the passes on each piece of the batch, weighted by its size. Return the loss, averaged over ranks."""
        pieces = (
            zip(*(tensor.tensor_split(piece_count) for tensor in batch), strict=True) if piece_count > 1 else [batch]
        )
        rank_size = _piece_size(self.feed.batch_size, ranks.world_size(), ranks.rank())
        mean_rank_size = self.feed.batch_size / ranks.world_size()
        ddp = turn.data_parallel.module if turn.data_parallel else None
        losses = []
        with self._compile_mode(), self.prepared.autocast():  # One region for all pieces, so each weight is cast once.
            for index, piece in enumerate(pieces):
                begin_pass(index)
                with ddp.no_sync() if ddp and index < piece_count - 1 else nullcontext():
                    loss = ddp(turn.loss, *piece) if ddp else turn.loss(*piece)
                    weight = _piece_size(rank_size, piece_count, index) / mean_rank_size
                    if weight != 1:
                        loss = loss * weight
                    with torch.autocast(self.device.type, enabled=False):
                        self._scaler.scale(loss).backward(inputs=turn.parameters if len(self.turns) > 1 else None)
                losses.append(loss.detach())
        total = sum(losses[1:], losses[0])
        if turn.data_parallel:
            turn.data_parallel.require_same_parameters()
            total = mean_over_ranks(total)
        return total

    def _named(self, members: Callable[..., Iterator[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
        """Yield the model's parameters or buffers, and then those that only its losses have."""
        named: dict[int, tuple[str, Any]] = {}
        for prefix, module in self.prepared.modules.items():
            for name, tensor in members(module, prefix):
                named.setdefault(id(tensor), (name, tensor))
        return iter(named.values())

    def _take_trial_step(self) -> set[Key]:
        """Take one step and undo it, to create the optimizers' state and to find what else a step changes.

        Return the keys of its outputs.
        """
        self.zero_grad()
        undo_log = UndoLog(self.device)
        outputs: Tensors = {}

        def run() -> Tensors:
            outputs.update(self.run())
            return outputs

        with self.snapshot(), undo_log.snapshot:
            recording = record_once(run, self.model, self.inputs, self.device, watchers=[undo_log])
            draws = recording.draws
            if draws and draws.guards:
                self._update_every_parameter()
        self.generators = recording.tape.generators
        if draws:  # Another random branch may draw from Python or NumPy.
            self.generators = (*self.generators, *draws.generators, *GLOBAL_GENERATORS)
        known = {tensor.untyped_storage().data_ptr() for tensor in (*self.state().values(), *self.inputs)}
        self._other_state = [tensor for tensor in undo_log.snapshot.tensors if tensor.data_ptr() not in known]
        return set(outputs)

    def _update_every_parameter(self) -> None:
        """Create the optimizers' state for the layers too that a random branch has skipped."""
        for turn in self.turns:
            for parameter in turn.parameters:
                parameter.grad = None if turn.optimizer.state.get(parameter) else torch.zeros_like(parameter)
            turn.optimizer.step()
        self.zero_grad()

    def _zero_optimizer_state(self) -> None:
        """Replace the trial step's state by zeros, which act as no state. A first step would differ from later ones."""
        with allocating_apart(self.device):
            for turn in self.turns:
                for state in turn.optimizer.state.values():
                    state |= {name: torch.zeros_like(item) for name, item in state.items() if isinstance(item, Tensor)}

    def _make_data_parallel(self, gradients: set[Key]) -> None:
        for tensor in self.state().values():
            dist.broadcast(tensor, 0)
        used = {id(parameter) for name, parameter in self.parameters.items() if Key("gradient", name) in gradients}
        self.turns = [
            replace(
                turn, data_parallel=DataParallelLoss(turn.parameters, [p for p in turn.parameters if id(p) in used])
            )
            for turn in self.turns
        ]

    def _choose_loss_scale(self) -> None:
        """Start well below where the first batches overflow, as a skipped update leaves the check nothing to see."""
        scale, _ = scaler_state(self._scaler)
        for batch in islice(self.batches(), BATCHES_PROBED):
            self.load(batch)
            while float(scale) > _MIN_LOSS_SCALE:
                with self.snapshot():
                    self.run()
                    scale_after = float(scale)
                if scale_after >= float(scale):
                    break
                scale.fill_(scale_after)
        scale.div_(_LOSS_SCALE_HEADROOM)


def _piece_size(total: int, piece_count: int, index: int) -> int:
    """Return the length of one of the pieces that `tensor_split` makes."""
    return total // piece_count + (1 if index < total % piece_count else 0)
