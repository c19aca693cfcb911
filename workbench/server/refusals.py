"""Refuse a request, and say why in the server's terminal too, because a browser often shows nothing."""

import logging
from functools import lru_cache

from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

_WEBSOCKET_POLICY_VIOLATION = 1008
_MAX_LOGGED_CHARACTERS = 600
_log = logging.getLogger(__name__)


async def refuse(scope: Scope, receive: Receive, send: Send, message: str, status: int) -> None:
    """Answer a request with `message`, or close a WebSocket before its handshake."""
    log_refusal(message)
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION})
    else:
        await PlainTextResponse(message, status)(scope, receive, send)


@lru_cache(maxsize=256)
def log_refusal(message: str) -> None:
    """Log a refusal, but only once: a page that cannot connect tries again every few seconds."""
    # A message may quote a header or a path, whose control characters must not reach the terminal.
    printable = "".join(character for character in message if character.isprintable())
    _log.warning("Refused a request. %s", printable[:_MAX_LOGGED_CHARACTERS])
