"""What changes with `--host`: an access token, and limits on what a visitor may run."""

import hmac
import math
import os
import re
from collections.abc import Sequence
from urllib.parse import urlencode

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lanework.engine.errors import InputError
from lanework.engine.runs.outside_files import MAX_UNPACKED_BYTES
from lanework.engine.spec.settings import Settings
from lanework.engine.spec.sweeps import values_of
from lanework.engine.workloads.caffe.net import Net
from lanework.sample_nets import is_sample

from ..jobs.job import Limits

TOKEN_VARIABLE, HOSTED_VARIABLE = "LANEWORK_TOKEN", "_LANEWORK_HOSTED"
LIMITS = Limits(seconds=300, memory_mib=8192)
MOST_STEPS = 1000
MOST_BATCH = 512
MOST_BATCH_VALUES = 64 * 3 * 224 * 224
MOST_PARAMETERS = 200_000_000
MOST_UNPACKED_BYTES = 256 * 2**20
MOST_JOBS = 20
VISITORS_DATA = ("digits", "synthetic")
_COOKIE = "lanework_token"


def is_hosted() -> bool:
    return HOSTED_VARIABLE in os.environ


def check_visitors_settings(settings: Settings) -> None:
    """Visitors choose among names; nothing that they type is used as a path."""
    source, _, name = settings.network.partition(":")
    if not (is_sample(settings.network) or (source in ("torchvision", "timm") and name.isidentifier())):
        raise InputError("This shared server runs samples, torchvision:NAME and timm:NAME, and opens no files.")
    _check_size(settings, settings.input_shape or ())


def check_visitors_caffe(settings: Settings, net: Net, stages: Sequence[str]) -> None:
    """The network is named `PATH:STAGE,…`. The server chose PATH, and a stage such as `../x` must not change it."""
    if net.parameter_count > MOST_PARAMETERS:
        raise InputError(f"This shared server allows {MOST_PARAMETERS:,} parameters at most.")
    if not all(re.fullmatch(r"[\w-]+", stage) for stage in stages):
        raise InputError("On this shared server, a stage's name may have only letters, digits, - and _.")
    _check_size(settings, net.shapes[0][1:])


def unpacked_limit() -> int:
    return MOST_UNPACKED_BYTES if is_hosted() else MAX_UNPACKED_BYTES


def _check_size(settings: Settings, input_shape: tuple[int, ...]) -> None:
    if settings.data not in (None, *VISITORS_DATA):
        raise InputError(f"This shared server offers {' and '.join(VISITORS_DATA)} data, and opens no files.")
    batch = max([settings.batch, *(values_of(settings, "batch") if "batch" in settings.over else ())])
    if settings.steps > MOST_STEPS or batch > MOST_BATCH:
        raise InputError(f"This shared server allows {MOST_STEPS:,} steps and a batch of {MOST_BATCH} at most.")
    if batch * math.prod(input_shape) > MOST_BATCH_VALUES:
        raise InputError(f"This shared server allows {MOST_BATCH_VALUES:,} input values in a batch at most.")


class TokenGate:
    """Lets a request through only with the token: first in the link, from then on in a cookie."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        response: Response
        if scope["type"] == "http" and self._is_token(connection.query_params.get("token")):
            rest = urlencode([item for item in connection.query_params.multi_items() if item[0] != "token"])
            response = RedirectResponse(str(connection.url.replace(query=rest)), status_code=303)
            response.set_cookie(_COOKIE, self._token, httponly=True, samesite="lax")
        elif self._is_token(connection.cookies.get(_COOKIE)):
            return await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        else:
            response = PlainTextResponse("This Lanework needs its access token. Ask its host for the link.", 401)
        await response(scope, receive, send)

    def _is_token(self, text: str | None) -> bool:
        return text is not None and hmac.compare_digest(text.encode(), self._token.encode())
