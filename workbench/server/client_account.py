"""Find which account on this machine opened a connection to the loopback server."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from starlette.types import Scope

_TCP_TABLE = Path("/proc/net/tcp")
_UID_COLUMN = 7
_READ_ATTEMPTS = 3  # The kernel can skip a row when other sockets close during the read.


def client_uid(scope: Scope) -> int | None:
    """Return the user id that owns the client's end of the connection, or None where the system does not tell.

    Only Linux tells. Through an SSH tunnel, this is the account that logged in.
    """
    if not scope.get("client") or not scope.get("server"):
        return None
    with suppress(OSError):
        endpoints = [_as_in_table(*scope["client"]), _as_in_table(*scope["server"])]
        for _ in range(_READ_ATTEMPTS):
            for row in _TCP_TABLE.read_text().splitlines():
                columns = row.split()
                # A closed socket has inode 0, in the second column after the user id, and is listed as root's.
                if columns[1:3] == endpoints and columns[_UID_COLUMN + 2] != "0":
                    return int(columns[_UID_COLUMN])
    return None


def _as_in_table(host: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
