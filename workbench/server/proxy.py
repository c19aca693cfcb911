"""The outermost ASGI middleware. It checks a request's origin, and hides any reverse proxy from the layers within.

    browser   https://gpu.example.org/lab/runs
    proxy     passes on /runs or /lab/runs, with Host: gpu.example.org or Host: 127.0.0.1:8501
    here      checks Origin, removes /lab, and on the way back scopes the cookies to /lab
    within    sees /runs, and uses only relative URLs

`--public-url` is needed only if the proxy hides the browser's host or port, or keeps the prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .address import PublicUrl, browser_host, host_name, is_loopback
from .connection_check import CHECK_ROUTE, is_page_path
from .refusals import refuse

_SLASH_COOKIE = "lanework_slash_removed"
_NO_WEBSOCKETS = (
    "The proxy in front of Lanework does not pass WebSockets on. For nginx, add to its location block: "
    'proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection "upgrade";'
)


@dataclass(frozen=True)
class ProxySettings:
    public_url: PublicUrl | None = None
    frame_ancestors: tuple[str, ...] = ()  # The other sites that may show the pages in an iframe, such as Colab.


def behind_proxy(app: ASGIApp, settings: ProxySettings, routes: Sequence[Route | WebSocketRoute]) -> ASGIApp:
    """Serve `app` to its own pages only, whether they come directly or through a proxy."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        prefix = settings.public_url.prefix if settings.public_url else ""
        if prefix and scope["type"] == "http" and scope["path"] == prefix:
            return await _redirect(scope, f"./{_last_segment(prefix)}/")(scope, receive, send)
        # The prefix may be /lanework, with which Lanework's own routes begin too.
        if scope["path"].startswith(f"{prefix}/") and not any(r.path_regex.match(scope["path"]) for r in routes):
            path = scope["path"].removeprefix(prefix)
            scope = {**scope, "path": path, "raw_path": quote(path).encode()}
        connection = HTTPConnection(scope)

        async def send_for_browser(message: Message) -> None:
            if message["type"] == "http.response.start":
                _adapt_response(MutableHeaders(scope=message), connection, settings)
            await send(message)

        if problem := _origin_problem(connection, settings.public_url):
            return await refuse(scope, receive, send, problem, 403)
        if problem := _proxy_problem(connection):
            return await refuse(scope, receive, send, problem, 400)
        if scope["type"] == "http" and scope["path"] != "/" and scope["path"].endswith("/"):
            return await _remove_trailing_slash(connection)(scope, receive, send_for_browser)
        # Streamlit would check the origin again, and knows nothing of the proxy.
        del MutableHeaders(scope=scope)["origin"]
        await app(scope, receive, send_for_browser)

    return serve


def _origin_problem(connection: HTTPConnection, public_url: PublicUrl | None) -> str | None:
    """Return why the page that made a request may not use this server, or None if it is one of Lanework's own.

    Another port of the same host is another origin. X-Forwarded-Host is as trustworthy as Host here, because a page
    cannot add a header to a WebSocket, nor to a request to another origin unless that origin agrees.
    """
    origin = connection.headers.get("origin")
    if origin is None or (public_url and origin == public_url.origin):
        return None
    if origin.partition("://")[2] in (browser_host(connection), connection.headers.get("host")):
        return None
    expected = public_url.origin if public_url else browser_host(connection)
    return (
        f"Only Lanework's own pages may use this server. This page is from {origin}, but the server is at {expected}. "
        f"If {origin} is your proxy, start Lanework with --public-url {origin}/ and add the proxy's path, if any."
    )


def _proxy_problem(connection: HTTPConnection) -> str | None:
    """Return what to do if a request shows that the proxy and the server do not agree."""
    path = connection.scope["path"]
    if connection.scope["type"] == "http" and "sec-websocket-key" in connection.headers:
        return _NO_WEBSOCKETS
    if path != CHECK_ROUTE and path.endswith(CHECK_ROUTE):
        return _unknown_prefix(path.removesuffix(CHECK_ROUTE) + "/")
    # A proxy that serves Lanework under /lab/ redirects /lab to there, which would otherwise go on for ever.
    if connection.cookies.get(_SLASH_COOKIE) == quote(path, safe=""):
        return _unknown_prefix(path)
    if path.endswith("/") and path.count("/") > 2:
        return _unknown_prefix(path)
    return None


def _unknown_prefix(path: str) -> str:
    return (
        f"Lanework has no page at {path}. If a proxy serves Lanework under that path, start Lanework with "
        f"--public-url and the whole address, such as https://HOST{path}"
    )


def _remove_trailing_slash(connection: HTTPConnection) -> RedirectResponse:
    """Redirect `/runs/` to `/runs`. Streamlit's own redirect is absolute, and would lose the proxy's prefix."""
    path = connection.scope["path"]
    response = _redirect(connection.scope, f"../{_last_segment(path)}")
    response.set_cookie(_SLASH_COOKIE, quote(path, safe=""), max_age=1)
    return response


def _redirect(scope: Scope, relative_url: str) -> RedirectResponse:
    query = scope["query_string"].decode("latin-1")
    return RedirectResponse(f"{relative_url}?{query}" if query else relative_url)


def _last_segment(path: str) -> str:
    return quote(path.rstrip("/").rpartition("/")[2])


def _adapt_response(headers: MutableHeaders, connection: HTTPConnection, settings: ProxySettings) -> None:
    """Give a response's cookies the attributes that the browser's address calls for, and say who may frame it."""
    cookies = headers.getlist("set-cookie")
    del headers["set-cookie"]
    for cookie in cookies:
        headers.append("set-cookie", _adapt_cookie(cookie, connection, settings))
    # Any other page could frame the owner's, and trick them into clicking on it.
    if settings.frame_ancestors:
        headers.append("content-security-policy", f"frame-ancestors 'self' {' '.join(settings.frame_ancestors)}")
    else:
        headers["x-frame-options"] = "SAMEORIGIN"


def _adapt_cookie(cookie: str, connection: HTTPConnection, settings: ProxySettings) -> str:
    pair, *parts = cookie.split("; ")
    attributes = {part.partition("=")[0].lower(): part for part in parts}
    if is_page_path(connection.scope["path"]):
        # With no Path, a browser scopes a cookie to the page's folder, which is the proxy's prefix. So the cookie is
        # not sent to other applications on the proxy's host.
        attributes.pop("path", None)
    if settings.frame_ancestors:
        # An iframe in another site keeps only such cookies. Partitioned hides them from every site but that one.
        attributes |= {"samesite": "SameSite=None", "secure": "Secure", "partitioned": "Partitioned"}
    elif _uses_tls(connection, settings.public_url):
        attributes["secure"] = "Secure"
    return "; ".join([pair, *attributes.values()])


def _uses_tls(connection: HTTPConnection, public_url: PublicUrl | None) -> bool:
    """Return whether the browser uses HTTPS. A class may still reach a shared server directly, past its proxy."""
    if connection.headers.get("x-forwarded-proto", "").startswith("https"):
        return True
    if public_url is None or not public_url.origin.startswith("https://"):
        return False
    host = browser_host(connection)
    return is_loopback(host) or host_name(host) == host_name(public_url.origin.removeprefix("https://"))
