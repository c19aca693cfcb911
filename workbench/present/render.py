"""Jinja templates, for the pages' views and for the HTML files alike. Everything is escaped."""

import json
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lanework.engine.analysis import speedup
from lanework.engine.analysis.diagnosis import diagnose

from . import resource_tables, sections, tables, web, wording
from .charts import curves, network, resources, style, techniques, timeline
from .snippet import snippet_for

_environment = Environment(
    loader=PackageLoader("lanework.workbench.present"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.policies["json.dumps_function"] = partial(json.dumps, separators=(",", ":"))
_environment.policies["json.dumps_kwargs"] = {}
_environment.globals.update(
    w=wording,
    tables=tables,
    speedup=speedup,
    diagnose=diagnose,
    curves=curves,
    network=network,
    timeline=timeline,
    style=style,
    sections=sections,
    snippet_for=snippet_for,
    techniques=techniques,
    resources=resources,
    resource_tables=resource_tables,
)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.html.j2").render(**values)


def standalone(title: str, body: str) -> bytes:
    """A rendered view as one file that needs no network and no server."""
    scripts = [web.plotly_script().decode(), web.widgets_script()]
    inline = [Markup(script.replace("</script", r"<\/script")) for script in scripts]
    return render(
        "standalone", title=title, body=Markup(body), css=Markup(web.read("style.css")), scripts=inline
    ).encode()
