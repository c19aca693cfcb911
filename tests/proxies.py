"""A real nginx and a real Jupyter server with jupyter-server-proxy, both on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.waiting import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _serving(command, port, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield process
        finally:
            process.terminate()


@contextmanager
def running_nginx(folder, locations, *, tls=False, port=None):
    """Serve nginx's `locations`, with everything else at its default, and yield the port."""
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not nginx and not os.environ.get("CI"):
        pytest.skip("needs nginx")
    port = port or free_port()
    folder = folder / f"nginx-{port}"
    folder.mkdir()
    listen = f"listen 127.0.0.1:{port};"
    if tls:
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out crt"
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
        listen = f"listen 127.0.0.1:{port} ssl; ssl_certificate crt; ssl_certificate_key key;"
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {temporary} server {{ {listen} {locations} }} }}"
    )
    with _serving([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port):
        yield port


@contextmanager
def running_jupyter(folder, base_url, token):
    """Serve Jupyter under `base_url`, as JupyterHub does for each user. Yield its port and its process id."""
    port = free_port()
    flags = {"ip": "127.0.0.1", "port": port, "port_retries": 0, "base_url": base_url, "root_dir": folder}
    flags |= {"allow_root": True, "allow_remote_access": True, "log_level": "ERROR", "terminals_enabled": False}
    command = [
        sys.executable,
        "-m",
        "jupyter_server",
        *(f"--ServerApp.{name}={value}" for name, value in flags.items()),
    ]
    folders = {f"JUPYTER_{kind}_DIR": str(folder / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with _serving(command, port, env=os.environ | folders | {"JUPYTER_TOKEN": token}) as process:
        yield port, process.pid
