"""The address at which browsers reach the server. Behind a proxy, it is not the one that the server listens on."""

import socket
from dataclasses import dataclass
from urllib.parse import unquote, urlencode, urlsplit

import streamlit as st
from pydantic import HttpUrl, ValidationError
from starlette.requests import HTTPConnection
from streamlit.runtime.scriptrunner import get_script_run_ctx

from lanework.engine.errors import InputError

from .ports import LOOPBACK

_LOOPBACK_NAMES = ("localhost", LOOPBACK, "::1")
# Under one of these prefixes, a path with the prefix could not be told from a path without it.
_STREAMLIT_FOLDERS = ("/_stcore/", "/component/", "/media/", "/static/")
_PAGES = (
    "caffe", "class", "learn", "network", "profile-a-script", "resources", "runs", "schedule-it-yourself", "sweeps",
    "traces", "what-if",
)  # fmt: skip


@dataclass(frozen=True)
class PublicUrl:
    """The value of `--public-url`, spelled as a browser spells it."""

    origin: str  # Such as "https://gpu.example.org".
    path: str  # Starts and ends with a slash, and is percent-encoded.

    @classmethod
    def parse(cls, text: str) -> "PublicUrl":
        try:
            url = urlsplit(str(HttpUrl(text)))
        except ValidationError as error:
            raise InputError(
                f"Bad --public-url {text!r}: expected an address such as https://gpu.example.org/lanework/."
            ) from error
        if url.query or url.fragment or "@" in url.netloc:
            raise InputError("--public-url takes a host and a path only. Leave out any ?token=, # or password.")
        path = url.path.rstrip("/") + "/"
        if path.startswith(_STREAMLIT_FOLDERS) or path.strip("/") in _PAGES:
            raise InputError(
                f"Bad --public-url: Lanework uses the path {path} itself. Give the proxy another, such as /lanework/."
            )
        return cls(f"{url.scheme}://{url.netloc}", path)

    @property
    def prefix(self) -> str:
        """The path as it stands at the start of an ASGI scope's path: decoded, and with no slash at its end."""
        return unquote(self.path).removesuffix("/")

    def __str__(self) -> str:
        return self.origin + self.path


@dataclass
class _ServerAddress:
    direct_url: str = f"http://{LOOPBACK}:8501/"
    public_url: PublicUrl | None = None


_address = _ServerAddress()


def set_address(host: str, port: int, public_url: PublicUrl | None) -> None:
    """Record where this process's server is, for `public_link`."""
    if host in ("", "0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    _address.direct_url = f"http://{host}:{port}/"
    _address.public_url = public_url


def public_link(page: str = "", **query: str) -> str:
    """Return a whole link to a page, such as "runs", that works in another browser."""
    link = _base_url() + page
    return f"{link}?{urlencode(query)}" if query else link


def browser_host(connection: HTTPConnection) -> str:
    """Return the host and port in the browser's address bar, as far as the request tells."""
    hosts = connection.headers.get("x-forwarded-host") or connection.headers.get("host", "")
    return hosts.partition(",")[0].strip().lower()  # Each proxy in a chain appends a host.


def is_loopback(host: str) -> bool:
    """Return whether a host, with or without a port, names the machine that it is used on."""
    return host_name(host) in _LOOPBACK_NAMES


def host_name(host: str) -> str:
    """Return a Host header's value without its port."""
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


def _base_url() -> str:
    """Return `--public-url`, or else the address that the current visitor came by, or else the server's own."""
    if _address.public_url:
        return str(_address.public_url)
    page_url = st.context.url if get_script_run_ctx(suppress_warning=True) else None
    if not page_url:
        return _address.direct_url
    # A lecturer who sits at the server, or uses an SSH tunnel, has an address that the class cannot reach.
    if is_loopback(urlsplit(page_url).netloc) and not is_loopback(urlsplit(_address.direct_url).netloc):
        return _address.direct_url
    return page_url.removesuffix(st.session_state.get("page path", "")).rstrip("/") + "/"
