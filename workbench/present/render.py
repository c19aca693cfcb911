"""Jinja templates, for pages and HTML files alike. They get values, and filters to word them. All is escaped."""

import json
import re
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from . import web, wording
from .caveats import result_caveats, run_caveats
from .charts.style import schedule_colour

_FILTERS = "number times percent interval shape check_word check_sentence rewrites provenance name setup hardware"


def _whole_flags(text: str) -> Markup:
    """A browser would break a line after the hyphens of `--fuse`."""
    return Markup(re.sub(r"(?<![\w-])--[a-z][\w-]*", r'<span class="lw-flag">\g<0></span>', str(escape(text))))


_environment = Environment(
    loader=PackageLoader("lanework.workbench.present"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.policies["json.dumps_function"] = partial(json.dumps, separators=(",", ":"))
_environment.policies["json.dumps_kwargs"] = {}
_environment.filters.update(run_caveats=run_caveats, result_caveats=result_caveats)
_environment.filters.update(subject=wording.subject, whole_flags=_whole_flags)
_environment.filters.update({name: getattr(wording, name) for name in _FILTERS.split()}, colour=schedule_colour)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.html.j2").render(**values)


def standalone(title: str, body: str) -> bytes:
    """A rendered view as one file that needs no network and no server."""
    scripts = [web.plotly_script().decode(), web.widgets_script()]
    inline = [Markup(script.replace("</script", r"<\/script")) for script in scripts]
    return render(
        "standalone", title=title, body=Markup(body), css=Markup(web.read("style.css")), scripts=inline
    ).encode()
