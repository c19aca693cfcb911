"""Serving the pages: on loopback by default, and behind a token with `--host`."""

import errno
import gc
import os
import secrets
import socket
import threading
import webbrowser
import zlib
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import streamlit as st
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from streamlit.web.bootstrap import load_config_options

from lanework.engine.errors import InputError

from .. import privacy
from ..present import terminal, web
from . import access, streamlit_patches
from .puzzle_route import puzzle_answer

LOOPBACK = "127.0.0.1"
MAX_UPLOAD_MB, HOSTED_MAX_UPLOAD_MB = 500, 50
_COLLECT_AFTER = 100_000  # New objects between garbage collections. At Python's 700, loading a run triggers hundreds.
_PORTS = range(8501, 8601)
_OPTIONS: dict[str, Any] = {
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "global.disableWidgetStateDuplicationWarning": True,  # views/memory.py restores widgets that have a default.
    "runner.fastReruns": False,  # Or a rerun starts beside the one that it ends, and both write the tab's state.
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,  # With a few runs loaded, a full collection outlasts the rerun itself.
    "server.fileWatcherType": "none",
    "server.headless": True,
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#2F8FC7",
}


def serve(host: str | None, port: int | None, *, open_browser: bool) -> None:
    listener = _listen(LOOPBACK if host is None else host, port)
    port = listener.getsockname()[1]
    options = _OPTIONS | {
        "server.address": host or LOOPBACK,
        "server.port": port,
        "server.maxUploadSize": MAX_UPLOAD_MB,
    }
    if host is None:
        # The page can run Python files, so no other site's name may be pointed at it.
        options["server.allowedHosts"] = ["localhost", LOOPBACK]
    else:
        options |= {"server.maxUploadSize": HOSTED_MAX_UPLOAD_MB, "client.showErrorDetails": "none"}
    load_config_options(options)
    routes = [
        Route("/lanework/plotly.js", _plotly),
        Route("/lanework/widgets.js", _widgets),
        Route("/lanework/puzzle", puzzle_answer),
    ]
    app: ASGIApp = st.App(Path(__file__).parents[1] / "views" / "app.py", routes=routes)

    app, url, lecturer = access.naming_visitors(_offline_components(app)), f"http://{LOOPBACK}:{port}/", None
    if host is None:
        app = access.own_origin_only(_uncompressed(app))
    else:
        token = os.environ.get(access.TOKEN_VARIABLE) or secrets.token_urlsafe(16)
        lecturer = os.environ.get(access.LECTURER_VARIABLE) or secrets.token_urlsafe(16)
        if token == lecturer:
            raise InputError(f"{access.LECTURER_VARIABLE} must differ from {access.TOKEN_VARIABLE}.")
        os.environ.update({privacy.HOSTED_VARIABLE: "1", access.LECTURER_VARIABLE: lecturer})
        app = access.requiring_token(app, token, lecturer)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        url, lecturer = (f"http://{name}:{port}/?{urlencode({'token': one})}" for one in (token, lecturer))
    terminal.say(f"Lanework is at {url} (Ctrl-C stops it)")
    if lecturer:
        terminal.say(f"The lecturer's link, which can cancel and delete any run, is {lecturer} (keep it to yourself)")
    streamlit_patches.apply()
    gc.set_threshold(_COLLECT_AFTER)
    threading.Thread(target=_warm_up, daemon=True).start()
    if open_browser:
        threading.Thread(target=webbrowser.open, args=(lecturer or url,), daemon=True).start()
    config = uvicorn.Config(app, log_level="warning", ws_per_message_deflate=False, timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run(sockets=[listener])


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in [port] if port else _PORTS:
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if port or error.errno != errno.EADDRINUSE:
                cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
                raise InputError(f"Cannot listen on {host}, port {candidate}: {cause}.") from error
    raise InputError(f"Ports {_PORTS[0]} to {_PORTS[-1]} are all in use. Choose one with --port.")


def _uncompressed(app: ASGIApp) -> ASGIApp:
    """On loopback, gzipping the scripts only makes the first page wait."""

    async def serve_plain(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        await app(scope, receive, send)

    return serve_plain


def _offline_components(app: ASGIApp) -> ASGIApp:
    """The editor's style sheet asks Google for a font. That would tell it of the visit, and hang with no network."""

    async def serve_offline(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = "style-src 'self' 'unsafe-inline'"
            await send(message)

        await app(scope, receive, send_with_policy if scope.get("path", "").startswith("/component/") else send)

    return serve_offline


def _warm_up() -> None:
    """Import the pages while the browser is still loading Streamlit's own scripts."""
    import_module("lanework.workbench.views.frame")


def _plotly(request: Request) -> Response:
    return _script(request, web.plotly_script())


def _widgets(request: Request) -> Response:
    return _script(request, web.widgets_script().encode())


def _script(request: Request, content: bytes) -> Response:
    """A browser that has it keeps it. Plotly is 5 MB, which a whole class would fetch and compile at each reload."""
    headers = {"etag": f'"{zlib.crc32(content):x}"', "cache-control": "no-cache"}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type="text/javascript")
