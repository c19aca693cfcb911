"""What the server makes of the requests that proxies and tunnels pass on."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from lanework.engine.errors import InputError
from lanework.engine.runs.folders import slug
from lanework.workbench import launch
from lanework.workbench.server import middleware, refusals, serve
from lanework.workbench.server.access import MANAGER_HEADER
from lanework.workbench.server.address import PublicUrl
from lanework.workbench.server.ports import listen
from lanework.workbench.server.proxy import ProxySettings, behind_proxy
from lanework.workbench.views import frame

TOKEN = "0123456789abcdef"


def client_for(public_url=None, host="127.0.0.1:8501"):
    """Return a client of a local server, whose app answers with the path and the role that it was told."""

    async def report(scope, receive, send):
        role = dict(scope["headers"]).get(MANAGER_HEADER.encode(), b"").decode()
        await PlainTextResponse(f"{scope['path']} {role}")(scope, receive, send)

    app = middleware.guard_local_server(report, TOKEN, admits_guests=public_url is None)
    settings = ProxySettings(public_url and PublicUrl.parse(public_url))
    return TestClient(behind_proxy(app, settings, serve._ROUTES), base_url=f"http://{host}", follow_redirects=False)


def sign_in(client, path="/"):
    response = client.get(f"{path}?token={TOKEN}")
    client.cookies.clear()
    client.headers["cookie"] = response.headers["set-cookie"].partition(";")[0]
    return response


@pytest.mark.parametrize(
    ("public_url", "host", "forwarded_host", "origin", "status"),
    [
        (None, "localhost:9000", None, "http://localhost:9000", 200),  # ssh -L 9000:…
        (None, "[::1]:9000", None, "http://[::1]:9000", 200),
        (None, "localhost:9000", None, "http://localhost:8501", 403),
        (None, "hub.test", None, "https://hub.test", 200),
        (None, "127.0.0.1:8501", "gpu.test:8443, inner.test", "https://gpu.test:8443", 200),
        (None, "127.0.0.1:8501", "gpu.test", "https://other.test", 403),
        (None, "127.0.0.1:8501", None, "https://gpu.test", 403),
        (None, "gpu.test", None, "http://gpu.test:8080", 403),  # nginx's $host has no port.
        ("http://gpu.test:8080", "gpu.test", None, "http://gpu.test:8080", 200),
        ("HTTPS://GPU.test:443/lab", "127.0.0.1:8501", None, "https://gpu.test", 200),
        ("https://bücher.test/", "127.0.0.1:8501", None, "https://xn--bcher-kva.test", 200),
        ("https://gpu.test/lab/", "127.0.0.1:8501", None, "http://gpu.test", 403),
        ("https://gpu.test/lab/", "127.0.0.1:8501", None, "https://gpu.test:8443", 403),
        ("https://gpu.test/lab/", "127.0.0.1:8501", None, "null", 403),
    ],
)
def test_only_the_workbenchs_own_origin_is_served(public_url, host, forwarded_host, origin, status):
    client = client_for(public_url)
    client.headers.update({"host": host} | ({"x-forwarded-host": forwarded_host} if forwarded_host else {}))
    sign_in(client)
    assert client.get("/_stcore/stream", headers={"origin": origin}).status_code == status


@pytest.mark.parametrize(
    ("public_url", "headers"),
    [
        ("https://gpu.test/", {}),
        (None, {"host": "gpu.test"}),
        (None, {"x-forwarded-host": "gpu.test"}),
        (None, {"host": "gpu.test", "x-forwarded-host": "localhost"}),
    ],
)
def test_there_are_no_guests_behind_a_proxy(public_url, headers):
    client = client_for(public_url)
    assert [client.get(path, headers=headers).status_code for path in ("/", "/_stcore/stream")] == [403, 403]


@pytest.mark.parametrize("prefix", ["/lanework", "/user/ada@uni/proxy/absolute/8501", "/my lab"])
def test_a_prefix_may_be_kept_or_stripped(prefix):
    client = client_for(f"https://gpu.test{prefix}")
    for kept in (prefix, ""):
        response = sign_in(client, f"{kept}/runs")
        assert response.headers["location"] == "./runs"
        assert "Secure" in response.headers["set-cookie"] and "Path" not in response.headers["set-cookie"]
        for path in ("/", "/runs", "/static/js/a.js", "/lanework/puzzle", "/lanework/download/a"):
            assert client.get(kept + path).text == f"{path} yes"
        assert client.get(f"{kept}/runs/?a=1").headers["location"] == "../runs?a=1"
    redirect = client.get(f"{prefix}?a=1")
    assert (redirect.next_request.url.path, redirect.next_request.url.query) == (f"{prefix}/", b"a=1")


def test_a_proxy_that_is_set_up_wrongly_is_told_what_to_do_and_logged_once_without_the_token(caplog):
    refusals.log_refusal.cache_clear()
    client = client_for()
    for _ in range(2):
        no_upgrade = client.get("/_stcore/stream", headers={"sec-websocket-key": "a"})
        kept_prefix = client.get(f"/proxy/absolute/8501/?token={TOKEN}")
    assert "proxy_set_header Upgrade" in no_upgrade.text and "--public-url" in kept_prefix.text
    assert [record.getMessage() for record in caplog.records if record.name == refusals.__name__] == [
        f"Refused a request. {response.text}" for response in (no_upgrade, kept_prefix)
    ]
    assert TOKEN not in kept_prefix.text
    assert client.get("/lab/").status_code == 307
    assert "--public-url" in client.get("/lab/").text  # The proxy has redirected /lab back to /lab/.
    assert "https://HOST/lab/" in client.post("/lab/lanework/connection").text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "gpu.test",
        "/lab/",
        "ftp://gpu.test",
        "http://gpu.test:99999",
        "http://a.test/?token=a",
        "http://a.test/static",
    ],
)
def test_a_bad_public_url_is_refused(text):
    with pytest.raises(InputError, match="--public-url"):
        PublicUrl.parse(text)


def test_a_prefix_may_not_be_a_pages_own_path():
    titles = ["Class", *(title for menu in frame._MENUS.values() for title in menu)]
    for title in titles:
        with pytest.raises(InputError, match="uses the path"):
            PublicUrl.parse(f"https://gpu.test/{frame._PATHS.get(title, slug(title))}")
    assert PublicUrl.parse("https://gpu.test/class/lab").prefix == "/class/lab"


def test_launch_refuses_a_bad_port_and_one_in_use():
    with listen("127.0.0.1", None) as taken:
        for port in (0, 70000, "8501", taken.getsockname()[1]):
            with pytest.raises(InputError, match="port"):
                launch(port=port)
