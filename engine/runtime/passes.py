"""Runs a plan for a module's tape in two parts: up to its boundary, and later the rest (see `tape/passes.py`)."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from torch import Tensor

from ..device.torch_private import unowned
from ..planning.plan import Plan
from ..tape.passes import BOUNDARY, boundary_of, without_repeats
from ..tape.tape import Operation, Tape, Tensors
from .buffers import Buffers
from .cuda_graph import CudaGraphExecutor, GraphPool
from .executor import Executor
from .threads import ThreadExecutor

_ALLOCATE_GRADIENTS = replace(BOUNDARY, run=lambda results, gradients: None)


class PassExecutor(AbstractContextManager["PassExecutor"]):
    """Holds the activations of one call. Each pass's outputs are valid only until the next pass runs."""

    def __init__(self, tape: Tape, plan: Plan, pool: GraphPool | None = None) -> None:
        """With a `pool`, each pass is a CUDA graph, and nothing else in the pool may run between the two."""
        self._buffers = _PassBuffers(tape)
        self._has_graphs = pool is not None
        executors: list[Executor] = []
        with ExitStack() as stack:
            for part in _split_plan(tape, plan):
                if pool:
                    executor: Executor = CudaGraphExecutor(tape, part, pool=pool, buffers=self._buffers)
                    # The pool's other graphs may use this memory too, since they never hold activations meanwhile.
                    executor.outputs = {key: unowned(tensor) for key, tensor in executor.outputs.items()}
                    self._buffers.output_gradients = list(map(unowned, self._buffers.output_gradients))
                else:
                    executor = ThreadExecutor(tape, part, buffers=self._buffers, divides_cores=False)
                executors.append(stack.enter_context(executor))
            self._stack = stack.pop_all()
        self._forward, self._backward = executors

    def forward(self) -> Tensors:
        """Run the forward pass, and return the tape's outputs other than gradients."""
        return self._run(self._forward)

    def backward(self, output_gradients: Sequence[Tensor]) -> Tensors:
        """Run the backward pass from these gradients of the results, and return the tape's gradients."""
        for static, gradient in zip(self._buffers.output_gradients, output_gradients, strict=True):
            load_gradient(static, gradient)
        if not self._has_graphs:
            self._buffers.output_gradients = []
        return self._run(self._backward)

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._buffers.drop_temporaries()

    def _run(self, executor: Executor) -> Tensors:
        outputs = executor.run()
        if not self._has_graphs:
            executor.release_memory()
        return outputs


def load_gradient(static: Tensor, gradient: Tensor) -> Tensor:
    """Copy a gradient into a tensor that may be broadcast, as the gradient of a sum is, and return that tensor."""
    if 0 in static.stride():
        without_repeats(static).copy_(without_repeats(gradient, like=static))
        return static
    return static.copy_(gradient)


class _PassBuffers(Buffers):
    """The buffers that both passes share. They keep the activations when the forward pass ends."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.output_gradients: list[Tensor] = []
        self._is_at_boundary = False

    def run(self, operation: Operation) -> None:
        if operation.operator is not BOUNDARY:
            super().run(operation)
            return
        super().run(replace(operation, operator=_ALLOCATE_GRADIENTS))
        self.output_gradients = list(map(self.tensor, operation.argument("gradients")))
        self._is_at_boundary = True

    def take_outputs(self) -> Tensors:
        if not self._is_at_boundary:
            return {key: tensor for key, tensor in super().take_outputs().items() if key.kind == "gradient"}
        self._is_at_boundary = False
        return {key: self.tensor(view) for key, view in self._tape.outputs.items() if key.kind != "gradient"}


def _split_plan(tape: Tape, plan: Plan) -> tuple[Plan, Plan]:
    """Cut the plan after the boundary. The whole first part ends before the second begins, so no wait crosses."""
    boundary = boundary_of(tape)
    assert boundary is not None
    forward, backward = plan.launches[: boundary + 1], plan.launches[boundary + 1 :]
    assert forward[-1].operation == boundary, "The operation graph orders all launches around the boundary."
    backward = tuple(replace(item, waits=tuple(wait for wait in item.waits if wait > boundary)) for item in backward)
    return replace(plan, launches=forward), replace(plan, launches=backward)
