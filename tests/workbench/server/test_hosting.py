"""The limits on what a visitor may run."""

import pytest

from lanework.engine import InputError, Settings
from lanework.engine.workloads.caffe.net import read_net
from lanework.sample_nets import EXAMPLE_PROTOTXT
from lanework.workbench.server.hosting import check_visitors_caffe, check_visitors_settings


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
def test_a_visitor_cannot_name_a_path_or_start_a_huge_run(values):
    check_visitors_settings(Settings(network="torchvision:resnet50", data="digits"))
    check_visitors_settings(Settings(network="hf:tiny-bert", accumulate=4))
    with pytest.raises(InputError, match="shared server"):
        check_visitors_settings(Settings(**{"network": "lenet"} | values))


@pytest.mark.parametrize(("outputs", "stages"), [(10, ["../x.prototxt"]), (10**5, [])])
def test_a_visitors_caffe_network_is_limited_too(outputs, stages):
    net = read_net(EXAMPLE_PROTOTXT.read_text().replace("num_output: 10 ", f"num_output: {outputs} "), "t")
    with pytest.raises(InputError, match="shared server"):
        check_visitors_caffe(Settings(network="t"), net, stages)
