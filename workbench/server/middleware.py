"""ASGI middleware that checks the owner's token before a request reaches Streamlit. `access.py` lists the roles.

A token arrives once, in a link. The response sets a cookie derived from it and redirects to the same address without
it, so the token is not in any link that a visitor copies from the address bar.
"""

import hmac
import secrets
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import MANAGER_HEADER, VISITOR_COOKIE, digest
from .address import browser_host, is_loopback
from .client_account import client_uid
from .connection_check import CHECK_ROUTE
from .downloads import DOWNLOAD_ROUTE
from .hosting import MAX_UPLOAD_MB
from .refusals import refuse
from .session import is_guest_session

YEAR_S = 365 * 24 * 3600
_UPLOAD_ROUTE = "/_stcore/upload_file/"
# Streamlit's other routes, such as its metrics, are for the owner alone.
_GUEST_CORE_ROUTES = ("/_stcore/stream", "/_stcore/health", "/_stcore/host-config", "/_stcore/bidi-components/")
_NEEDS_OWNERS_LINK = (
    "This needs the owner's link, which `lanework` printed. Behind a proxy, add that link's ?token=… to the proxy's "
    "address. If you have just done so, the token is not this server's, or the browser did not keep the cookie."
)


def guard_local_server(app: ASGIApp, token: str, *, admits_guests: bool = True) -> ASGIApp:
    """Serve whoever has `token` as the owner, and anyone else who uses a loopback address as a guest.

    Browsers send a cookie to every port of a host, so another account's web server on this machine may get to see the
    owner's. The cookie therefore does not reveal the token, and is valid only for the account that it was issued to.
    """

    def proof_for(scope: Scope) -> str:
        return digest(f"{token} for user {client_uid(scope)}")

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        connection = HTTPConnection(scope)
        if scope["type"] == "http" and "token" in connection.query_params:
            response = redirect_without_token(connection)
            if _equal(connection.query_params["token"], token):
                # The cookie outlives the browser, because a bookmark made from the address bar has no token.
                response.set_cookie(
                    _cookie_name(token), proof_for(scope), max_age=YEAR_S, httponly=True, samesite="lax"
                )
            return await response(scope, receive, send)

        # Any other host is a proxy's, which the whole network may reach, or that of a site that uses DNS rebinding.
        hosts = (browser_host(connection), connection.headers.get("host", ""))
        may_be_guest = admits_guests and all(is_loopback(host) for host in hosts)
        if may_be_guest and scope["type"] == "http" and _is_public(scope["path"]):
            return await app(scope, receive, send)
        proof = connection.cookies.get(_cookie_name(token))
        is_owner = proof is not None and _equal(proof, proof_for(scope))
        if not is_owner and not (may_be_guest and _guest_may_request(connection)):
            return await refuse(scope, receive, send, _NEEDS_OWNERS_LINK, 403)
        set_manager_header(scope, is_owner)
        await app(scope, receive, send)

    return serve


def with_visitor_cookie(app: ASGIApp) -> ASGIApp:
    """Give a new browser its visitor cookie, with the first page that it requests."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or VISITOR_COOKIE in HTTPConnection(scope).cookies:
            return await app(scope, receive, send)
        cookie = f"{VISITOR_COOKIE}={secrets.token_urlsafe(24)}; Max-Age={YEAR_S}; Path=/; HttpOnly; SameSite=lax"
        await with_response_header(app, "set-cookie", cookie)(scope, receive, send)

    return serve


def with_response_header(app: ASGIApp, name: str, value: str, path_prefix: str = "") -> ASGIApp:
    """Add a header to every HTTP response whose path starts with `path_prefix`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith(path_prefix):
                MutableHeaders(scope=message).append(name, value)
            await send(message)

        await app(scope, receive, send_with_header)

    return serve


def without_compression(app: ASGIApp) -> ASGIApp:
    """Turn gzip off. On loopback, compressing the scripts only delays the first page."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            del MutableHeaders(scope=scope)["accept-encoding"]
        await app(scope, receive, send)

    return serve


def _is_public(path: str) -> bool:
    """Return whether an HTTP path serves only what ships with Lanework: the empty page, scripts or a puzzle."""
    return not path.startswith(("/_stcore/", "/media/", DOWNLOAD_ROUTE))


def _guest_may_request(connection: HTTPConnection) -> bool:
    """Return whether a guest may use one of the routes that carry a session's data."""
    path = connection.scope["path"]
    if path.startswith(_UPLOAD_ROUTE):
        session_id = path.removeprefix(_UPLOAD_ROUTE).partition("/")[0]
        is_too_large = int(connection.headers.get("content-length", 0)) > MAX_UPLOAD_MB * 2**20
        has_unknown_size = "transfer-encoding" in connection.headers
        return is_guest_session(session_id) and not is_too_large and not has_unknown_size
    return path.startswith((*_GUEST_CORE_ROUTES, CHECK_ROUTE, DOWNLOAD_ROUTE))  # A download checks the role itself.


def set_manager_header(scope: Scope, is_manager: bool) -> None:
    """Tell the pages the visitor's role. This replaces any such header that the client sent."""
    MutableHeaders(scope=scope)[MANAGER_HEADER] = "yes" if is_manager else "no"


def redirect_without_token(connection: HTTPConnection) -> Response:
    """Redirect to the same page. The URL is relative, because only the browser knows a proxy's host and prefix."""
    query = [(name, value) for name, value in connection.query_params.multi_items() if name != "token"]
    page = "./" + quote(connection.scope["path"].rpartition("/")[2])
    return RedirectResponse(f"{page}?{urlencode(query)}" if query else page, status_code=303)


def _cookie_name(token: str) -> str:
    """Return a name unique to `token`, so that two servers on one machine do not overwrite each other's cookie."""
    return f"lanework_token_{digest(f'name of {token}')[:8]}"


def _equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
