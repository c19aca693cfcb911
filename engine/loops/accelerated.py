"""`accelerate`, and the drop-in step that it gives."""

import inspect
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from ..device.torch_private import tree_flatten, tree_unflatten
from ..errors import InputError, RunError, TapeError
from ..recording.guards import PLAIN, PythonState
from ..runs.folders import new_run_path
from ..runs.run_file import save_run
from ..spec.schedules import AUTO, EAGER, FUSED, ScheduleSpec
from ..spec.settings import MAX_BATCH, Settings
from .call import Call, parameters_of, record_call, refuse_different_calls
from .measured_run import measure_replay
from .replay import Replay

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_REPLAYS_KEPT = 2  # Each holds a step's worth of memory.
_PATIENCE = 20  # Calls in a row without a replay, before a warning.
_LOSSES_KEPT = 2000


def accelerate(
    step: Callable[Arguments, Result],
    *,
    optimizer: Optimizer | Sequence[Optimizer],
    schedule: str = AUTO,
    lanes: int | None = None,
    budget_s: float | None = None,
) -> "AcceleratedStep[Arguments, Result]":
    """Wrap a function that takes one training step, `optimizer.step()` included, in one that takes it faster.

    The first three calls run `step` itself, and the second and third are recorded. Later calls with the same
    shapes replay it under `schedule`. Any other call runs `step` itself. A step that a replay would not
    repeat faithfully raises RunError, which names the cause.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not callable(step) or not optimizers or not all(isinstance(one, Optimizer) for one in optimizers):
        raise InputError("accelerate takes a function, and as optimizer the torch optimizers that it steps.")
    spec = ScheduleSpec.parse(schedule).checked()
    if EAGER in spec or FUSED in spec or spec.cuts_batch_by:
        raise InputError(f"accelerate takes unfused schedules of the whole batch, such as auto, and not {schedule}.")
    name = getattr(step, "__name__", type(step).__name__)
    settings = Settings.parse(network=name, schedules=(schedule,), lanes=lanes, budget=budget_s)
    return AcceleratedStep(step, optimizers, settings)  # type: ignore[arg-type]


@dataclass(eq=False)
class _Case:
    """Calls that one replay can serve: the same shapes, and the same Python values."""

    signature: object
    model: nn.Module
    parameters: dict[str, nn.Parameter]
    device: torch.device
    state: PythonState
    values: list[object]
    inputs: list[Tensor]
    first: Call | None = None
    replay: Replay | None = None
    settings: Settings | None = None


class AcceleratedStep(Generic[Arguments, Result]):
    def __init__(self, step: Callable[Arguments, Result], optimizers: list[Optimizer], settings: Settings) -> None:
        self._step, self._optimizers, self._settings = step, optimizers, settings
        self._ready: list[_Case] = []  # The most recently used last.
        self._learning: _Case | None = None
        self._misses = 0
        self._losses: deque[Tensor] = deque(maxlen=_LOSSES_KEPT)

    @property
    def schedule(self) -> str | None:
        """What replays the step, as auto chose it. None until there is a replay."""
        replay = self._ready[-1].replay if self._ready else None
        searches = [one.compiled.search for one in replay.scheduled if one and one.compiled.search] if replay else []
        return searches[0].chosen if searches else self._settings.schedules[-1] if replay else None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = tree_flatten((args, kwargs))
        signature = structure, [_describe(leaf) for leaf in leaves], self._modes()
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        for case in self._ready:
            if case.replay and self._serves(case, signature) and case.replay.fits_gradients():
                self._ready.sort(key=lambda other: other is case)
                self._learning, self._misses = None, 0
                return self._noting_loss(case.replay(tensors))
        self._count_miss(signature)
        if not (self._learning and self._serves(self._learning, signature)):
            return self._noting_loss(self._run_and_look(partial(self._step, *args, **kwargs), signature))
        case, self._learning = self._learning, None
        case.inputs = case.inputs or [torch.empty_like(tensor, device=case.device) for tensor in tensors]
        inputs = iter([own.copy_(tensor) for own, tensor in zip(case.inputs, tensors, strict=True)])
        args, kwargs = tree_unflatten([next(inputs) if isinstance(x, Tensor) else x for x in leaves], structure)
        return self._noting_loss(self._record(case, partial(self._step, *args, **kwargs), tensors))

    def save_run(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Time and trace the replay beside serial, without training, and save that Run, by default in the workbench."""
        if not self._ready or not (case := self._ready[-1]).replay or not case.settings:
            raise RunError("There is no replay to measure yet. Call the step three times with one batch size first.")
        losses = [value if math.isfinite(value) else None for value in map(float, self._losses)]
        target = Path(path) if path else new_run_path(case.settings.network)
        save_run(
            measure_replay(case.replay, case.settings.model_copy(update={"steps": len(losses) or 1}), losses), target
        )
        return target

    def _modes(self) -> tuple[object, ...]:
        trained = [len(group["params"]) for optimizer in self._optimizers for group in optimizer.param_groups]
        autocasts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")]
        return torch.is_grad_enabled(), autocasts, trained

    def _serves(self, case: _Case, signature: object) -> bool:
        return case.signature == signature and case.values == case.state.read()

    def _run_and_look(self, call: Callable[[], Result], signature: object) -> Result:
        """An ordinary call, in which optimizers and lazy layers settle, and the step shows its modules."""
        called: dict[int, nn.Module] = {}
        with register_module_forward_pre_hook(lambda module, _: called.update({id(module): module})):
            result = call()
        inner = {id(child) for module in called.values() for child in module.modules() if child is not module}
        roots = [module for key, module in called.items() if key not in inner]
        named = {f"{type(root).__name__}{f'#{n}' if n else ''}": root for n, root in enumerate(roots)}
        weighty = {name: root for name, root in named.items() if root.state_dict()}
        model = next(iter(weighty.values())) if len(weighty) == 1 else nn.ModuleDict(weighty)
        trained = [parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)]
        names = {p: f"parameter {n}" for n, p in enumerate(trained)} | {p: name for name, p in model.named_parameters()}
        device, *others = {parameter.device for parameter in names}
        if others or device.type not in ("cpu", "cuda"):
            raise TapeError("Cannot replay the step: its parameters must all be on one CUDA device, or all on the CPU.")
        modules = {path: module for name, root in named.items() for path, module in root.named_modules(prefix=name)}
        state = PythonState(self._step, modules, trained)
        self._learning = _Case(
            signature, model, {name: p for p, name in names.items()}, device, state, state.read(), []
        )
        return result

    def _record(self, case: _Case, call: Callable[[], Result], given: list[Tensor]) -> Result:
        result, recorded = record_call(call, case.model, case.inputs, self._optimizers, case.parameters)
        if changed := case.state.first_change(case.values, case.state.read()):
            raise TapeError(
                f"Cannot replay the step: it changes {changed.strip()} in Python, and a replay would not. "
                "Change that outside the step, or keep it in a tensor that is changed in place."
            )
        for own, tensor in zip(case.inputs, given, strict=True):
            if own.untyped_storage().data_ptr() in recorded.written:
                tensor.copy_(own)
        if case.first is None:
            case.first, self._learning = recorded, case
        else:
            refuse_different_calls(case.first, recorded)
            case.first, case.settings = None, self._settings_for(recorded, given)
            for stale in self._ready[: max(len(self._ready) + 1 - _REPLAYS_KEPT, 0)]:
                self._ready.remove(stale)
                assert stale.replay
                stale.replay.close()
            case.replay = Replay(recorded, case.inputs, case.model, case.parameters, case.settings)
            self._ready.append(case)
        leaves, structure = tree_flatten(result)  # A result may be a view of the inputs, which the next call fills.
        return tree_unflatten([x.detach().clone() if isinstance(x, Tensor) else x for x in leaves], structure)

    def _settings_for(self, call: Call, given: list[Tensor]) -> Settings:
        halved = any(
            view.dtype in (torch.bfloat16, torch.float16) for op in call.tape.operations for view in op.views()
        )
        batch = next((len(tensor) for tensor in given if tensor.dim()), 1)
        facts = {"precision": "bf16" if halved else "fp32", "batch": min(max(batch, 1), MAX_BATCH)}
        ScheduleSpec.parse(self._settings.schedules[-1]).require_device(call.tape.device.type)
        return self._settings.model_copy(update=facts)

    def _count_miss(self, signature: object) -> None:
        self._misses += 1
        if self._misses == _PATIENCE:
            last, cause = self._learning, "an argument's shape or Python value"
            if last and last.signature == signature:
                cause = (last.state.first_change(last.values, last.state.read()) or "a gradient").strip()
            message = f"The step runs as it is, not replayed, because {cause} changes from call to call."
            warnings.warn(f"{message} Pass what changes as a tensor of one shape.", stacklevel=3)

    def _noting_loss(self, result: Result) -> Result:
        scalars = (
            x for x in tree_flatten(result)[0] if isinstance(x, Tensor) and x.is_floating_point() and not x.dim()
        )
        if (loss := next(scalars, None)) is not None:
            self._losses.append(loss.detach())
        return result


def _describe(argument: Any) -> object:
    if isinstance(argument, Tensor):
        if argument.requires_grad or argument.layout != torch.strided:
            raise TapeError("Cannot replay the step: an argument is sparse, or requires a gradient.")
        return argument.shape, argument.stride(), argument.dtype, argument.device
    if isinstance(argument, PLAIN):
        return type(argument), argument
    if isinstance(argument, nn.Module | Optimizer | torch.optim.lr_scheduler.LRScheduler) or inspect.isroutine(
        argument
    ):
        return argument
    raise TapeError(
        f"Cannot replay the step: an argument is a {type(argument).__name__}, whose contents a replay cannot follow. "
        "Pass tensors, in tuples, lists or dictionaries if you like."
    )
