"""Do the slow work behind the first pages in a thread, before a browser asks for them."""

from importlib import import_module

from ..privacy import is_hosted


def warm_up() -> None:
    """Import the pages. For a class, which all asks at the same moment, build the lessons and the puzzles too."""
    import_module("lanework.workbench.views.frame")
    if not is_hosted():
        return
    # Imported late, so that the server listens before it has loaded the pages.
    from ..present.lessons import deck
    from ..present.puzzles import PUZZLE_TEXTS, puzzle_named

    for lesson in deck.LESSONS:
        deck.page_html(lesson, large=False, downloads={})
    for name in PUZZLE_TEXTS:
        puzzle_named(name)
