"""The workbench in Chromium, behind nginx, jupyter-server-proxy and a stand-in for Colab."""

import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import IPython.display
import pytest

from lanework.workbench import launch
from lanework.workbench.bench.pages import chromium_path, running_server
from lanework.workbench.server import launcher
from tests.browsing import downloaded, editor_of, expect, join_class, open_page, press, upload
from tests.proxies import free_port, is_listening, running_jupyter, running_nginx
from tests.waiting import until
from tests.workbench.views.conftest import FLAGS

pytestmark = pytest.mark.browser

GUIDE = (Path(__file__).parents[3] / "docs" / "remote.md").read_text(encoding="utf-8")
NETWORK = b'input: "data" input_shape { dim: 1 dim: 8 } layer { name: "far" type: "ReLU" bottom: "data" top: "far" }'


@pytest.fixture(scope="module")
def browser(chromium):
    """A browser in which every name under .test is this machine, and which blocks third-party cookies."""
    flags = [flag.replace("=MAP *", "=MAP *.test 127.0.0.1, MAP *") for flag in FLAGS]
    flags += ["--ignore-certificate-errors", "--test-third-party-cookie-phaseout"]
    executable = shutil.which("chromium-headless-shell") or chromium_path()
    with chromium.launch(executable_path=executable, args=flags) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1440, "height": 1000}, reduced_motion="reduce") as context:
        context.set_default_timeout(90_000)
        yield context.new_page()


@pytest.fixture
def cell_output(home, monkeypatch):
    """What `launch` displays in a notebook's cell."""
    shown = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(IPython, "get_ipython", object)
    monkeypatch.setattr(IPython.display, "display", lambda bundle, raw: shown.append(bundle["text/html"]))
    yield shown
    if launcher._launched:
        launcher._launched.stop()
        launcher._launched = None


def guides_location(port, path="/lanework/"):
    block = re.search(r"```nginx\n(.*?)```", GUIDE, re.DOTALL)[1]
    return block.replace("8501", str(port)).replace("/lanework/", path)


def use_the_workbench(page, frame, base, tmp_path):
    """From the puzzles, use the quick route, a download, another page, the editor and an upload."""
    with page.expect_response(f"{base}lanework/puzzle?*") as answer:
        frame.locator(".lw-chip").first.press("ArrowDown")
    assert answer.value.ok
    press(frame, "Copy link")
    expect(frame.get_by_label("The link to this plan")).to_have_value(re.compile(f"^{base}schedule-it-yourself"))
    script = downloaded(page, tmp_path, frame.get_by_role("link", name="Export as PyTorch"))
    assert script.name == "fork_and_join.py" and "planned_step" in script.read_text()
    open_page(frame, "Measure", "Open a network")
    expect(editor_of(frame)).to_be_visible()
    upload(frame, tmp_path / "net.prototxt", NETWORK)
    expect(frame.locator(".lw-node[data-module=far]")).to_be_visible()
    assert frame.url.startswith(f"{base}caffe")
    links = frame.locator("a[href]").evaluate_all("(all) => all.map((link) => link.href)")
    assert [link for link in links if not link.startswith(base)] == []


def test_a_class_works_behind_the_guides_nginx_with_tls_and_a_prefix(page, home, forking, tmp_path):
    port, proxy_port = free_port(), free_port()
    base = f"https://gpu.test:{proxy_port}/lanework/"
    with (
        running_nginx(tmp_path, guides_location(port), tls=True, port=proxy_port),
        running_server(forking, "--host", "127.0.0.1", "--public-url", base, port=port) as link,
    ):
        assert link.startswith(f"{base}?token=")
        assert page.goto(base).status == 401
        private_link = join_class(page, link.replace("?", "schedule-it-yourself?"), "Ada")
        assert private_link.startswith(f"{base}?token=")
        use_the_workbench(page, page, base, tmp_path)
        cookies = [cookie for cookie in page.context.cookies() if cookie["name"].startswith("lanework")]
        assert {(cookie["path"], cookie["secure"]) for cookie in cookies} == {("/lanework", True)}


def test_launch_works_under_jupyter_and_a_wrong_proxy_is_explained(page, cell_output, monkeypatch, tmp_path):
    with running_jupyter(tmp_path, "/user/ada/", "jupyters-own") as (jupyter_port, jupyter_pid):
        monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/ada/")
        workbench = launch(port=free_port())
        assert launch() is workbench and f'href="{workbench.url}"' in cell_output[0]
        hub = f"http://hub.test:{jupyter_port}"
        base = f"{hub}/user/ada/proxy/{workbench.port}/"
        assert (hub + workbench.url).startswith(f"{base}?token=")
        page.goto(f"{hub}/user/ada/api/me?token=jupyters-own")
        assert page.goto(base).status == 403
        page.goto(hub + workbench.url.replace("?", "schedule-it-yourself/?"))
        use_the_workbench(page, page, base, tmp_path)

        monkeypatch.delenv("JUPYTERHUB_SERVICE_PREFIX")  # Now it is a plain Jupyter server.
        monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))
        monkeypatch.setenv("JPY_PARENT_PID", str(jupyter_pid))
        assert launcher.jupyter_proxy_url(workbench.port) == urlsplit(base).path
        page.goto("about:blank")

    bare = f"location / {{ proxy_pass http://127.0.0.1:{workbench.port}; }}"
    with running_nginx(tmp_path, bare) as port:
        page.goto(f"http://gpu.test:{port}/?token={workbench.options.token}")
        advice = f"--public-url http://gpu.test:{port}/"
        expect(page.get_by_role("alert")).to_contain_text(advice)
    assert workbench.log.read_text().count(advice) == 1

    workbench.process.stdin.close()  # As when the kernel dies.
    workbench.process.stdin = None
    until(lambda: not is_listening(workbench.port))


def test_launch_works_in_an_iframe_behind_a_stand_in_for_colab(page, cell_output, monkeypatch, tmp_path):
    """Colab's proxy gives each port a host of its own, and replaces Host with the runtime's internal name."""
    port, proxy_port = free_port(), free_port()
    origin = f"https://{port}-runtime.test:{proxy_port}"
    paths = []
    output = SimpleNamespace(
        eval_js={f"google.colab.kernel.proxyPort({port})": origin}.get,
        serve_kernel_port_as_iframe=lambda port, path, height: paths.append(path),
    )
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(output=output))
    monkeypatch.setattr(launcher, "_COLAB_SITES", (f"https://notebook.test:{proxy_port}",))
    launch(port=port)
    source = origin + paths[0].replace("?", "schedule-it-yourself?")
    locations = guides_location(port, "/").replace("}", "proxy_set_header Host runtime.internal:8007; }")
    iframe = f"<iframe name=app width=1400 height=950 src={source}></iframe>"
    locations += f'location = /notebook {{ default_type text/html; return 200 "{iframe}"; }}'
    with running_nginx(tmp_path, locations, tls=True, port=proxy_port):
        page.goto(f"https://elsewhere.test:{proxy_port}/notebook")
        assert not page.frames[1].url.startswith(origin)  # No other site may frame it.
        page.goto(f"https://notebook.test:{proxy_port}/notebook")
        use_the_workbench(page, page.frame("app"), f"{origin}/", tmp_path)
