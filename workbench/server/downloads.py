"""The route that serves the pages' downloads. A file is written when it is requested, and not with its page."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote
from weakref import WeakValueDictionary

import streamlit as st
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ..privacy import is_hosted
from .access import MANAGER_HEADER, SIGN_IN_HEADER, Visitor
from .roster import roster
from .session import visitor

DOWNLOAD_ROUTE = "/lanework/download/"


@dataclass(frozen=True)
class Download:
    token: str
    write: Callable[[], bytes | str]
    file_name: str
    mime: str
    made_for: Visitor


# The tab that shows a download holds the only strong reference, so a link works for as long as its session lasts.
_downloads: WeakValueDictionary[str, Download] = WeakValueDictionary()


def offer(key: str, write: Callable[[], bytes | str], file_name: str, mime: str) -> str:
    """Return the relative URL of a download. It replaces the one that this tab last offered under `key`."""
    offered: dict[str, Download] = st.session_state.setdefault("downloads", {})
    # The URL stays the same, so that a click during a rerun finds a file.
    token = offered[key].token if key in offered else secrets.token_urlsafe(24)
    download = Download(token, write, file_name, mime, made_for=visitor())
    _downloads[token] = download
    offered[key] = download
    return DOWNLOAD_ROUTE.removeprefix("/") + token


def send_download(request: Request) -> Response:
    download = _downloads.get(request.path_params["token"])
    if download is None:
        return PlainTextResponse("This download has expired. Reload the page that offered it.", 404)
    if not _may_fetch(request, download):
        return PlainTextResponse("This download was made for someone else.", 403)
    headers = {
        "content-disposition": f"attachment; filename*=utf-8''{quote(download.file_name, safe='')}",
        "cache-control": "no-store",
    }
    return Response(download.write(), headers=headers, media_type=download.mime)


def _may_fetch(request: Request, download: Download) -> bool:
    """Return whether the download was made for the requester. The owner and the lecturer may fetch anyone's."""
    if request.headers.get(MANAGER_HEADER) == "yes":
        return True
    if is_hosted():
        return roster().visitor_of(request.headers.get(SIGN_IN_HEADER, "")) == download.made_for
    return not download.made_for.manages_all  # A guest's browser may keep no cookie, so the link is the only proof.
