import http.client
from urllib.parse import urlsplit

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from lanework.engine import InputError, Settings
from lanework.engine.workloads.caffe.net import read_net
from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench.bench.pages import running_server
from lanework.workbench.server.hosting import check_visitors_caffe, check_visitors_settings


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


def open_stream(url, **headers):
    return connect(
        f"ws://{urlsplit(url).netloc}/_stcore/stream", additional_headers=headers, proxy=None, open_timeout=30
    )


def test_by_default_the_server_listens_on_loopback_and_to_its_own_pages_only():
    with running_server({}) as url:
        assert get(url, "/").status == 200
        tag = get(url, "/lanework/widgets.js").getheader("ETag")
        assert [get(url, "/lanework/widgets.js", **{"If-None-Match": one}).status for one in (tag, "old")] == [304, 200]
        for origin in ("http://127.0.0.1:1", "http://localhost", "null"):
            with pytest.raises(InvalidStatus), open_stream(url, Origin=origin):
                pass
        with open_stream(url, Origin=url.rstrip("/")) as stream:
            assert stream.response.status_code == 101
        sockets = [one for child in psutil.Process().children() for one in child.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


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
            its_cookie = get(other, "/?" + urlsplit(other).query).getheader("Set-Cookie").split(";")[0]
            assert its_cookie.split("=")[0] != cookie.split("=")[0] and get(other, "/", Cookie=cookie).status == 401


@pytest.mark.parametrize(
    "values",
    [
        {"network": "net.py:Net"},
        {"network": "net.prototxt"},
        {"network": "timm:hf_hub:someone/model"},
        {"network": "torchvision:../net.py:Net"},
        {"network": "hf:gpt2-small"},
        {"network": "hf:someone/model"},
        {"weights": "pretrained"},
        {"save_weights": "mine.pt"},
        {"data": "pictures"},
        {"data": "cifar10"},
        {"steps": 1001},
        {"batch": 513},
        {"input_shape": (3, 9999, 9999)},
    ],
)
def test_a_visitor_names_no_path_and_no_huge_run(values):
    check_visitors_settings(Settings(network="torchvision:resnet50", data="digits"))
    check_visitors_settings(Settings(network="hf:tiny-bert", accumulate=4))
    with pytest.raises(InputError, match="shared server"):
        check_visitors_settings(Settings(**{"network": "lenet"} | values))


@pytest.mark.parametrize(("outputs", "stages"), [(10, ["../x.prototxt"]), (10**5, [])])
def test_a_visitors_caffe_network_is_bounded_too(outputs, stages):
    net = read_net(EXAMPLE_PROTOTXT.read_text().replace("num_output: 10 ", f"num_output: {outputs} "), "t")
    with pytest.raises(InputError, match="shared server"):
        check_visitors_caffe(Settings(network="t"), net, stages)
