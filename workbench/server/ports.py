"""Choose the server's port."""

import errno
import socket

from lanework.engine.errors import InputError

LOOPBACK = "127.0.0.1"
_PORTS = range(8501, 8601)


def listen(host: str, port: int | None, *, preferred: int | None = None) -> socket.socket:
    """Return a socket that listens on `port`, or else on the first free one of `preferred` and `_PORTS`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in [port] if port else filter(None, (preferred, *_PORTS)):
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if port or error.errno != errno.EADDRINUSE:
                cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
                raise InputError(f"Cannot listen on {host}, port {candidate}: {cause}.") from error
    raise InputError(f"Ports {_PORTS[0]} to {_PORTS[-1]} are all in use. Choose one with --port.")
