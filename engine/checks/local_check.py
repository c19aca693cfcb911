"""The check for kernels that round otherwise than eager's.

End to end, a deep network magnifies one rounding error until any gradient would pass. So the tape runs with a probe on
each input of a convolution, matrix product or attention:

    eager's tape    conv ─ norm ─ add ─ ReLU ─●─ conv ─ ···     ① keep the value at each probe
                                              │
    this tape       conv ─── fused kernel ────●─ conv ─ ···     ② compare with it, ③ and go on from eager's value

Each stretch between probes then starts from eager's inputs, and its error is its own. What it may differ by is
measured too: ④ eager's tape runs in the same way, with every result off by about one rounding error.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..capture.step import Step
from ..device import ranks
from ..kernels.rule import OwnKernel as Kernel
from ..planning.placement import one_lane
from ..runs.run import Check
from ..runtime.buffers import Buffers
from ..tape.effects import accesses, operation_graph
from ..tape.tape import Key, Operation, Tape, Tensors, View, map_leaves
from ..tape.work import CONVOLUTIONS, MATRIX_PRODUCTS
from .distances import distances_between, minus, of_kinds, scales_of
from .outcome import outcome_of
from .verdict import Error, verdict
from .zero_gradients import zero_gradients

# About one rounding error. A GPU may multiply fp32 as TF32, and a long sum in fp32 collects a few.
ROUNDING = {
    (dtype, kind): torch.finfo(dtype).eps / 2 for dtype in (torch.bfloat16, torch.float16) for kind in ("cpu", "cuda")
}
ROUNDING |= {(torch.float32, "cuda"): 2**-11, (torch.float32, "cpu"): 2**-20}
_LEAST_ALLOWED = 1e-4
_NOISE_FACTOR, _FEWEST_NUDGED, _MOST_NUDGED = 2.0, 2, 6
# A tensor that is this far from all of eager's has no counterpart there. If it is wrong, later ones show that.
_UNRELATED = 0.5
_SKETCH = 61  # A prime, so that its sums mix channels and positions.
_CANDIDATES, _LAYERS_NAMED = 4, 4
_ATTENTION_INPUTS = ("query", "key", "value", "grad_out", "grad_out_")
_RESULTS = ("loss", "result", "gradient", "buffer")
_Nudge = Callable[[Tensor, Tensor], None]  # Given a result, and its value before it was rounded.


@dataclass(frozen=True)
class _Probe:
    value: Tensor
    sketch: Tensor
    norm: float


@dataclass(frozen=True)
class _Reading:
    """A tensor of the tape under test, and its distance from eager's, relative to that one's norm."""

    key: Key  # Of eager's probe, or of a result of the step.
    error: float
    values: int
    buffer: int | None
    position: int  # On the tape, of the operation that reads it.


class LocalCheck:
    """It runs from the step's state and batch as they are now, and changes the state."""

    def __init__(self, step: Step, exact: Tape) -> None:
        self._step, self._exact, self._start = step, exact, step.snapshot()
        self._probes: dict[Key, _Probe] = {}
        self._by_shape: dict[tuple[int, ...], list[Key]] = defaultdict(list)
        self._noises: dict[frozenset[Key], list[dict[Key, float]]] = defaultdict(list)
        self._expected = self._run(exact, self._keep)  # ①
        self._scales = scales_of(self._expected)
        self._zeros = zero_gradients(step, exact)
        self._rounding = max(self._rounding_of(tensor.value) for tensor in self._probes.values()) if self._probes else 0

    def check(self, tape: Tape) -> Check:
        readings, matched = self._read(tape)
        noises = self._noises[matched]

        def errors() -> list[Error]:
            return [Error(one.key, one.error, self._allowed(one, noises)) for one in readings]

        while len(noises) < _FEWEST_NUDGED or (
            len(noises) < _MOST_NUDGED and ranks.agreed(any(e.excess > 1 for e in errors()))
        ):
            noises.append(self._noise(matched, seed=len(noises)))
        check = verdict(errors(), self._step.reference)
        wrong = [one for one, error in zip(readings, errors(), strict=True) if error.excess > 1]
        if not wrong:
            message = f"Given eager's inputs, its kernels agree within rounding at {len(readings):,} tensors."
            return check.model_copy(update={"message": message}) if check.passed else check
        first, suspects = _suspects(tape, wrong, [one for one in readings if one not in wrong])
        subject = f"the {first.key.kind} of {first.key.name}"
        if first.key in self._probes:
            subject = f"an input of {tape.operations[first.position].label}"
        message = (
            f"A kernel of {' or '.join(suspects) or 'the step'} is wrong. Given eager's inputs, {subject} differs from "
            f"{self._step.reference} by {first.error:.2g} of its norm; {self._allowed(first, noises):.2g} is allowed."
        )
        return check.model_copy(update={"message": message})

    def _allowed(self, reading: _Reading, noises: list[dict[Key, float]]) -> float:
        """The fewer values a tensor has, the less a few runs say of its noise."""
        noise = max(filter(math.isfinite, (one.get(reading.key, 0.0) for one in noises)), default=0.0)
        if reading.key in self._zeros:
            noise = max(noise, 1.0)  # All of it.
        return _LEAST_ALLOWED + self._rounding + (_NOISE_FACTOR + 8 / math.sqrt(reading.values or 1)) * noise

    def _keep(self, key: Key, tensor: Tensor, *_: object) -> None:
        free, total = torch.cuda.mem_get_info(tensor.device) if tensor.is_cuda else (1, 1)
        value = tensor.clone() if free > total / 2 else tensor.cpu()
        self._probes[key] = _Probe(value, _sketch(tensor), _norm(tensor.nan_to_num(0, 0, 0)))
        self._by_shape[tuple(tensor.shape)].append(key)

    def _read(self, tape: Tape) -> tuple[list[_Reading], frozenset[Key]]:
        """Inductor's tape shares no buffer with eager's, so each tensor's counterpart is the nearest of its shape."""
        readings, matched = [], set[Key]()

        def compare(_: Key, tensor: Tensor, view: View, position: int) -> None:
            if not (keys := self._by_shape.get(view.sizes)):
                return
            gaps = (torch.stack([self._probes[key].sketch for key in keys]) - _sketch(tensor)).norm(dim=1)
            errors = self._errors([keys[at] for at in gaps.argsort()[:_CANDIDATES].tolist()], tensor)
            key = min(errors, key=errors.__getitem__)
            if errors[key] < _UNRELATED:
                readings.append(_Reading(key, errors[key], view.count, view.buffer, position))  # ②
                matched.update(other for other, error in errors.items() if error == errors[key])
                tensor.copy_(self._probes[key].value)  # ③

        outcome = self._run(tape, compare)
        buffers = {storage.data_ptr(): buffer for buffer, storage in tape.persistent.items()}
        homes = {key: buffers.get(tensor.untyped_storage().data_ptr()) for key, tensor in self._step.state().items()}
        homes |= {key: view.buffer for key, view in tape.outputs.items()}
        for key, error in self._result_errors(outcome).items():
            values = outcome[key].numel() if key in outcome else 1
            readings.append(_Reading(key, error, values, homes.get(key), len(tape.operations)))
        return readings, frozenset(matched)

    def _noise(self, matched: Collection[Key], seed: int) -> dict[Key, float]:  # ④
        errors, generator = {}, torch.Generator(self._step.device).manual_seed(seed // 2)

        def compare(key: Key, tensor: Tensor, *_: object) -> None:
            if key in matched:
                errors.update(self._errors([key], tensor))
                tensor.copy_(self._probes[key].value)

        def nudge(tensor: Tensor, unrounded: Tensor) -> None:
            """Each nudge is tried both ways, so that a ReLU on the edge tips over in one of them."""
            size = self._rounding_of(tensor) * (-1) ** seed
            noise = torch.rand(tensor.shape, device=tensor.device, generator=generator)
            tensor.copy_(unrounded * (1 + size * (2 * noise - 1)))

        return self._result_errors(self._run(self._exact, compare, nudge)) | errors

    def _rounding_of(self, tensor: Tensor) -> float:
        """Beside products in half precision, nothing runs as TF32."""
        tf32 = self._step.precision == "fp32" and self._step.device.type == "cuda"
        return ROUNDING.get((tensor.dtype, "cuda" if tf32 else "cpu"), 0.0)

    def _errors(self, keys: list[Key], tensor: Tensor) -> dict[Key, float]:
        gaps = (minus(tensor.float(), self._probes[key].value.to(tensor.device)) for key in keys)
        norms = torch.stack([torch.linalg.vector_norm(gap, dtype=torch.float64) for gap in gaps]).tolist()
        errors = {key: norm / (self._probes[key].norm or 1e-30) for key, norm in zip(keys, norms, strict=True)}
        return {key: error if math.isfinite(error) else math.inf for key, error in errors.items()}

    def _result_errors(self, outcome: Tensors) -> dict[Key, float]:
        return {
            key: far / self._scales.get(key, 1.0) for key, far in distances_between(outcome, self._expected).items()
        }

    def _run(self, tape: Tape, probe: Callable[[Key, Tensor, View, int], None], nudge: _Nudge | None = None) -> Tensors:
        def run() -> Tensors:
            buffers, probed = Buffers(tape), defaultdict[int, set[View]](set)
            for launch in one_lane(operation_graph(tape)).launches:
                operation = tape.operations[launch.operation]
                buffers.free(launch.frees)
                for number, view in enumerate(_probed_inputs(operation)):
                    if view.buffer not in tape.persistent and view not in probed[view.buffer]:
                        probed[view.buffer].add(view)
                        key = Key("result", f"input {number} of operation {launch.operation}, {operation.label}")
                        probe(key, buffers.tensor(view), view, launch.operation)
                buffers.run(operation)
                for access in accesses(operation, tape):
                    if access.writes:
                        probed.pop(access.buffer, None)
                for view in filter(None, operation.results):
                    if nudge and view.buffer in operation.allocates and _can_set(view):
                        nudge(result := buffers.tensor(view), _unrounded(operation, buffers, result))
            return buffers.take_outputs()

        return of_kinds(outcome_of(self._step, run, self._start), *_RESULTS)


def _unrounded(operation: Operation, buffers: Buffers, result: Tensor) -> Tensor:
    """Rounding a sum is not always noise: a term far smaller than the other is lost at every place alike.

    A pooled gradient is such a term. A kernel that keeps it differs from eager by more than chance would have it.
    """
    if operation.operator != torch.ops.aten.add.Tensor or result.dtype.itemsize > 2:
        return result
    total: Tensor = operation.operator(
        *map_leaves(operation.args, View, lambda view: buffers.tensor(view).float()), **operation.kwargs
    )
    return total


def _probed_inputs(operation: Operation) -> list[View]:
    """No bias: Inductor may move one into the product or out of it."""
    if operation.kind in MATRIX_PRODUCTS:
        inputs = operation.args[-2:]
    elif operation.kind in CONVOLUTIONS:
        inputs = operation.args[: 3 if "output_mask" in operation.named_arguments() else 2]
    elif isinstance(operation.operator, Kernel) and operation.operator.flops:  # One of Lanework's convolutions.
        inputs = operation.argument("gradient"), operation.argument("source")
    else:
        inputs = tuple(map(operation.argument, _ATTENTION_INPUTS)) if "scaled_dot_product" in operation.kind else ()
    return [view for view in inputs if isinstance(view, View) and _can_set(view)]


def _can_set(view: View) -> bool:
    repeats = any(stride == 0 and size > 1 for size, stride in zip(view.sizes, view.strides, strict=True))
    return view.dtype.is_floating_point and view.count > 0 and not repeats


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


def _sketch(tensor: Tensor) -> Tensor:
    """A few sums over its values in their logical order. Tensors that are near have sketches that are near."""
    values = tensor.reshape(-1).float().nan_to_num(0, 0, 0)
    return torch.nn.functional.pad(values, (0, -len(values) % _SKETCH)).view(-1, _SKETCH).sum(0)


def _suspects(tape: Tape, wrong: list[_Reading], right: list[_Reading]) -> tuple[_Reading, list[str]]:
    """The wrong tensor that was made first, and the layers behind it. Those that also fed a right one come last."""
    graph = operation_graph(tape)
    writers: dict[int | None, list[int]] = defaultdict(list)
    for position, operation in enumerate(tape.operations):
        for access in accesses(operation, tape):
            writers[access.buffer] += [position] * (access.writes and operation.origin.phase != "update")

    def made_by(reading: _Reading) -> list[int]:
        return [at for at in writers[reading.buffer] if at < reading.position]

    set_to_eager = {at for one in (*wrong, *right) if one.position < len(tape.operations) for at in made_by(one)}

    def behind(readings: Collection[_Reading]) -> set[int]:
        found, waiting = set(), [at for reading in readings for at in made_by(reading)]
        while waiting:
            if (at := waiting.pop()) not in found:
                found.add(at)
                waiting += [before for before in graph.pred[at] if before not in set_to_eager]
        return found

    first = min(wrong, key=lambda reading: max(made_by(reading), default=len(tape.operations)))
    cleared, every = behind(right), [behind([one]) for one in wrong[:20]]
    order = sorted(behind([first]), key=lambda at: (at in cleared, -sum(at in some for some in every), -at))
    return first, list(dict.fromkeys(str(tape.operations[at].origin) for at in order))[:_LAYERS_NAMED]
