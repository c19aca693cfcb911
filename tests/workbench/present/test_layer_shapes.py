import pytest
import torch
from torch import nn

from lanework.engine import Workload
from lanework.engine.experiment.inspection import outline_workload
from lanework.engine.spec.settings import Settings
from lanework.workbench.present.charts.network import network_payload, outline_payload
from lanework.workbench.present.charts.timeline import layer_table_payload
from lanework.workbench.store import recorded_run


def recorded_calls(name, schedule):
    run = recorded_run(name)
    return network_payload(run, run.result(schedule), "key")["calls"]


def outlined_calls(model, *input_shape):
    data = torch.randn(16, *input_shape), torch.zeros(16, dtype=torch.long)
    outline = outline_workload(Workload(model, data=data), Settings(network="test", batch=2))
    return outline_payload(outline, "key")["calls"]


def box_shapes(calls, module):
    """Return the shape in each box that the graph draws for `module` when it is collapsed."""
    inside = [call["layer"] == module or call["layer"].startswith(f"{module}.") for call in calls]
    ends = [call for call, now, after in zip(calls, inside, [*inside[1:], False], strict=True) if now and not after]
    return [call["returns"].get(module, call["shape"]) for call in ends]


def test_a_module_that_is_called_twice_shows_each_calls_shape():
    assert box_shapes(recorded_calls("unet-b32", "branch-parallel"), "pool") == ["32×16×8×8", "32×32×4×4"]
    relu = box_shapes(recorded_calls("resnet50-b32", "serial"), "layer2.0.relu")
    assert relu == ["32×128×56×56", "32×128×28×28", "32×512×28×28"]


def test_a_module_that_returns_several_tensors_shows_no_shape():
    calls = recorded_calls("hrnet-w18-b16", "serial")
    assert box_shapes(calls, "stage3.0.fuse_act") == ["16×18×56×56", "16×36×28×28", "16×72×14×14"]
    assert box_shapes(calls, "stage3.0") == [""]


@pytest.mark.parametrize("schedule", ["serial", "branch-parallel+fused"])
def test_a_layer_shows_the_view_that_it_returns_fused_or_not(schedule):
    calls = recorded_calls("hf-gpt2-small-b4", schedule)
    assert box_shapes(calls, "transformer.h.0.mlp.c_fc") == ["4×512×3072"]
    assert box_shapes(calls, "transformer.h.0.mlp.act") == ["4×512×3072"]
    assert box_shapes(calls, "transformer.h.0.attn") == ["4×512×768"]


def test_a_collapsed_module_shows_its_output_when_fusion_removed_its_last_operation():
    calls = recorded_calls("techniques/fusion-and-auto-googlenet", "auto+fused")
    assert box_shapes(calls, "inception3a") == ["32×256×28×28"]


def test_a_pipeline_shows_the_shapes_of_the_whole_batch():
    assert box_shapes(recorded_calls("mini-inception-b32-f2", "pipelined"), "stem.conv") == ["32×32×16×16"]


def test_the_layer_table_lists_each_shape_that_a_layer_returns():
    for schedule in layer_table_payload(recorded_run("unet-b32"))["schedules"]:
        shapes = {row[0]: row[1] for row in schedule["rows"]}
        assert shapes["pool"] == "32×16×8×8, 32×32×4×4"
        assert shapes["classifier"] == "32×11×16×16"


def test_a_shared_block_shows_each_calls_shape():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU())

        def forward(self, images):
            return self.block(self.block(self.block(images) * 2)).mean((2, 3))

    assert box_shapes(outlined_calls(Net(), 3, 10, 10), "block") == ["2×3×8×8", "2×3×4×4"]


def test_a_later_call_that_may_return_another_view_shows_no_shape():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, tokens):
            tokens = self.linear(self.linear(tokens).relu()).relu()
            return self.linear(tokens.view(6, 2, 4)).relu().view(2, -1)

    assert box_shapes(outlined_calls(Net(), 6, 4), "linear") == ["2×6×4", "2×6×4", ""]
