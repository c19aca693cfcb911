import pytest

from lanework.workbench.present.charts.network import network_payload
from lanework.workbench.store import recorded_run


def graph_of(name, schedule):
    run = recorded_run(name)
    return network_payload(run, run.result(schedule), "key")


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("hf-gpt2-small-b4", "branch-parallel+fused"),
        ("resnet18-b32", "branch-parallel+own-kernels"),
        ("techniques/fusion-and-auto-googlenet", "auto+fused"),
        ("mini-inception-b32-f2", "pipelined"),
        ("techniques/all-reduce-resnet50-one-rank", "branch-parallel"),
    ],
)
def test_every_schedule_shows_the_same_network_and_all_of_its_time(name, schedule):
    graph, serial = graph_of(name, schedule), graph_of(name, "serial")
    structure = [[(call["layer"], call["after"]) for call in each["calls"]] for each in (graph, serial)]
    assert structure[0] == structure[1]
    assert graph["repeats"] == serial["repeats"]
    assert graph["tasks"][-1]["layer"] == "(optimizer)"
    total_us = sum(operation.cost_us for operation in recorded_run(name).result(schedule).operations)
    assert sum(work["cost"] for work in [*graph["calls"], *graph["tasks"]]) == pytest.approx(total_us, rel=1e-3)


def test_fused_gpt2_keeps_its_embeddings_and_folds_its_twelve_blocks():
    graph = graph_of("hf-gpt2-small-b4", "branch-parallel+fused")
    first = graph["calls"][0]
    assert (first["layer"], first["shape"], first["fused"]) == ("transformer.wte", "4×512×768", True)
    assert [(repeat["parent"], repeat["count"]) for repeat in graph["repeats"]] == [("transformer.h", 12)]


def test_the_critical_path_runs_through_a_fused_layer():
    calls = {call["layer"]: call for call in graph_of("resnet18-b32", "branch-parallel+own-kernels")["calls"]}
    assert calls["relu"]["fused"] and calls["relu"]["onPath"]
