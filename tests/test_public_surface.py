"""What release 0.1.0 offered must keep working. Adding to it passes; removing or renaming fails.

fixtures/surface-0.1.0.json is that release's own answer to `surface()`, so it is never written again.
"""

import dataclasses
import inspect
import json
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import typer
from pydantic import BaseModel

from lanework import engine
from lanework.engine.spec.schedules import MODIFIERS, SCHEDULES
from lanework.sample_nets import SAMPLES
from lanework.workbench.cli.commands import app
from lanework.workbench.views import frame

PINNED = Path(__file__).parent / "fixtures" / "surface-0.1.0.json"


def parameters(name, function):
    """A parameter that can be given by position must keep that position, and a default must keep its value."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "by name"
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = "required" if parameter.default is parameter.empty else parameter.default if plain else "optional"
        yield f"{name}({parameter.name}, {place}, {default})"


def python_names():
    for name in engine.__all__:
        yield name
        thing = getattr(engine, name)
        if inspect.isfunction(thing) or dataclasses.is_dataclass(thing) or thing is engine.Settings:
            yield from parameters(name, thing)
        if inspect.isclass(thing):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__ if issubclass(base, Exception))
            for member in set(dir(thing)) - {*dir(BaseModel), *dir(Exception)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isroutine(method := getattr(thing, member)):
                        yield from parameters(f"{name}.{member}", method)


def flags():
    root = typer.main.get_command(app)
    for name, command in {"lanework": root, **root.commands}.items():
        for option in command.params:
            yield from (f"{name} {flag} ({option.default})" for flag in (*option.opts, *option.secondary_opts))


def page_urls():
    with patch.object(frame, "st", MagicMock()) as st:
        st.navigation.side_effect = StopIteration
        with pytest.raises(StopIteration):
            frame.show_app()
    return ["/" if call.kwargs.get("default") else f"/{call.kwargs['url_path']}" for call in st.Page.call_args_list]


def run_keys(schema, definitions, path=""):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}" + ("" if key in schema.get("required", ()) else " (optional)")
        yield from run_keys(inner, definitions, f"{path}.{key}")
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from run_keys(inner, definitions, path)


def surface():
    schema = engine.Run.model_json_schema()
    return {
        "python": python_names(),
        "flags": flags(),
        "schedules": [*SCHEDULES, *(f"+{name}" for name in MODIFIERS)],
        "samples": SAMPLES,
        "pages": page_urls(),
        "run file": run_keys(schema, schema["$defs"]),
    }


@pytest.mark.parametrize("part", ["python", "flags", "schedules", "samples", "pages", "run file"])
def test_nothing_that_was_public_has_gone(part):
    assert sorted(set(json.loads(PINNED.read_text())[part]) - set(surface()[part])) == []
