"""List and run cuDNN's engines for one convolution, through nvidia-cudnn-frontend."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from ...errors import UnavailableError
from ...tape.tape import ExternKernel, Operation, View
from ...tape.work import flops

_aten = torch.ops.aten
Direction = Literal["forward", "input gradient", "weight gradient"]
# The indices of a problem's three tensors.
FIRST, SECOND, RESULT = range(3)


@dataclass(frozen=True)
class ConvolutionProblem:
    """Everything that a convolution's speed depends on."""

    direction: Direction
    sizes: tuple[tuple[int, ...], ...]  # Of FIRST, SECOND and RESULT.
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    dtype: torch.dtype
    layout: torch.memory_format
    device: torch.device

    def strides(self, index: int) -> tuple[int, ...]:
        return torch.empty(self.sizes[index], device="meta", memory_format=self.layout).stride()

    def empty(self, index: int) -> Tensor:
        return torch.empty(self.sizes[index], dtype=self.dtype, device=self.device, memory_format=self.layout)

    def compute_with_pytorch(self, first: Tensor, second: Tensor) -> Tensor:
        """Return PyTorch's result for these two operands."""
        transposed, output_padding, groups = False, (0, 0), 1
        geometry = (self.stride, self.padding, self.dilation, transposed, output_padding, groups)
        if self.direction == "forward":
            return _aten.convolution(first, second, None, *geometry)
        like_result = self.empty(RESULT)
        if self.direction == "input gradient":
            return _aten.convolution_backward(first, like_result, second, None, *geometry, [True, False, False])[0]
        return _aten.convolution_backward(second, first, like_result, None, *geometry, [False, True, False])[1]


def problem_of(operation: Operation, device: torch.device) -> ConvolutionProblem | None:
    """Return the problem of an ungrouped 2-D convolution or of one of its two gradients, and None for anything else."""
    if operation.operator not in (_aten.convolution.default, _aten.convolution_backward.default):
        return None
    named = operation.named_arguments()
    results = [view for view in operation.results if view]
    if named["transposed"] or named["groups"] != 1 or len(results) != 1 or len(results[0].sizes) != 4:
        return None
    result = results[0]
    views = (*_operands(operation), result)
    is_channels_last = any(view.sizes[1] > 1 and view.strides[1] == 1 and view.strides[3] > 1 for view in views)
    problem = ConvolutionProblem(
        direction=_direction(operation),
        sizes=tuple(view.sizes for view in views),
        stride=(named["stride"][0], named["stride"][-1]),  # One number may stand for both.
        padding=(named["padding"][0], named["padding"][-1]),
        dilation=(named["dilation"][0], named["dilation"][-1]),
        dtype=result.dtype,
        layout=torch.channels_last if is_channels_last else torch.contiguous_format,
        device=device,
    )
    has_same_layout = result.laid_out_like(replace(result, strides=problem.strides(RESULT)))
    return problem if has_same_layout and problem.dtype != torch.float64 else None


def _direction(operation: Operation) -> Direction:
    if operation.operator == _aten.convolution.default:
        return "forward"
    return "input gradient" if operation.argument("output_mask")[0] else "weight gradient"


def _operands(operation: Operation) -> tuple[View, View]:
    first, second = {
        "forward": ("input", "weight"),
        "input gradient": ("grad_output", "weight"),
        "weight gradient": ("input", "grad_output"),
    }[_direction(operation)]
    return operation.argument(first), operation.argument(second)


@dataclass(frozen=True, eq=False)
class CudnnEngine:
    """One built execution plan of a cuDNN graph."""

    problem: ConvolutionProblem
    name: str
    workspace_bytes: int
    _graph: Any
    _graph_tensors: tuple[Any, ...]
    _plan_index: int

    def workspace(self) -> Tensor:
        return torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.problem.device)

    def launch(self, first: Tensor, second: Tensor, result: Tensor, workspace: Tensor) -> None:
        """Run the engine on the current stream."""
        handle = _handle(self.problem.device)
        _frontend().set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        tensors = dict(zip(self._graph_tensors, (first, second, result), strict=True))
        self._graph.execute_plan_at_index(tensors, workspace, self._plan_index, handle=handle)

    def substitute_for(self, operation: Operation) -> Operation:
        """Return the operation, computed by this engine."""

        def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
            result = self.problem.empty(RESULT)
            self.launch(self._conform(first, FIRST), self._conform(second, SECOND), result, self.workspace())
            return result if bias is None else result.add_(bias.view(1, -1, 1, 1))

        return replace(
            operation,
            operator=ExternKernel(operation.kind, run, ("first", "second", "bias"), flops=flops(operation)),
            args=(*_operands(operation), operation.argument("bias")),
            results=tuple(filter(None, operation.results)),
        )

    def _conform(self, tensor: Tensor, index: int) -> Tensor:
        """Return the tensor with the strides and the 16-byte alignment that the engine was built for."""
        tensor = tensor.contiguous(memory_format=self.problem.layout)
        if tensor.data_ptr() % 16:
            tensor = tensor.clone()
        return tensor.as_strided(self.problem.sizes[index], self.problem.strides(index))


@cache
def engines_for(problem: ConvolutionProblem, deterministic: bool) -> list[CudnnEngine]:
    """Return the engines that build, in the order that cuDNN's heuristics rank them."""
    cudnn = _frontend()
    graph = cudnn.pygraph(
        handle=_handle(problem.device),
        io_data_type=problem.dtype,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
    )
    first, second = (
        graph.tensor(dim=list(problem.sizes[index]), stride=list(problem.strides(index)), data_type=problem.dtype)
        for index in (FIRST, SECOND)
    )
    convolve = {"forward": graph.conv_fprop, "input gradient": graph.conv_dgrad, "weight gradient": graph.conv_wgrad}
    result = convolve[problem.direction](
        first, second, padding=list(problem.padding), stride=list(problem.stride), dilation=list(problem.dilation)
    )
    result.set_output(True).set_dim(list(problem.sizes[RESULT])).set_stride(list(problem.strides(RESULT)))
    unsupported = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
    engines = []
    with suppress(*unsupported):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # Each takes a second to build.
        if deterministic:
            graph.deselect_numeric_notes([cudnn.numerical_note.NONDETERMINISTIC])
        graph.check_support()
        for index in range(graph.get_execution_plan_count()):
            with suppress(*unsupported):
                graph.build_plan_at_index(index)
                name = graph.get_plan_name_at_index(index)
                workspace_bytes = graph.get_workspace_size_plan_at_index(index)
                engines.append(CudnnEngine(problem, name, workspace_bytes, graph, (first, second, result), index))
    return engines


@cache
def _handle(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return _frontend().create_handle()


def _frontend() -> Any:
    try:
        import cudnn
    except ImportError as error:
        raise UnavailableError("choosing algorithms needs an extra: pip install nvidia-cudnn-frontend") from error
    return cudnn
