"""Make a page that cannot connect say why. Streamlit's own stays blank.

Each page gets the script connection_check.js. If Streamlit has not connected after a few seconds, the script tries
`CHECK_ROUTE` by HTTP and by WebSocket, and shows the refusal that it meets.
"""

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from ..present import web

CHECK_ROUTE = "/lanework/connection"


def answer_http_check(request: Request) -> Response:
    return Response(status_code=204)


async def answer_websocket_check(websocket: WebSocket) -> None:
    await websocket.accept()
    await websocket.send_text("connected")
    await websocket.close()


def is_page_path(path: str) -> bool:
    """Return whether a path has one segment, as every page's has."""
    return path.count("/") == 1


def with_connection_check(app: ASGIApp) -> ASGIApp:
    """Append the script to Streamlit's HTML page."""
    script = f"<script>(() => {{{web.read('connection_check.js')}}})()</script>".encode()

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "GET" or not is_page_path(scope["path"]):
            return await app(scope, receive, send)
        request_headers = MutableHeaders(scope=scope)
        for name in ("accept-encoding", "if-none-match", "if-modified-since"):  # To get the whole page, as text.
            del request_headers[name]
        is_html = False

        async def send_with_script(message: Message) -> None:
            nonlocal is_html
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_html = message["status"] == 200 and headers.get("content-type", "").startswith("text/html")
                if is_html:
                    del headers["content-length"]
            elif is_html and not message.get("more_body"):
                message = {**message, "body": message.get("body", b"") + script}
            await send(message)

        await app(scope, receive, send_with_script)

    return serve
