from lanework.engine.analysis.layers import layer_calls
from lanework.engine.analysis.paths import critical_path_of
from lanework.workbench.store import recorded_run


def test_casting_weights_in_buckets_adds_no_edge_to_the_layer_graph():
    run = recorded_run("resnet18-b32")
    for result in (run.baseline, run.result("branch-parallel+own-kernels")):
        calls = layer_calls(result, critical_path_of(result.operations))
        assert [len(call.after) for call in calls if ".conv" in call.layer] == [1] * 16
