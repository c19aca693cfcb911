"""`accelerate_module`, which does for one module what `lanework train` does for a script."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from ...device.torch_private import call_override_of
from ...errors import InputError
from ...spec.schedules import AUTO
from ..accelerated import loop_settings
from ..optimizer_replay import OptimizerReplay
from .module_call import ModuleCall
from .replays import ModuleReplays

Module = TypeVar("Module", bound=nn.Module)


def accelerate_module(
    module: Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    schedule: str = AUTO,
    lanes: int | None = None,
    budget_s: float | None = None,
    fuse: bool = False,
) -> Module:
    """Replay the module's forward and backward passes from now on, and the optimizer's update. Return the module.

    All other code of the training loop runs as it is. If the module has a graph break, its submodules are replayed
    instead. What cannot be replayed, or would be no faster, runs eagerly, and `replays_of(module).explain()` says why.
    A `schedule` other than auto is used even where it is slower.

    With `fuse`, a GPU runs Lanework's and Inductor's kernels, which are faster and round differently from PyTorch's.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer] if optimizer is not None else []
    if not isinstance(module, nn.Module) or not all(isinstance(item, Optimizer) for item in optimizers):
        raise InputError(
            "accelerate_module takes a torch.nn.Module, and optionally the torch optimizers that train it."
        )
    replays = ModuleReplays(loop_settings(type(module).__name__, schedule, lanes, budget_s, fuse=fuse))
    replays.attach(module)
    if _attached_to(module) is not replays:
        raise InputError(
            f"{type(module).__name__} has no parameters that Lanework can take over. Pass a module that has some, "
            "and that is neither compiled with torch.compile nor spread over several GPUs with DataParallel."
        )
    replays.optimizers += [OptimizerReplay(item, exact=not fuse, forced=schedule != AUTO) for item in optimizers]
    return module


def replays_of(module: nn.Module) -> ModuleReplays:
    """Return the replays that `accelerate_module` attached to the module, to count, explain or detach them."""
    replays = _attached_to(module)
    if replays is None:
        raise InputError(f"This {type(module).__name__} has no replays. Pass it to accelerate_module first.")
    return replays


def _attached_to(module: nn.Module) -> ModuleReplays | None:
    calls = (call_override_of(submodule) for submodule in module.modules())
    owner = next((call.owner for call in calls if isinstance(call, ModuleCall)), None)
    return owner if isinstance(owner, ModuleReplays) else None
