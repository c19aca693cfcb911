"""Who may come in, and who they are.

A browser is known by a random cookie, which no link holds, so sharing a link shares no rights.
With `--host` it also needs a token: the class's, or the lecturer's.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..privacy import is_hosted

TOKEN_VARIABLE, LECTURER_VARIABLE = "LANEWORK_TOKEN", "LANEWORK_LECTURER_TOKEN"
_VISITOR_COOKIE = "lanework_visitor"
_YEAR_S = 365 * 24 * 3600
_REFUSAL = {"type": "websocket.close", "code": 1008}


@dataclass(frozen=True)
class Visitor:
    id: str  # A digest of their cookie, so that what is saved with it cannot be used to pass as them.
    manages_all: bool  # The lecturer, or anyone on a server that is not shared.


def identify(cookies: Mapping[str, str], fallback: str) -> Visitor:
    """`fallback` names a browser that keeps no cookies."""
    lecturer = os.environ.get(LECTURER_VARIABLE)
    manages_all = not is_hosted() or bool(lecturer and _holds(cookies, lecturer))
    return Visitor(_digest(cookies.get(_VISITOR_COOKIE) or fallback), manages_all)


def naming_visitors(app: ASGIApp) -> ASGIApp:
    """Gives a new browser its cookie with the first page that it asks for."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{_VISITOR_COOKIE}={secrets.token_urlsafe(24)}; Max-Age={_YEAR_S}; Path=/"
                MutableHeaders(scope=message).append("set-cookie", f"{cookie}; HttpOnly; SameSite=lax")
            await send(message)

        new = scope["type"] == "http" and _VISITOR_COOKIE not in HTTPConnection(scope).cookies
        await app(scope, receive, send_with_cookie if new else send)

    return serve


def own_origin_only(app: ASGIApp) -> ASGIApp:
    """The websocket can run Python files, and Streamlit would open it to a page on any other port of localhost."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            headers = HTTPConnection(scope).headers
            if "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host"):
                return await send(_REFUSAL)
        await app(scope, receive, send)

    return serve


def requiring_token(app: ASGIApp, *tokens: str) -> ASGIApp:
    """Lets a request through only with one of the tokens: first in the link, from then on in a cookie."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        connection = HTTPConnection(scope)
        given = connection.query_params.get("token", "")
        response: Response
        if scope["type"] == "http" and any(_same(given, token) for token in tokens):
            rest = urlencode([item for item in connection.query_params.multi_items() if item[0] != "token"])
            response = RedirectResponse(str(connection.url.replace(query=rest)), status_code=303)
            response.set_cookie(_cookie_name(given), _digest(given), httponly=True, samesite="lax")
        elif any(_holds(connection.cookies, token) for token in tokens):
            return await app(scope, receive, send)
        elif scope["type"] == "websocket":
            return await send(_REFUSAL)
        else:
            response = PlainTextResponse("This Lanework needs its access token. Ask its host for the link.", 401)
        await response(scope, receive, send)

    return serve


def _cookie_name(token: str) -> str:
    """Browsers share cookies among a machine's ports, so each token has a name of its own."""
    return f"lanework_token_{_digest(f'name of {token}')[:8]}"


def _holds(cookies: Mapping[str, str], token: str) -> bool:
    return _same(cookies.get(_cookie_name(token), ""), _digest(token))


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
