"""Builds the flags of `run` and `sweep` from the fields of Settings, which give their names, defaults and help."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lanework.engine.spec.settings import Settings, help_for

_DECLARED_BY_EACH_COMMAND = {"network", "schedules", "over", "values"}
_ONLY_FOR_BENCHMARKS = {"plain_graph", "compiled_peers"}


def flag(name: str) -> Any:
    """Return the Typer option for a setting. A switch that is off by default gets no `--no-` form."""
    if Settings.model_fields[name].default is False:
        return typer.Option(f"--{name.replace('_', '-')}", help=help_for(name))
    return typer.Option(help=help_for(name))


def with_settings_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `**flags` with one parameter for each shared setting, in the signature that Typer reads."""
    *parameters, _flags = signature(command).parameters.values()
    for name, field in Settings.model_fields.items():
        if name not in _DECLARED_BY_EACH_COMMAND | _ONLY_FOR_BENCHMARKS:
            flag_type = _flag_type(field.annotation)
            annotation = Annotated[flag_type, flag(name)]  # type: ignore[valid-type]
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation))
    vars(command)["__signature__"] = signature(command).replace(parameters=parameters)
    return command


def _flag_type(annotation: Any) -> type:
    """Return the type that Typer should parse: bool, int or float, or else str, which Settings then validates."""
    if get_origin(annotation) not in (None, Literal, tuple):  # Annotated[X, …] or X | None.
        return _flag_type(get_args(annotation)[0])
    return annotation if annotation in (bool, int, float) else str
