"""ASGI middleware for a shared server. It signs browsers in, and gives any other a page that asks for a link."""

from urllib.parse import parse_qs

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lanework.engine.errors import RunError

from ..present.render import render
from .access import LECTURER, SIGN_IN_HEADER, digest
from .middleware import YEAR_S, redirect_without_token, set_manager_header
from .refusals import log_refusal, refuse
from .roster import roster

_NOT_SIGNED_IN = "This Lanework server needs an access token. Ask whoever runs it for the link."
_METRICS_ROUTE = "/_stcore/metrics"  # Streamlit walks through every session's data to answer it.


def guard_shared_server(app: ASGIApp) -> ASGIApp:
    """Refuse every request from a browser that is not signed in, and tell the pages about the others."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        connection = HTTPConnection(scope)
        sign_in_id = digest(connection.cookies.get(roster().cookie_name, ""))
        if scope["type"] == "http" and "token" in connection.query_params:
            response = await run_in_threadpool(_sign_in, connection, sign_in_id)  # It waits for the disk.
            return await response(scope, receive, send)

        if not roster().is_signed_in(sign_in_id):
            if scope["type"] == "http":
                return await _sign_in_page(connection, sign_in_id)(scope, receive, send)
            return await refuse(scope, receive, send, _NOT_SIGNED_IN, 401)
        is_lecturer = roster().visitor_of(sign_in_id) == LECTURER
        if scope["path"].startswith(_METRICS_ROUTE) and not is_lecturer:
            return await refuse(scope, receive, send, "This needs the lecturer's link.", 403)
        set_manager_header(scope, is_lecturer)
        MutableHeaders(scope=scope)[SIGN_IN_HEADER] = sign_in_id
        await app(scope, receive, send)

    return serve


def _sign_in(connection: HTTPConnection, old_sign_in_id: str) -> Response:
    """Answer a request that has a token. A browser that opens the class's link again stays who it is."""
    token = _token_in(connection.query_params["token"])
    if token is None:
        return _sign_in_page(connection, old_sign_in_id)
    response = redirect_without_token(connection)
    is_known = token == roster().class_token and roster().is_signed_in(old_sign_in_id)
    if is_known or roster().is_signed_in_with(old_sign_in_id, token):
        return response
    try:
        cookie = roster().sign_in(token)
    except RunError as error:
        log_refusal(str(error))
        return PlainTextResponse("The server cannot save your sign-in. Tell whoever runs it.", 503)
    roster().sign_out(old_sign_in_id)
    # The lecturer's cookie goes when the browser closes, since that is often the lecture hall's computer.
    max_age = None if token == roster().lecturer_token else YEAR_S
    response.set_cookie(roster().cookie_name, cookie, max_age=max_age, httponly=True, samesite="lax")
    return response


def _token_in(typed: str) -> str | None:
    """Return the valid token in what was given: the token itself, or a whole link that was pasted into the form."""
    in_link = parse_qs(typed.strip().partition("?")[2].partition("#")[0]).get("token", [])
    return next(filter(roster().is_valid, (typed, typed.strip(), *in_link)), None)


def _sign_in_page(connection: HTTPConnection, sign_in_id: str) -> Response:
    was_refused = "token" in connection.query_params
    log_refusal("A link or a token was not valid." if was_refused else _NOT_SIGNED_IN)
    signed_in = roster().visitor_of(sign_in_id)
    html = render(
        "sign_in",
        was_refused=was_refused,
        query=[(name, value) for name, value in connection.query_params.multi_items() if name != "token"],
        signed_in_as=roster().name_of(signed_in.id) if signed_in else "",
    )
    return HTMLResponse(html, 401, headers={"cache-control": "no-store"})
