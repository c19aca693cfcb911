"""The flags of `run` and `sweep`. Each is a field of Settings, which gives its name, type, default and help."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lanework.engine.spec.settings import Settings, help_for

# The first four read differently in each command, which declares them. Only benchmarks set the last two.
_NOT_SHARED = {"network", "schedules", "over", "values", "plain_graph", "compiled_peers"}


def flag(name: str) -> Any:
    """A setting's flag. A switch that is off by default gets no `--no-` form."""
    names = [f"--{name.replace('_', '-')}"] if Settings.model_fields[name].default is False else []
    return typer.Option(*names, help=help_for(name))


def with_settings_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's signature, so this puts the shared flags in place of its `**flags`."""
    *own, _ = signature(command).parameters.values()
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, flag(name)])
        for name, field in Settings.model_fields.items()
        if name not in _NOT_SHARED and (kind := _flag_type(field.annotation))
    ]
    vars(command)["__signature__"] = signature(command).replace(parameters=[*own, *shared])
    return command


def _flag_type(annotation: Any) -> type:
    """Numbers and switches keep their type, less its limits and `| None`. The rest is text, for Settings to judge."""
    if get_origin(annotation) not in (None, Literal, tuple):
        return _flag_type(get_args(annotation)[0])
    return annotation if annotation in (bool, int, float) else str
