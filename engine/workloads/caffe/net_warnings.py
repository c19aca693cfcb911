"""Warnings about the parts of a file that have no effect on training."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .block import PrototxtBlock
from .nodes import CaffeNode, nodes_feeding_a_loss

_MAX_SETTING_WARNINGS = 10


def unused_layer_warnings(nodes: Sequence[CaffeNode]) -> list[str]:
    """Return a warning if there are layers with weights that no loss depends on."""
    used = {id(node) for node in nodes_feeding_a_loss(nodes)}
    unused = [node for node in nodes if node.parameters and id(node) not in used]
    if not unused:
        return []
    problem = f"no loss depends on layer {unused[0].name!r}, so it does not run"
    return [_warning(problem, [node.line for node in unused])]


def ignored_setting_warnings(blocks: Iterable[PrototxtBlock]) -> list[str]:
    """Return a warning for each setting that is unknown or unused. The layers' rules must have run before."""
    lines_by_problem: dict[str, list[int]] = defaultdict(list)
    for outer in blocks:
        for block in outer.walk():
            for field in block.unknown_fields():
                lines_by_problem[f"the unknown setting {field.name!r} is ignored"].append(field.line)
        for field in outer.unread_param_blocks():
            lines_by_problem[f"{field.name} is ignored in a layer of this type"].append(field.line)

    warnings = [_warning(problem, lines) for problem, lines in lines_by_problem.items()]
    omitted = len(warnings) - _MAX_SETTING_WARNINGS
    if omitted > 0:
        warnings[_MAX_SETTING_WARNINGS:] = [f"Warning: {omitted} more unknown settings are ignored."]
    return warnings


def _warning(problem: str, lines: Sequence[int]) -> str:
    repeats = f" (and {len(lines) - 1} more like it)" if len(lines) > 1 else ""
    return f"Warning: line {min(lines)}: {problem}{repeats}."
