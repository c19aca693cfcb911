"""The list of lessons, and their HTML for the workbench and for an offline file."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache

from markupsafe import Markup, escape

from lanework.engine.runs import folders

from ..charts.timeline import timeline_payload
from ..glossary import mark_terms
from ..render import render, standalone
from .diagrams import Diagram
from .knobs import KnobFigure
from .slides import BarChart, Listing, Recap, RecordedTrace, Slide
from .topics import (
    critical_path,
    kernels,
    large_batches,
    launch_overhead,
    pipelines,
    streams,
    streams_by_hand,
    transformer,
    utilization,
)


@dataclass(frozen=True)
class Lesson:
    number: int
    title: str
    slides: Callable[[], list[Slide]]

    @property
    def slug(self) -> str:
        return folders.slug(self.title)


# A lesson may use what an earlier one taught, and must not answer a later one's question.
_SLIDES_BY_TITLE = {
    "How a GPU runs your code": kernels.slides,
    "Streams and events": streams.slides,
    "Streams by hand": streams_by_hand.slides,
    "Launch overhead": launch_overhead.slides,
    "Why a transformer gains": transformer.slides,
    "The critical path": critical_path.slides,
    "Pipelines and bubbles": pipelines.slides,
    "Large batches": large_batches.slides,
    "Why utilization misleads": utilization.slides,
}
LESSONS = [Lesson(number, *entry) for number, entry in enumerate(_SLIDES_BY_TITLE.items(), start=1)]

_RENDERING_LOCKS = {lesson: threading.Lock() for lesson in LESSONS}
_FIGURE_KINDS = {
    BarChart: "bars",
    Diagram: "diagram",
    KnobFigure: "knob",
    Listing: "listing",
    Recap: "recap",
    RecordedTrace: "trace",
}


def page_html(lesson: Lesson, *, large: bool, downloads: Mapping[str, str]) -> str:
    """Return one lesson for the workbench, with a menu of them all. `downloads` has each download's label and URL."""
    return render(
        "lesson_deck", menu=LESSONS, articles=[_article(lesson)], large=large, downloads=downloads, workbench=None
    )


def export(lessons: Sequence[Lesson], *, large: bool, workbench: str) -> bytes:
    """Return lessons as one HTML file that opens offline. Its exercises link to the workbench at that URL."""
    articles = [_article(lesson) for lesson in lessons]
    body = render("lesson_deck", menu=lessons, articles=articles, large=large, downloads={}, workbench=workbench)
    return standalone(lessons[0].title if len(lessons) == 1 else "Lessons", body)


def _article(lesson: Lesson) -> Markup:
    with _RENDERING_LOCKS[lesson]:  # A whole class asks for a lesson at the same moment.
        return _render_article(lesson)


@cache
def _render_article(lesson: Lesson) -> Markup:
    html = render(
        "lesson",
        lesson=lesson,
        slides=lesson.slides(),
        following=LESSONS[lesson.number] if lesson.number < len(LESSONS) else None,
        kind_of=lambda figure: _FIGURE_KINDS[type(figure)],
        prose=_prose,
        asdict=asdict,
        timeline_payload=timeline_payload,
    )
    return Markup(html)


def _prose(text: str, with_definitions: bool) -> Markup:
    """Escape a slide's text, and set what is in backticks as code."""
    pieces = []
    for index, piece in enumerate(text.split("`")):
        if index % 2:
            pieces.append(Markup("<code>{}</code>").format(piece))
        else:
            pieces.append(mark_terms(piece) if with_definitions else escape(piece))
    return Markup().join(pieces)
