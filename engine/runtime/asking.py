"""Before a replay, computing the values that the step's Python read from its batch when it was recorded."""

from collections.abc import Sequence

from ..capture.data_dependent_reads import answer_from
from ..device import ranks
from ..errors import RunError
from ..tape.tape import ValueGuard, View, map_leaves
from .buffers import Buffers
from .executor import Executor


class Questions:
    def __init__(self, value_guards: Sequence[ValueGuard]) -> None:
        self._premises = [(premise, Buffers(premise.question)) for premise in value_guards]

    def hold(self) -> bool:
        """Does the batch in the step's inputs give the recorded answers, on every rank? A GPU is waited for.

        It stops at the first other answer, since a later question may make no sense after that.
        """
        return not ranks.agreed(not all(_answer(*pair) == pair[0].answer for pair in self._premises))


def _answer(premise: ValueGuard, buffers: Buffers) -> str | bytes:
    *steps, read = premise.question.operations
    for operation in steps:
        buffers.run(operation)
    answer = answer_from(read.operator(*map_leaves(read.args, View, buffers.tensor), **read.kwargs))
    buffers.drop_private()
    return answer


class AskingExecutor(Executor):
    """A replay that refuses a batch for which it was not recorded."""

    def __init__(self, replay: Executor, value_guards: Sequence[ValueGuard]) -> None:
        self._replay, self._questions = replay, Questions(value_guards)
        self.cores_per_lane = replay.cores_per_lane

    @property
    def unasked(self) -> Executor:
        return self._replay

    def step(self) -> None:
        with self.on_its_cores():
            if not self._questions.hold():
                raise RunError("This batch gives Python other values than the batch that the replay was recorded on.")
        self.outputs = {}
        self.outputs = self._replay.run()

    def close(self) -> None:
        super().close()
        self._replay.close()
