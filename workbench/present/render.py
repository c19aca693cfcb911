"""Renders the Jinja templates, for both the pages and standalone HTML files. Every value is escaped."""

import json
import re
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from . import prediction_wording, web, wording
from .caveats import result_caveats, run_caveats
from .charts.style import schedule_colour
from .file_names import file_stem
from .glossary import mark_terms
from .notices import message_blocks, notices_of


def _whole_flags(text: str) -> Markup:
    """Escape text and mark each command-line flag in it, so that a browser does not break the line inside `--fuse`."""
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
_environment.filters.update(
    accuracy=prediction_wording.accuracy,
    check_sentence=wording.check_sentence,
    check_word=wording.check_word,
    figures_are=wording.figures_are,
    file_name=wording.network_name,
    file_stem=file_stem,
    hardware=wording.hardware,
    interval=wording.interval,
    lane_count=wording.lane_count,
    lane_noun=wording.lane_noun,
    message_blocks=message_blocks,
    name=wording.name,
    notices=notices_of,
    number=wording.number,
    percent=wording.percent,
    provenance=wording.provenance,
    setup=wording.setup,
    shape=wording.shape,
    step_time=wording.step_time,
    subject=wording.subject,
    terms=mark_terms,
    timeline_guide=wording.timeline_guide,
    times=wording.times,
    typical_error=prediction_wording.typical_error,
    unfamiliar_warning=prediction_wording.unfamiliar_warning,
    work_noun=wording.work_noun,
    colour=schedule_colour,
    result_caveats=result_caveats,
    run_caveats=run_caveats,
    whole_flags=_whole_flags,
)


def render(template: str, *, extension: str = "html", **values: Any) -> str:
    """Return the text of `templates/<template>.<extension>.j2`."""
    return _environment.get_template(f"{template}.{extension}.j2").render(**values)


def standalone(title: str, body: str) -> bytes:
    """Wrap rendered HTML in one file with its styles and scripts, so that it needs no network and no server."""
    scripts = [web.plotly_script().decode(), web.widgets_script()]
    inline = [Markup(script.replace("</script", r"<\/script")) for script in scripts]
    return render("standalone", title=title, body=Markup(body), css=Markup(web.stylesheet()), scripts=inline).encode()
