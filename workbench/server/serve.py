"""Start the web server: on loopback by default, or for a whole class with `--host`."""

import gzip
import os
import sys
import threading
import webbrowser
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import streamlit as st
import uvicorn
from packaging.version import Version
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp
from streamlit.web.bootstrap import load_config_options

from lanework.engine.errors import InputError

from .. import privacy
from ..present import terminal, web
from . import access, class_settings, hosting, middleware, private_files, streamlit_patches
from .address import PublicUrl, public_link, set_address
from .class_guard import guard_shared_server
from .connection_check import CHECK_ROUTE, answer_http_check, answer_websocket_check, with_connection_check
from .downloads import DOWNLOAD_ROUTE, send_download
from .job_board import board
from .jupyter import jupyter_proxy_url
from .ports import LOOPBACK, listen
from .proxy import ProxySettings, behind_proxy
from .puzzle_route import puzzle_answer
from .roster import roster
from .session import visitor
from .warm_up import warm_up

MAX_OWNER_UPLOAD_MB = 500
# While a page is being built, each 64 KiB of a script that the browser fetches waits this long for the GIL.
_SWITCH_INTERVAL_S = 0.001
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
    "server.trustedUserHeaders": {access.MANAGER_HEADER: access.MANAGER_KEY, access.SIGN_IN_HEADER: access.SIGN_IN_KEY},
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#2F8FC7",
}
if Version(st.__version__) >= Version("1.67"):  # Earlier releases have no such API, and warn about the option.
    _STREAMLIT_OPTIONS["server.enableAgentApi"] = False  # It would open sessions with no websocket to set the role.
_LOCAL_OPTIONS: dict[str, Any] = {"server.maxUploadSize": MAX_OWNER_UPLOAD_MB}
_SHARED_OPTIONS: dict[str, Any] = {
    "client.showErrorDetails": "none",
    "server.maxUploadSize": hosting.MAX_UPLOAD_MB,
}


def serve(
    host: str | None,
    port: int | None,
    public_url: str | None = None,
    *,
    open_browser: bool = False,
    new_links: bool = False,
    token: str | None = None,
    frame_ancestors: tuple[str, ...] = (),
) -> None:
    """Print the workbench's link, and serve until interrupted. Any `host` makes it a shared server.

    `token` takes the place of the owner's saved token. `frame_ancestors` lists the sites that may frame the pages.
    `new_links` replaces a shared server's saved tokens.
    """
    if new_links and host is None:
        raise InputError("--new-links replaces a class's links, so it needs --host.")
    proxy = ProxySettings(None if public_url is None else PublicUrl.parse(public_url), frame_ancestors)
    listener = listen(LOOPBACK, port) if host is None else listen(host, port, preferred=class_settings.current().port)
    port = listener.getsockname()[1]
    set_address(LOOPBACK if host is None else host, port, proxy.public_url)
    private_files.protect_data_folder()
    options = _STREAMLIT_OPTIONS | (_LOCAL_OPTIONS if host is None else _SHARED_OPTIONS)
    load_config_options(options | {"server.address": host or LOOPBACK, "server.port": port})

    if host is None:
        token = token or private_files.owner_token()
        app = middleware.without_compression(_build_app())
        app = middleware.guard_local_server(app, token, admits_guests=public_url is None)
        own_link = public_link(token=token)
        terminal.say(f"Lanework is at {own_link} (Ctrl-C stops it)")
        if public_url is None and (jupyter_url := jupyter_proxy_url(port)):
            terminal.say(f"Through Jupyter, it is at {jupyter_url}?token={token}")
        terminal.say("Anyone with this link can run Python as you, so keep it to yourself.")
    else:
        os.environ[privacy.HOSTED_VARIABLE] = "1"
        class_settings.change(port=port)
        if new_links:
            roster().replace_all_tokens()
        app = guard_shared_server(_build_app())
        own_link = public_link("class", token=roster().lecturer_token)
        terminal.say(f"Lanework is at {public_link(token=roster().class_token)} (Ctrl-C stops it)")
        terminal.say(f"The lecturer's link, which shows everyone's work, is {own_link} (keep it to yourself)")
        board()  # This resumes the runs that an earlier server left waiting.

    streamlit_patches.apply()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.Thread(target=warm_up, daemon=True).start()
    if open_browser:
        threading.Thread(target=_open_browser, args=(own_link, port), daemon=True).start()
    config = uvicorn.Config(
        behind_proxy(app, proxy, _ROUTES),
        log_level="warning",
        proxy_headers=False,  # X-Forwarded-For would replace the client's socket, by which its account is found.
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=2,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run(sockets=[listener])


def _build_app() -> ASGIApp:
    """Return the pages and their routes, with no access control yet."""
    script = Path(__file__).parents[1] / "views" / "app.py"
    app: ASGIApp = st.App(script, routes=_ROUTES, on_script_error=_hide_traceback_from_guests)
    app = with_connection_check(app)
    # The editor's style sheet fetches a font from Google. That would report the visit, and hang with no network.
    policy = "style-src 'self' 'unsafe-inline'"
    app = middleware.with_response_header(app, "content-security-policy", policy, path_prefix="/component/")
    return middleware.with_visitor_cookie(app)


def _hide_traceback_from_guests(error: Exception) -> bool:
    """Show a guest a plain message, since a traceback has the owner's paths. Return whether that was done."""
    is_guest = not privacy.is_hosted() and visitor().is_guest  # A shared server shows no one a traceback.
    if is_guest:
        st.error("This page failed. The details are in the server's terminal.")
    return is_guest


def _open_browser(link: str, port: int) -> None:
    try:
        page = private_files.write_redirect_page(link, port)
    except OSError as error:
        terminal.say(f"Cannot open a browser: {error.strerror}. Open the link above yourself.")
    else:
        webbrowser.open(page.resolve().as_uri())


def _plotly(request: Request) -> Response:
    return _script(request, web.plotly_script())


def _widgets(request: Request) -> Response:
    return _script(request, web.widgets_script().encode())


def _script(request: Request, content: bytes) -> Response:
    """Serve a script with an ETag. Plotly is 5 MB, which a whole class would otherwise fetch at each reload."""
    headers = {"etag": f'"{zlib.crc32(content):x}"', "cache-control": "no-cache"}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        content = _compressed(content)
        headers |= {"content-encoding": "gzip", "vary": "accept-encoding"}
    return Response(content, headers=headers, media_type="text/javascript")


@cache
def _compressed(script: bytes) -> bytes:
    """Compress a script once. Streamlit's middleware would do it again for each student."""
    return gzip.compress(script, compresslevel=6)


_ROUTES: list[Route | WebSocketRoute] = [
    Route("/lanework/plotly.js", _plotly),
    Route("/lanework/widgets.js", _widgets),
    Route("/lanework/puzzle", puzzle_answer),
    Route(DOWNLOAD_ROUTE + "{token}", send_download),
    Route(CHECK_ROUTE, answer_http_check, methods=["POST"]),
    WebSocketRoute(CHECK_ROUTE, answer_websocket_check),
]
