"""Exports a puzzle's plan as a PyTorch script, in which each lane is a CUDA stream and each wait is an event."""

import ast
import textwrap
from importlib.resources import files
from itertools import groupby

from lanework.engine.analysis.puzzle import Outcome, Puzzle
from lanework.engine.errors import InputError
from lanework.engine.planning.by_hand import as_written
from lanework.engine.planning.plan import Launch

from ..present.puzzles import PUZZLE_TEXTS, operation_title, puzzle_named, race_message
from ..present.render import render

# For each puzzle: its class in sample_nets/puzzle.py, and that class's arguments.
_NETWORKS = {
    "fork-and-join": ("ForkAndJoin", ""),
    "weight-gradients": ("Chain", "layers=4"),
    "two-micro-batches": ("Chain", "layers=2"),
    "frozen-blocks": ("FrozenResidual", ""),
}
# For each kind of operation: the name of its result, and its code. {0}, {1} and {2} are the tensors that it reads.
_CODE = {
    "forward": ("{layer}", "{0} @ {1}.T"),
    "relu": ("{layer}", "{0}.relu()"),
    "add": ("sum", "{0} + {1}"),
    "error": ("loss", "functional.mse_loss({0}, {1})"),
    "scale": ("scaled", "{0} / MICRO_BATCHES"),
    "start backward": ("one", "torch.ones_like({0})"),
    "mse_loss_backward": ("loss_grad", "aten.mse_loss_backward({0}, {1}, {2}, MEAN)"),
    "threshold_backward": ("{layer}_grad", "aten.threshold_backward({0}, {1}, 0)"),
    "input gradient": ("{layer}_grad", "{0} @ {1}"),
    "weight gradient": ("{layer}_weight_grad", "{0}.T @ {1}"),
}
_LINE_LENGTH = 120


def puzzle_script(name: str, outcome: Outcome) -> str:
    """Return a script that trains with the plan, and checks it against plain PyTorch. It needs only torch."""
    if outcome.deadlock:
        raise InputError("A plan with a deadlock cannot be exported: it waits for events that are never recorded.")
    puzzle = puzzle_named(name)
    class_name, arguments = _NETWORKS[name]
    races = [race_message(puzzle, race) for race in outcome.races]
    return render(
        "puzzle_script",
        extension="py",
        title=PUZZLE_TEXTS[name].title,
        plan=str(outcome.written),
        races=races,
        network_source=_network_source(class_name),
        network=f"{class_name}({arguments})",
        batch=puzzle.run.settings.batch,
        micro_batches=puzzle.planned.fragments,
        streams=[f"stream{lane}" for lane in range(puzzle.lanes)],
        step=textwrap.indent("\n".join(_StepWriter(puzzle, outcome).lines()), "    "),
    )


def _network_source(class_name: str) -> str:
    """Return the source of a puzzle's network. The module is not imported, because that would load torch."""
    source = (files("lanework.sample_nets") / "puzzle.py").read_text(encoding="utf-8")
    constants, definitions = [], []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign):
            constants.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in ("layer", class_name):
            definitions.append(ast.get_source_segment(source, node) or "")
    return "\n\n\n".join(["\n".join(constants), *definitions])


class _StepWriter:
    """Writes the body of the script's `planned_step`. A result's name ends with its operation's number."""

    def __init__(self, puzzle: Puzzle, outcome: Outcome) -> None:
        self._puzzle = puzzle
        self._outcome = outcome
        self._launches = as_written(puzzle.graph, outcome.written).launches
        self._producers: dict[
            int, int
        ] = {}  # The operation that makes each buffer, other than the batch and the state.
        for index, accesses in enumerate(puzzle.file.accesses):
            if self._kind(index) in _CODE:
                self._producers[accesses[0].buffer] = index

    def lines(self) -> list[str]:
        lines = self._placeholders()
        awaited = {wait.awaited for wait in self._outcome.written.waits}
        for lane, launches in groupby(self._launches, key=lambda launch: launch.lane):
            lines.append(f"with cuda.stream(stream{lane}):")
            for launch in launches:
                lines += [f"    {line}" for line in self._launch_lines(launch, is_awaited=launch.operation in awaited)]
        loss = max(buffer for buffer in self._producers if self._puzzle.file.tensors[buffer] == "the loss")
        return [
            *lines,
            "",
            "# Every tensor above is alive until here, so no stream can reuse memory that another one still reads.",
            "for stream in streams:",
            "    cuda.current_stream().wait_stream(stream)",
            f"return {self._result_name(self._producers[loss])}",
        ]

    def _launch_lines(self, launch: Launch, *, is_awaited: bool) -> list[str]:
        index = launch.operation
        lines = [f"stream{launch.lane}.wait_event(done_{other})" for other in launch.waits]
        for first in sorted(race.first for race in self._outcome.races if race.second == index):
            lines.append(f"# RACE: {index} must come after {first}, and nothing makes it wait.")
        role = self._puzzle.file.roles[index]
        comment = f"# {index}: {operation_title(self._puzzle, index)}, {role}"
        statement = self._statement(index)
        if len(f"        {statement}  {comment}") <= _LINE_LENGTH:
            lines.append(f"{statement}  {comment}")
        else:
            lines += [comment, *statement.splitlines()]
        if is_awaited:
            lines.append(f"done_{index} = stream{launch.lane}.record_event()")
        return lines

    def _statement(self, index: int) -> str:
        tensors = [self._tensor(access.buffer, access.start) for access in self._puzzle.file.accesses[index]]
        kind = self._kind(index)
        if kind == "add gradients":
            return f"{tensors[0]} += {tensors[1]}"
        if kind == "update":
            count = len(tensors) // 3  # The weights, their gradients, and their momentum buffers.
            weights, gradients = ", ".join(tensors[:count]), ", ".join(tensors[count : 2 * count])
            if count == 1:
                return f"update(momentum, [{weights}], [{gradients}])"
            return f"update(\n    momentum,\n    [{weights}],\n    [{gradients}],\n)"
        return f"{self._result_name(index)} = {_CODE[kind][1].format(*tensors[1:])}"

    def _placeholders(self) -> list[str]:
        """Return lines that create the tensors which a plan with a race reads before it has launched their writers."""
        launched: set[int] = set()
        read_early: set[int] = set()
        for launch in self._launches:
            launched.add(launch.operation)
            used = {self._producers.get(access.buffer) for access in self._puzzle.file.accesses[launch.operation]}
            read_early |= {index for index in used if index is not None} - launched
        lines = []
        for index in sorted(read_early):
            shape = tuple(self._puzzle.operations[index].output_shapes[0])
            lines.append(f"{self._result_name(index)} = x.new_full({shape}, torch.nan)")
        return (
            ["# These are read before they are written. NaN stands for whatever the memory held.", *lines]
            if lines
            else []
        )

    def _kind(self, index: int) -> str:
        """Return an operation's key in `_CODE`, or "update" or "add gradients", which work in place."""
        operation = self._puzzle.operations[index]
        if operation.phase == "update":
            return "update"
        return operation.name if operation.name in _CODE else self._puzzle.file.roles[index]

    def _result_name(self, index: int) -> str:
        stem = _CODE[self._kind(index)][0].format(layer=self._puzzle.operations[index].layer)
        return f"{stem}_{index}"

    def _tensor(self, buffer: int, start_byte: int) -> str:
        if buffer in self._producers:
            return self._result_name(self._producers[buffer])
        name = self._puzzle.file.tensors[buffer]
        if name != "the batch":
            return f"model.{name}"
        if self._puzzle.planned.fragments == 1:
            return "x"
        return "x_b" if start_byte else "x_a"
