"""Tokens, cookies and origins, and the files that keep the owner's token and runs from other accounts."""

import http.client
import os
import socket
import stat
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from lanework.workbench.bench.pages import running_server
from lanework.workbench.server import middleware, private_files, serve
from lanework.workbench.server.access import MANAGER_HEADER, identify
from lanework.workbench.server.client_account import client_uid

TOKEN = "0123456789abcdef"
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


def open_stream(url, **headers):
    return connect(
        f"ws://{urlsplit(url).netloc}/_stcore/stream", additional_headers=headers, proxy=None, open_timeout=30
    )


def test_the_local_server_listens_on_loopback_and_refuses_other_origins():
    with running_server({}) as url:
        assert get(url, "/").status == 200
        assert get(url, "/", Origin="http://127.0.0.1:1").status == 403
        etag = get(url, "/lanework/widgets.js").getheader("ETag")
        assert [get(url, "/lanework/widgets.js", **{"If-None-Match": tag}).status for tag in (etag, "old")] == [
            304,
            200,
        ]
        for origin in ("http://127.0.0.1:1", "http://localhost", "null"):
            with pytest.raises(InvalidStatus), open_stream(url, Origin=origin):
                pass
        with open_stream(url, Origin=f"http://{urlsplit(url).netloc}") as stream:
            assert stream.response.status_code == 101
        sockets = [sock for child in psutil.Process().children() for sock in child.net_connections()]
        assert {sock.laddr.ip for sock in sockets if sock.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_with_host_everything_needs_the_token():
    with running_server({"LANEWORK_TOKEN": "sesame"}, "--host", "127.0.0.1") as url:
        assert url.endswith("?token=sesame")
        for path in ("/", "/runs", "/?token=wrong", "/lanework/widgets.js", "/_stcore/health"):
            assert get(url, path, Cookie="lanework_token=no").status == 401
        with pytest.raises(InvalidStatus), open_stream(url):
            pass
        welcome = get(url, "/learn?large=True&token=sesame")
        assert welcome.status == 303 and welcome.getheader("Location").endswith("/learn?large=True")
        cookie = welcome.getheader("Set-Cookie").split(";")[0]
        assert get(url, "/", Cookie=cookie).status == 200
        with open_stream(url, Cookie=cookie) as stream:
            assert stream.response.status_code == 101
        with running_server({}, "--host", "127.0.0.1") as other:
            other_cookie = get(other, "/?" + urlsplit(other).query).getheader("Set-Cookie").split(";")[0]
            assert other_cookie.split("=")[0] != cookie.split("=")[0] and get(other, "/", Cookie=cookie).status == 401


@pytest.fixture
def client():
    """A client of the local server's guard, in front of an app that answers with the role that it was told."""

    async def report_role(scope, receive, send):
        roles = [value.decode() for name, value in scope["headers"] if name == MANAGER_HEADER.encode()]
        await PlainTextResponse(",".join(roles))(scope, receive, send)

    return TestClient(middleware.guard_local_server(report_role, TOKEN), base_url="http://127.0.0.1")


def test_only_the_token_makes_a_client_the_owner(client):
    client.get("/?token=wrong")
    assert client.get("/_stcore/stream", headers={MANAGER_HEADER: "yes"}).text == "no"
    assert [client.get(path).status_code for path in ("/media/a.html", "/_stcore/metrics")] == [403, 403]
    response = client.get(f"/runs?a=1&token={TOKEN}", follow_redirects=False)
    assert response.headers["location"].endswith("/runs?a=1")
    assert TOKEN not in response.headers["set-cookie"] and "Max-Age" in response.headers["set-cookie"]
    assert [client.get(path).text for path in ("/_stcore/stream", "/media/a.html")] == ["yes", "yes"]


def test_the_owners_cookie_is_useless_to_another_account(client, monkeypatch):
    """A browser sends its cookies to every port, so another account's server may see them."""
    monkeypatch.setattr(middleware, "client_uid", lambda scope: 1000)
    client.get(f"/?token={TOKEN}")
    assert client.get("/_stcore/stream").text == "yes"
    monkeypatch.setattr(middleware, "client_uid", lambda scope: 1001)
    assert client.get("/_stcore/stream").text == "no"
    assert identify("cookie", manages_all=False).id != identify("cookie", manages_all=True).id


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a socket's owner")
def test_a_connections_account_is_found():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as connection:
        assert client_uid({"client": connection.getsockname(), "server": server.getsockname()}) == os.getuid()
        assert client_uid({"client": ("127.0.0.1", 1), "server": server.getsockname()}) is None


@needs_modes
def test_the_token_and_the_runs_are_private_and_an_exposed_token_is_replaced(home):
    (home / "runs").mkdir(0o755, parents=True)
    private_files.protect_data_folder()
    token = private_files.owner_token()
    assert private_files.owner_token() == token
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in home.iterdir()} == {0o700}
    assert stat.S_IMODE(private_files.token_path().stat().st_mode) == 0o600
    private_files.token_path().chmod(0o644)
    assert private_files.owner_token() != token


@needs_modes
def test_the_browser_is_started_without_the_token_in_its_arguments(home, monkeypatch):
    opened = []
    monkeypatch.setattr(serve.webbrowser, "open", opened.append)
    private_files.protect_data_folder()
    serve._open_browser(f"http://127.0.0.1:8501/?token={TOKEN}", 8501)
    (page,) = home.glob("access/*.html")
    assert opened == [page.resolve().as_uri()]
    assert TOKEN in page.read_text() and stat.S_IMODE(page.stat().st_mode) == 0o600
