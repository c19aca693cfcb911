"""The HTTP route that evaluates a move in Schedule it yourself. Rerunning the page would take many times as long."""

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from lanework.engine.errors import InputError, unknown_name


def puzzle_answer(request: Request) -> Response:
    """Simulate the plan in the query, and return the puzzle's board as JSON. Only the shipped puzzles are read."""
    # Imported late, so that the server listens before it has loaded the pages.
    from ..present.puzzles import PUZZLE_TEXTS, PuzzleProgress, board_payload, puzzle_named

    name = request.query_params.get("puzzle", "")
    own_waits = request.query_params.get("own") == "true"
    progress = PuzzleProgress(
        saw_planner=request.query_params.get("sawPlanner") == "true",
        claimed=request.query_params.get("claimed") == "true",
    )
    try:
        if name not in PUZZLE_TEXTS:
            raise unknown_name("puzzle", name, PUZZLE_TEXTS)
        puzzle = puzzle_named(name)
        plan = puzzle.parse(request.query_params.get("plan", ""))
        outcome = puzzle.attempt(plan, add_waits=not own_waits)
    except InputError as error:
        return PlainTextResponse(str(error), 400)
    return JSONResponse(board_payload(name, outcome, own_waits, progress))
