"""A stretch of a user's call between host calls, as a Step."""

from collections.abc import Sequence

from torch import nn

from ..planning.placement import one_lane
from ..recording.step import Pass, Step
from ..runtime.threads import ThreadExecutor
from ..spec.settings import Precision
from ..tape.effects import lasting_writes, operation_graph
from ..tape.tape import Key, Tape, Tensors


class SegmentStep(Step):
    """The user's function runs only when they call it, so its recording stands for it, on the last batch."""

    reference = "the recorded step on one lane"

    def __init__(self, tape: Tape, model: nn.Module, precision: Precision) -> None:
        self.device, self.model, self.precision = tape.device, model, precision
        self.generators = tape.generators
        self._tape, self._plan = tape, one_lane(operation_graph(tape))
        names = {buffer.data_ptr(): name for name, buffer in model.named_buffers()}
        self._state = {Key("parameter", name): parameter.detach() for name, parameter in model.named_parameters()}
        for number, tensor in enumerate(lasting_writes(tape)):
            self._state[Key("buffer", names.get(tensor.data_ptr(), f"changed tensor {number}"))] = tensor

    def run(self, fragments: int = 1, passes: Sequence[Pass] = ()) -> Tensors:
        with ThreadExecutor(self._tape, self._plan) as executor:
            executor.step()
            return executor.outputs

    def state(self) -> Tensors:
        return self._state

    def record(self, fragments: int = 1) -> Tape:
        return self._tape
