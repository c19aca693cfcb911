"""Start the web server: on loopback by default, or for a whole class with `--host`."""

import errno
import os
import secrets
import socket
import sys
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
from packaging.version import Version
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp
from streamlit.web.bootstrap import load_config_options

from lanework.engine.errors import InputError

from .. import privacy
from ..present import terminal, web
from . import access, hosting, middleware, private_files, streamlit_patches
from .downloads import DOWNLOAD_ROUTE, send_download
from .puzzle_route import puzzle_answer
from .session import visitor

LOOPBACK = "127.0.0.1"
MAX_OWNER_UPLOAD_MB = 500
# While a page is being built, each 64 KiB of a script that the browser fetches waits this long for the GIL.
_SWITCH_INTERVAL_S = 0.001
_PORTS = range(8501, 8601)
_STREAMLIT_OPTIONS: dict[str, Any] = {
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "global.disableWidgetStateDuplicationWarning": True,  # views/memory.py restores widgets that have a default.
    "runner.fastReruns": False,  # Otherwise a rerun overlaps the one that it interrupts, and both write the state.
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,  # With a few runs loaded, a full collection takes longer than the rerun itself.
    "server.fileWatcherType": "none",
    "server.headless": True,
    # This also stops a reconnecting browser from resuming a session that has another role.
    "server.trustedUserHeaders": {access.MANAGER_HEADER: access.MANAGER_KEY},
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#2F8FC7",
}
if Version(st.__version__) >= Version("1.67"):  # Earlier releases have no such API, and warn about the option.
    _STREAMLIT_OPTIONS["server.enableAgentApi"] = False  # It would open sessions with no websocket to set the role.
_LOCAL_OPTIONS: dict[str, Any] = {
    "server.allowedHosts": ["localhost", LOOPBACK],  # Against DNS rebinding.
    "server.maxUploadSize": MAX_OWNER_UPLOAD_MB,
}
_SHARED_OPTIONS: dict[str, Any] = {
    "client.showErrorDetails": "none",
    "server.maxUploadSize": hosting.MAX_UPLOAD_MB,
}


def serve(host: str | None, port: int | None, *, open_browser: bool) -> None:
    """Print the workbench's link, and serve until interrupted. Any `host` makes it a shared server."""
    listener = _listen(LOOPBACK if host is None else host, port)
    port = listener.getsockname()[1]
    private_files.protect_data_folder()
    options = _STREAMLIT_OPTIONS | (_LOCAL_OPTIONS if host is None else _SHARED_OPTIONS)
    load_config_options(options | {"server.address": host or LOOPBACK, "server.port": port})

    if host is None:
        token = private_files.owner_token()
        app = middleware.guard_local_server(middleware.without_compression(_build_app()), token)
        own_link = _link(LOOPBACK, port, token)
        terminal.say(f"Lanework is at {own_link} (Ctrl-C stops it)")
        terminal.say("Anyone with this link can run Python as you, so keep it to yourself.")
    else:
        class_token, lecturer_token = _shared_server_tokens()
        os.environ[privacy.HOSTED_VARIABLE] = "1"
        app = middleware.guard_shared_server(_build_app(), class_token, lecturer_token)
        own_link = _link(host, port, lecturer_token)
        terminal.say(f"Lanework is at {_link(host, port, class_token)} (Ctrl-C stops it)")
        terminal.say(f"The lecturer's link, which can cancel and delete any run, is {own_link} (keep it to yourself)")

    streamlit_patches.apply()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.Thread(target=_import_pages, daemon=True).start()
    if open_browser:
        threading.Thread(target=_open_browser, args=(own_link, port), daemon=True).start()
    config = uvicorn.Config(app, log_level="warning", ws_per_message_deflate=False, timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run(sockets=[listener])


def _build_app() -> ASGIApp:
    """Return the pages and their routes, with no access control yet."""
    routes = [
        Route("/lanework/plotly.js", _plotly),
        Route("/lanework/widgets.js", _widgets),
        Route("/lanework/puzzle", puzzle_answer),
        Route(DOWNLOAD_ROUTE + "{token}", send_download),
    ]
    script = Path(__file__).parents[1] / "views" / "app.py"
    app: ASGIApp = st.App(script, routes=routes, on_script_error=_hide_traceback_from_guests)
    # The editor's style sheet fetches a font from Google. That would report the visit, and hang with no network.
    policy = "style-src 'self' 'unsafe-inline'"
    app = middleware.with_response_header(app, "content-security-policy", policy, path_prefix="/component/")
    return middleware.with_visitor_cookie(app)


def _hide_traceback_from_guests(error: Exception) -> bool:
    """Show a guest a plain message, since a traceback has the owner's paths. Return whether that was done."""
    if visitor().is_guest:
        st.error("This page failed. The details are in the server's terminal.")
    return visitor().is_guest


def _shared_server_tokens() -> tuple[str, str]:
    """Return the class's token and the lecturer's, from the environment or else at random."""
    class_token = os.environ.get(access.TOKEN_VARIABLE) or secrets.token_urlsafe(16)
    lecturer_token = os.environ.get(access.LECTURER_VARIABLE) or secrets.token_urlsafe(16)
    if class_token == lecturer_token:
        raise InputError(f"{access.LECTURER_VARIABLE} must differ from {access.TOKEN_VARIABLE}.")
    return class_token, lecturer_token


def _link(host: str, port: int, token: str) -> str:
    if host in ("", "0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/?{urlencode({'token': token})}"


def _open_browser(link: str, port: int) -> None:
    try:
        page = private_files.write_redirect_page(link, port)
    except OSError as error:
        terminal.say(f"Cannot open a browser: {error.strerror}. Open the link above yourself.")
    else:
        webbrowser.open(page.resolve().as_uri())


def _listen(host: str, port: int | None) -> socket.socket:
    """Return a socket that listens on `port`, or on the first free one of `_PORTS`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in [port] if port else _PORTS:
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if port or error.errno != errno.EADDRINUSE:
                cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
                raise InputError(f"Cannot listen on {host}, port {candidate}: {cause}.") from error
    raise InputError(f"Ports {_PORTS[0]} to {_PORTS[-1]} are all in use. Choose one with --port.")


def _import_pages() -> None:
    """Import the pages while the browser is still loading Streamlit's own scripts."""
    import_module("lanework.workbench.views.frame")


def _plotly(request: Request) -> Response:
    return _script(request, web.plotly_script())


def _widgets(request: Request) -> Response:
    return _script(request, web.widgets_script().encode())


def _script(request: Request, content: bytes) -> Response:
    """Serve a script with an ETag. Plotly is 5 MB, which a whole class would otherwise fetch at each reload."""
    headers = {"etag": f'"{zlib.crc32(content):x}"', "cache-control": "no-cache"}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type="text/javascript")
