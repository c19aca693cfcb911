"""Find the address under which jupyter-server-proxy serves a port of this machine."""

import os
from importlib.util import find_spec
from urllib.parse import urljoin


def jupyter_proxy_url(port: int) -> str | None:
    """Return the port's address on the Jupyter server that this process runs in, if there is one with a proxy.

    Jupyter seldom knows its own host, so the address is usually a path alone.
    """
    if prefix := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
        # The proxy may be installed in another environment than the kernel's, so there is no telling if it is there.
        return urljoin(os.environ.get("JUPYTERHUB_PUBLIC_URL", ""), f"{prefix}proxy/{port}/")
    if "JPY_PARENT_PID" in os.environ and find_spec("jupyter_server_proxy"):
        from jupyter_server.serverapp import list_running_servers

        for server in list_running_servers():
            if str(server["pid"]) == os.environ["JPY_PARENT_PID"]:
                return f"{server['base_url']}proxy/{port}/"
    return None
