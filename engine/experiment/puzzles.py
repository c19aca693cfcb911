"""What a puzzle needs beyond its Run. A step's use of memory is the same on any device, so the CPU records it."""

from collections.abc import Sequence

import torch

from ..analysis.puzzle import PuzzleFile
from ..errors import RunError
from ..planning.graph import tasks_of
from ..runs.run import OperationNode, Run
from ..tape.tape import Operation
from ..workloads.trainer import Trainer
from ..workloads.workload import Workload

_ROLES = {
    "add": "add",
    "add_": "add gradients",
    "mse_loss": "error",
    "mse_loss_backward": "gradient",
    "mul": "scale",
    "ones_like": "start backward",
    "threshold_backward": "gradient",
}


def puzzle_file(run: Run, workload: Workload) -> PuzzleFile:
    """Return the puzzle for a run's last schedule, with a name for each operation and each tensor."""
    planned = run.results[-1]
    trainer = Trainer(workload, run.settings, torch.device("cpu"))
    compiled = trainer.compiler().compile(planned.spec, trainer.compile_options(run.settings)).main
    if _comparable(compiled.nodes()) != _comparable(planned.operations):
        raise RunError(f"{run.network} records other operations here than in its run, so one plan cannot serve both.")
    tape = compiled.tape
    known = {tensor.untyped_storage().data_ptr(): "the batch" for tensor in trainer.inputs}
    for key, tensor in trainer.state().items():
        name = f"the optimizer's {key.name}" if key.kind == "optimizer state" else key.name
        known[tensor.untyped_storage().data_ptr()] = name
    tensors = {buffer: known.get(storage.data_ptr(), "a constant") for buffer, storage in tape.persistent.items()}
    weights = {tuple(parameter.shape) for parameter in trainer.parameters.values()}
    roles = tuple(_role(operation, weights, tensors) for operation in tape.operations)
    for operation, role in zip(tape.operations, roles, strict=True):
        tensors |= dict.fromkeys(operation.allocates, _result_name(operation, role))
    accesses = tuple(task.accesses for task in tasks_of(compiled.graph))
    return PuzzleFile(run=run, roles=roles, accesses=accesses, tensors=tensors)


def _comparable(nodes: Sequence[OperationNode]) -> list[dict[str, object]]:
    return [node.model_dump(include={"name", "layer", "fragment", "after", "output_shapes"}) for node in nodes]


def _role(operation: Operation, weights: set[tuple[int, ...]], tensors: dict[int, str]) -> str:
    """Return the words on an operation's card."""
    if operation.origin.phase == "update":
        return ", ".join(tensors[view.buffer].removesuffix(".weight") for view in operation.args[0])
    if operation.kind in _ROLES or operation.origin.phase != "backward":
        return _ROLES.get(operation.kind, "forward")
    return "weight gradient" if any(view and view.sizes in weights for view in operation.results) else "input gradient"


def _result_name(operation: Operation, role: str) -> str:
    layer = operation.origin.layer
    if role == "weight gradient":
        return f"the gradient of {layer}.weight"
    if operation.origin.phase == "backward" or role == "start backward":
        return f"the gradient that {'the loss' if layer.startswith('(') else layer} passes back"
    if operation.origin.phase == "loss":
        return "the loss"
    return "the sum" if role == "add" else f"the output of {layer}"
