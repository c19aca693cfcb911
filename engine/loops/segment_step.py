"""A stretch of a user's call between host calls, as a Step."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import Tensor, nn

from ..errors import Blocker
from ..planning.placement import one_lane
from ..planning.plan import Plan
from ..recording.step import Pass, Step
from ..runtime.threads import ThreadExecutor
from ..spec.settings import Precision
from ..tape.effects import lasting_writes, operation_graph
from ..tape.tape import Key, Tape, Tensors


class SegmentStep(Step):
    """The user's function runs only when they call it. So its recording, which matched a real call, stands for it."""

    reference = "the recorded step on one lane"

    def __init__(self, tape: Tape, model: nn.Module, precision: Precision, changed_by_host: Iterable[Tensor]) -> None:
        self.device, self.generators, self.model, self.precision = tape.device, tape.generators, model, precision
        self._tape = tape
        self._state = {Key("parameter", name): parameter.detach() for name, parameter in model.named_parameters()}
        names = {buffer.data_ptr(): name for name, buffer in model.named_buffers()}
        used = {storage.data_ptr() for storage in tape.persistent.values()}
        known = {(tensor.data_ptr(), tensor.shape) for tensor in self._state.values()}
        read = [tensor.detach() for tensor in changed_by_host if tensor.untyped_storage().data_ptr() in used]
        for number, tensor in enumerate([*lasting_writes(tape), *read]):
            if (tensor.data_ptr(), tensor.shape) not in known:
                name = names.pop(tensor.data_ptr(), f"changed tensor {number}")
                self._state[Key("buffer", name)] = tensor

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        with ThreadExecutor(self._tape, self._plan) as executor:
            return executor.run()

    def state(self) -> Tensors:
        return self._state

    def record(self, fragments: int = 1) -> Tape:
        return self._tape

    def look_closely(self, fragments: int = 1) -> list[Blocker]:
        return []  # The call's first recording has done that.

    @cached_property
    def _plan(self) -> Plan:
        return one_lane(operation_graph(self._tape))
