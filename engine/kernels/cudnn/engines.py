"""cuDNN's engines for one convolution, through nvidia-cudnn-frontend."""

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
Pass = Literal["forward", "input gradient", "weight gradient"]


@dataclass(frozen=True)
class Problem:
    """All that a convolution's speed depends on."""

    kind: Pass
    sizes: tuple[tuple[int, ...], ...]  # Of its two operands, then of its result.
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

    def by_pytorch(self, first: Tensor, second: Tensor) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), 1)
        if self.kind == "forward":
            return _aten.convolution(first, second, None, *geometry)
        index = int(self.kind == "weight gradient")
        operands = (second, first, self.empty(2)) if index else (first, self.empty(2), second)
        return _aten.convolution_backward(*operands, None, *geometry, [not index, bool(index), False])[index]


def problem_of(operation: Operation, device: torch.device) -> tuple[Problem, tuple[View, View]] | None:
    """The problem and its operands, for a plain 2-D convolution or one of its two gradients."""
    if operation.operator not in (_aten.convolution.default, _aten.convolution_backward.default):
        return None
    named, results = operation.named_arguments(), [view for view in operation.results if view]
    if named["transposed"] or named["groups"] != 1 or len(results) != 1 or len(results[0].sizes) != 4:
        return None
    kind: Pass = "forward"
    operands = named["input"], named["weight"]
    if "output_mask" in named and named["output_mask"][0]:
        kind, operands = "input gradient", (named["grad_output"], named["weight"])
    elif "output_mask" in named:
        kind, operands = "weight gradient", (named["input"], named["grad_output"])
    last = any(view.sizes[1] > 1 and view.strides[1] == 1 < view.strides[3] for view in (*operands, *results))
    stride, padding, dilation = ((*named[name], *named[name])[:2] for name in ("stride", "padding", "dilation"))
    sizes = tuple(view.sizes for view in (*operands, *results))
    layout = torch.channels_last if last else torch.contiguous_format
    problem = Problem(kind, sizes, stride, padding, dilation, results[0].dtype, layout, device)
    fits = results[0].laid_out_like(replace(results[0], strides=problem.strides(2)))
    return (problem, operands) if fits and problem.dtype != torch.float64 else None


@dataclass(frozen=True, eq=False)
class CudnnEngine:
    problem: Problem
    name: str
    workspace_bytes: int
    _graph: Any
    _tensors: tuple[Any, ...]
    _index: int

    def workspace(self) -> Tensor:
        return torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.problem.device)

    def launch(self, first: Tensor, second: Tensor, result: Tensor, workspace: Tensor) -> None:
        handle = _handle(self.problem.device)
        _frontend().set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        tensors = dict(zip(self._tensors, (first, second, result), strict=True))
        self._graph.execute_plan_at_index(tensors, workspace, self._index, handle=handle)

    def instead_of(self, operation: Operation, operands: tuple[View, View]) -> Operation:
        def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
            result = self.problem.empty(2)
            self.launch(self._laid_out(first, 0), self._laid_out(second, 1), result, self.workspace())
            return result if bias is None else result.add_(bias.view(1, -1, 1, 1))

        routine = ExternKernel(operation.kind, run, ("first", "second", "bias"), flops=flops(operation))
        results = tuple(filter(None, operation.results))
        return replace(operation, operator=routine, args=(*operands, operation.argument("bias")), results=results)

    def _laid_out(self, tensor: Tensor, index: int) -> Tensor:
        tensor = tensor.contiguous(memory_format=self.problem.layout)
        if tensor.data_ptr() % 16:  # The engines were built for aligned memory.
            tensor = tensor.clone()
        return tensor.as_strided(self.problem.sizes[index], self.problem.strides(index))


@cache
def engines_for(problem: Problem, deterministic: bool) -> list[CudnnEngine]:
    """Those that build, in the order that cuDNN's heuristics rank them."""
    cudnn = _frontend()
    exact = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        handle=_handle(problem.device),
        io_data_type=problem.dtype,
        intermediate_data_type=exact,
        compute_data_type=exact,
    )
    first, second = (
        graph.tensor(dim=list(problem.sizes[n]), stride=list(problem.strides(n)), data_type=problem.dtype)
        for n in range(2)
    )
    convolve = {"forward": graph.conv_fprop, "input gradient": graph.conv_dgrad, "weight gradient": graph.conv_wgrad}
    result = convolve[problem.kind](
        first, second, padding=list(problem.padding), stride=list(problem.stride), dilation=list(problem.dilation)
    )
    result.set_output(True).set_dim(list(problem.sizes[2])).set_stride(list(problem.strides(2)))
    refusals = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
    engines = []
    with suppress(*refusals):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # Each takes a second to build.
        if deterministic:
            graph.deselect_numeric_notes([cudnn.numerical_note.NONDETERMINISTIC])
        graph.check_support()
        for index in range(graph.get_execution_plan_count()):
            with suppress(*refusals):
                graph.build_plan_at_index(index)
                name, size = graph.get_plan_name_at_index(index), graph.get_workspace_size_plan_at_index(index)
                engines.append(CudnnEngine(problem, name, size, graph, (first, second, result), index))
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
