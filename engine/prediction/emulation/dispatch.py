"""The dispatch mode that stands in for the GPU's kernels. It gives each result its layout, and seldom its values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...capture.random_draws import is_fused_draw
from ...device.torch_private import (
    EagerDispatchMode,
    Operator,
    declared_writes,
    disable_dispatch_modes,
    disable_function_modes,
    has_own_dispatch,
    is_composite,
    operator_name,
    parameter_names,
    run_composite,
)
from ...tape.tape import View, flatten_results, leaves, map_leaves, tensor_over
from .layouts import InputResult, LayoutCache, NewResult, NoLayout
from .values import ValueTracker

_MAX_COMPUTED_ELEMENTS = 2**16  # An operator on larger tensors is deferred.
_MAX_DEFERRED_BYTES = 2**30  # A larger result is unknown.
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_16_BIT = (torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return list(leaves((self.args, tuple(self.kwargs.values())), Tensor))

    @property
    def written(self) -> list[Tensor]:
        if not (names := declared_writes(self.operator)):
            return []
        arguments = dict(zip(parameter_names(self.operator), self.args, strict=False)) | self.kwargs
        return list(leaves([arguments.get(name) for name in names], Tensor))

    def with_tensors(self, convert: Any) -> "_Call":
        kwargs = {name: map_leaves(value, Tensor, convert) for name, value in self.kwargs.items()}
        return _Call(self.operator, map_leaves(self.args, Tensor, convert), kwargs)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)


class UncomputedMode(EagerDispatchMode):
    """Enter this before the recorder, so that it gets each operator after the recorder has seen it."""

    def __init__(self, values: ValueTracker) -> None:
        super().__init__()
        self._values = values
        self._layouts = LayoutCache()

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _Call(func, tuple(args), kwargs or {})
        with disable_function_modes():
            if is_composite(func):  # Only in inference mode. Otherwise autograd's layer has decomposed it.
                with self:
                    return run_composite(func, *call.args, **call.kwargs)
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return call.run()
            tensors = call.tensors
            if not (all(map(_is_plain, tensors)) and call.kwargs.get("device", _CPU) in (None, _CPU)):
                return call.run()
            layout = self._layouts.results_of(func, call.args, call.kwargs)
            if layout is NoLayout.VIEW:
                return call.run()
            if layout is NoLayout.NEEDS_VALUES:
                return self._run_on_real_values(call, tensors)
            return self._make_results(call, tensors, layout)

    def _make_results(self, call: _Call, tensors: list[Tensor], layout: Any) -> Any:
        values, written = self._values, call.written
        read = [] if _reads_only_layouts(call.operator) else tensors
        new_results = list(leaves(layout, NewResult))
        counts = *(tensor.numel() for tensor in read), *(result.view.count for result in new_results)
        is_small = max(counts, default=0) <= _MAX_COMPUTED_ELEMENTS
        is_unknown = (
            any(map(values.is_unknown, read))
            or any(result.size_bytes > _MAX_DEFERRED_BYTES for result in new_results)
            or not self._layouts.runs_on_cpu(call.operator)
        )
        if not is_unknown and is_small and not any(map(values.is_deferred, read)):
            try:
                # A GPU's dropout has a generator of its own, and does not change which layers LayerDrop skips.
                with torch.random.fork_rng(devices=(), enabled=is_fused_draw(operator_name(call.operator))):
                    return call.run()
            except RuntimeError:
                if not any(tensor.dtype in _16_BIT for tensor in read):
                    raise
                is_unknown = True  # The CPU lacks some of CUDA's 16-bit kernels.

        made: list[Tensor] = []

        def make(result: NewResult | InputResult) -> Tensor:
            if isinstance(result, InputResult):
                tensor = tensors[result.position]
                return tensor if tensor.shape == result.sizes else tensor.resize_(result.sizes)  # An `out=` argument.
            size = result.size_bytes
            storage = values.unknown_storage(size) if is_unknown else torch.UntypedStorage(size)
            made.append(tensor_over(storage, result.view))
            return made[-1]

        results = map_leaves(layout, NewResult | InputResult, make)  # type: ignore[arg-type]
        if is_unknown:
            values.forget(written)
        else:
            self._defer(call, results, read, [*written, *made])
        return results

    def _defer(self, call: _Call, results: Any, read: list[Tensor], written: list[Tensor]) -> None:
        """The call keeps tensors of its own, since autograd copies a gradient that anything else refers to."""
        call, results = call.with_tensors(_alias), map_leaves(results, Tensor, _alias)

        def run() -> None:
            with disable_dispatch_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for target, computed in zip(flatten_results(results), flatten_results(call.run()), strict=True):
                    if target is not None and computed is not None:
                        target.copy_(computed)

        self._values.defer(run, read, written)

    def _run_on_real_values(self, call: _Call, tensors: list[Tensor]) -> Any:
        """Run the CPU's kernel, with placeholders for unknown values. Bad arguments then give the usual error."""
        values = self._values
        values.compute(tensors)
        if not any(map(values.is_unknown, tensors)):
            return call.run()
        if _DEPENDS_ON_VALUES.intersection(call.operator.tags):
            values.has_read_unknown = True
        written = call.written
        originals: dict[int, Tensor] = {}

        def with_placeholder(tensor: Tensor) -> Tensor:
            if not values.is_unknown(tensor) and not any(tensor is other for other in written):
                return tensor
            # Code may divide by a number, and 0 is a valid index and the answer to most questions.
            placeholder = torch.full_like(tensor, 1 if tensor.is_floating_point() else 0)
            originals[id(placeholder)] = tensor
            return placeholder

        results = map_leaves(
            call.with_tensors(with_placeholder).run(), Tensor, lambda tensor: originals.get(id(tensor), tensor)
        )
        values.forget([*written, *filter(_is_plain, leaves(results, Tensor))])
        return results


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or has_own_dispatch(tensor))


def _reads_only_layouts(operator: Operator) -> bool:
    """Return whether this is a factory such as `ones_like` or `new_zeros`."""
    name = operator_name(operator)
    return name.endswith("_like") or name.startswith("new_")


def _alias(tensor: Tensor) -> Tensor:
    view = View(0, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_conj())
    return tensor_over(tensor.untyped_storage(), view)
