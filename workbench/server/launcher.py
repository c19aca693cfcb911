"""Start the workbench from a notebook, and show its link in the cell."""

import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from lanework.engine.errors import InputError, RunError

from . import notebook_server, private_files
from .jupyter import jupyter_proxy_url
from .ports import LOOPBACK, listen

# Colab shows a cell's output in an iframe of the last of these, inside one of the others.
_COLAB_SITES = ("https://colab.research.google.com", "https://colab.google.com", "https://*.googleusercontent.com")
_POLL_INTERVAL_S = 0.1


@dataclass
class LaunchedWorkbench:
    """A workbench that `launch` started. It stops with the notebook's kernel, if not before."""

    port: int
    log: Path  # What the server prints, such as the reason why it refused a request.
    url: str = field(repr=False)  # The owner's link. In Jupyter, it may be relative to Jupyter's own host.
    options: notebook_server.NotebookServerOptions = field(repr=False)
    process: subprocess.Popen[str] = field(repr=False)

    def stop(self) -> None:
        """Stop the server. Its link no longer works, and its runs stay saved."""
        self.process.terminate()
        self.process.communicate()


_launched: LaunchedWorkbench | None = None


def launch_workbench(port: int | None, public_url: str | None, height: int) -> LaunchedWorkbench:
    """Show the link of this process's workbench, after starting one if none runs with these options."""
    global _launched
    if port is not None and not (isinstance(port, int) and 0 < port < 2**16):
        raise InputError(f"Bad port {port!r}: expected a number from 1 to 65535.")
    if public_url is not None:
        from .address import PublicUrl  # It imports Streamlit, which takes a second.

        public_url = str(PublicUrl.parse(public_url))
    is_running = _launched is not None and _launched.process.poll() is None
    if _launched is None or not is_running:
        _launched = _start(port, public_url)
    elif port not in (None, _launched.port) or public_url not in (None, _launched.options.public_url):
        _launched.stop()
        _launched = _start(port or _launched.port, public_url)
    _show(_launched, height)
    return _launched


def _start(port: int | None, public_url: str | None) -> LaunchedWorkbench:
    with listen(LOOPBACK, port) as probe:
        port = int(probe.getsockname()[1])
    uses_colab = public_url is None and "google.colab" in sys.modules
    options = notebook_server.NotebookServerOptions(
        port=port,
        token=secrets.token_urlsafe(24),  # Not the saved token, because a notebook's output gets saved and shared.
        public_url=_colab_url(port) if uses_colab else public_url,
        frame_ancestors=_COLAB_SITES if uses_colab else (),
    )
    private_files.protect_data_folder()
    log = private_files.token_path().with_name(f"server-{port}.log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", notebook_server.__name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            start_new_session=True,  # Jupyter interrupts a cell by signalling the kernel's whole process group.
        )
    base_url = options.public_url or jupyter_proxy_url(port) or f"http://{LOOPBACK}:{port}/"
    workbench = LaunchedWorkbench(port, log, f"{base_url}?token={options.token}", options, process)
    print(options.model_dump_json(), file=process.stdin, flush=True)
    try:
        _wait_until_listening(workbench)
    except BaseException:
        workbench.stop()
        raise
    return workbench


def _colab_url(port: int) -> str:
    """Ask the notebook's page for the address at which Colab's proxy serves a port."""
    url = sys.modules["google.colab"].output.eval_js(f"google.colab.kernel.proxyPort({port})")
    if not isinstance(url, str):
        raise RunError("Colab gave no address for the workbench. Run the cell again, with the notebook open.")
    return url.rstrip("/") + "/"


def _wait_until_listening(workbench: LaunchedWorkbench) -> None:
    while workbench.process.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, workbench.port)):
            return
        time.sleep(_POLL_INTERVAL_S)
    raise RunError(f"The workbench did not start. {workbench.log.read_text(errors='replace').strip()}")


def _show(workbench: LaunchedWorkbench, height: int) -> None:
    text = f"Lanework is at {workbench.url}"
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print(text)
        return
    from IPython.display import display

    notes = ["Anyone with this link can run Python as you, until the kernel stops."]
    if workbench.options.public_url is None and jupyter_proxy_url(workbench.port):
        direct_link = f"http://{LOOPBACK}:{workbench.port}/?token={workbench.options.token}"
        notes.append(
            "It needs jupyter-server-proxy. If Jupyter answers 404, forward the port with <code>ssh -L</code> and "
            f'use <a href="{direct_link}" target="_blank">the direct link</a>.'
        )
    link = f'<a href="{escape(workbench.url)}" target="_blank" rel="noopener"><b>Open Lanework</b></a>'
    display({"text/html": f"<p>{link}</p><p>{' '.join(notes)}</p>", "text/plain": text}, raw=True)
    if workbench.options.frame_ancestors:
        # Colab supports only an iframe: in a tab of its own, its proxy may not know the visitor.
        sys.modules["google.colab"].output.serve_kernel_port_as_iframe(
            workbench.port, path=f"/?token={workbench.options.token}", height=str(height)
        )
