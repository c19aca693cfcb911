"""The answer to a move in Schedule it yourself. Rerunning the page would take many times as long as the answer does."""

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from lanework.engine.errors import InputError, unknown_name


def puzzle_answer(request: Request) -> Response:
    from ..present.puzzles import BRIEFS, board_payload, puzzle_named  # The server listens before it loads the pages.

    name, own_waits = request.query_params.get("puzzle", ""), request.query_params.get("own") == "true"
    try:
        if name not in BRIEFS:
            raise unknown_name("puzzle", name, BRIEFS)
        puzzle = puzzle_named(name)
        outcome = puzzle.attempt(puzzle.parse(request.query_params.get("plan", "")), add_waits=not own_waits)
    except InputError as error:
        return PlainTextResponse(str(error), 400)
    return JSONResponse(board_payload(name, outcome, own_waits))
