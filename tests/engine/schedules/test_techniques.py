"""intra-layer, batch-parallel, resource-aware and the modifiers: what each does to the tape and the plan."""

from contextlib import closing
from itertools import islice

import networkx as nx
import pytest
import torch
from torch import nn

from lanework.engine import InputError
from lanework.engine.errors import UnavailableError
from lanework.engine.spec.schedules import ABLATION, order_schedules
from lanework.engine.tape.tape import LOSS_KEY
from lanework.engine.workloads.trainer import Trainer
from lanework.workbench.bench.training import bench_settings
from lanework.workbench.jobs.networks import load_workload
from tests.training import Net, assert_trains_like_eager, compile_for, conv, head, make_trainer, two_branches

pytestmark = pytest.mark.usefixtures("repeatable_kernels", "without_tf32")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_norm_network():
    return nn.Sequential(conv(2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), conv(), nn.BatchNorm2d(4), head())


def lanes_of(compiled, wanted):
    return {x.lane for x in compiled.plan.launches if wanted(compiled.tape.operations[x.operation])}


def losses(model, device, schedule, steps=12, **changes):
    trainer, settings = make_trainer(model, device, **changes)
    with closing(compile_for(trainer, schedule, settings).start()) as executor:
        values = []
        for batch in islice(trainer.feed.batches(), steps):
            trainer.load(batch)
            executor.step()
            values.append(executor.outputs[LOSS_KEY].item())
    return values


@pytest.mark.parametrize(
    "schedule",
    ["intra-layer", "pipelined+intra-layer", "intra-layer+branch-parallel", "branch-parallel+intra-layer+pipelined"],
)
def test_split_layers_keep_the_result_of_a_batch_norm_network(device, schedule):
    _, compiled = assert_trains_like_eager(batch_norm_network(), device, schedule, parts=3, batch=7)
    cut = {(op.kind, op.role) for op in compiled.tape.operations if op.part == 2}
    assert {("convolution", None), *(("convolution_backward", f"{of} gradient") for of in ("input", "weight"))} <= cut
    assert len(lanes_of(compiled, lambda op: op.part is not None)) > 1


@pytest.mark.parametrize("width", [5, 40])
def test_linear_layers_are_cut_along_their_longer_side(device, width):
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, width), nn.Tanh(), nn.Linear(width, 3, bias=False))
    _, compiled = assert_trains_like_eager(net, device, "intra-layer", lanes=2)
    first = next(op for op in compiled.tape.operations if op.kind == "addmm")
    assert first.results[0].sizes == ((4, 5) if width == 5 else (8, 20))
    assert any(op.part == 1 and op.origin.phase == "backward" for op in compiled.tape.operations)
    assert compiled.plan.lanes == 2 and lanes_of(compiled, lambda op: not op.part) == {0}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_grouped_transposed_and_one_dimensional_convolutions_are_cut_too(device, precision):
    net = Net(
        lambda m, x: m.head(m.line(m.up(m.grouped(m.stem(x))).flatten(2))),
        stem=conv(2),
        grouped=nn.Conv2d(4, 4, 3, 2, 1, groups=2),
        up=nn.ConvTranspose2d(4, 4, 2, 2),
        line=nn.Conv1d(4, 4, 3, padding=1),
        head=head(),
    )
    trainer, settings = make_trainer(net, device, precision=precision)
    compiled = compile_for(trainer, "intra-layer", settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert check.passed, check.message
    assert check.gradient_error < (1e-5 if precision == "fp32" else 0.02)


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_shards_give_the_losses_of_the_whole_batch_and_the_same_bits_on_every_run(device, workers):
    def trained(schedule):
        torch.manual_seed(0)
        return losses(two_branches(), device, schedule, workers=workers)

    first = trained("batch-parallel")
    assert first == trained("batch-parallel")
    assert first == pytest.approx(trained("serial"), rel=1e-4)


def test_shards_share_nothing_until_the_merge(device):
    trainer, settings = make_trainer(two_branches(), device, workers=4)
    compiled = compile_for(trainer, "batch-parallel", settings)
    origins = [operation.origin for operation in compiled.tape.operations]
    crossing = {origins[b].phase for a, b in compiled.graph.edges if origins[a].fragment != origins[b].fragment}
    assert crossing == {"loss", "merge", "update"}  # The first only adds up the loss to report.
    assert lanes_of(compiled, lambda op: op.origin.phase == "merge") == {0, 1, 2, 3}
    assert lanes_of(compiled, lambda op: op.origin.fragment == 2) == {2}
    parts = [operation.part for operation in compiled.tape.operations]
    updates = [(a, b) for a, b in compiled.graph.edges if (origins[a].phase, origins[b].phase) == ("merge", "update")]
    assert updates and all(parts[a] == parts[b] for a, b in updates)


def test_compute_bound_and_memory_bound_operations_each_get_one_lane(device):
    trainer, settings = make_trainer(two_branches(), device, lanes=4)
    compiled = compile_for(trainer, "resource-aware", settings)
    nodes = compiled.nodes()
    for bound in ("compute", "memory"):
        assert len({x.lane for x in compiled.plan.launches if nodes[x.operation].bound == bound}) <= 1
    stem = next(node for node in nodes if node.name == "convolution")
    assert stem.flops == 2 * (8 * 4 * 36) * (2 * 9) and stem.bytes_moved == 4 * (8 * 2 * 36 + 72 + 4 + 8 * 4 * 36)


@pytest.mark.parametrize("schedule", [*ABLATION[1:], "pipelined+barriers", "batch-parallel+branch-parallel"])
def test_each_switch_turns_off_one_feature_and_keeps_the_result(device, schedule):
    _, compiled = assert_trains_like_eager(two_branches(), device, schedule)
    operations = compiled.tape.operations
    updates = [index for index, op in enumerate(operations) if op.origin.phase == "update"]
    assert any(op.role == "weight gradient" for op in operations) == ("no-split" not in schedule)
    assert (len(updates) == 1) == ("late-updates" in schedule)
    assert bool(compiled.plan.urgent_lanes) == ("branch-parallel" in schedule and "no-priority" not in schedule)
    if "late-updates" in schedule:
        backward = {index for index, op in enumerate(operations) if op.origin.phase == "backward"}
        assert backward <= nx.ancestors(compiled.graph, updates[0])


@pytest.mark.parametrize(
    ("schedule", "idle"),
    [
        ("batch-parallel+no-split+barriers", ("no-split",)),
        ("branch-parallel+no-split+bucketed-casts", ("bucketed-casts",)),
        ("branch-parallel+late-updates", ()),
    ],
)
def test_a_modifier_that_changes_nothing_is_reported(schedule, idle):
    trainer, settings = make_trainer(two_branches(), "cpu")
    assert compile_for(trainer, schedule, settings).idle_modifiers == idle


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("barriers", "branch-parallel\\+barriers"),
        ("pipelined+batch-parallel", "either"),
        ("branch-parallel+fastest-alone+fastest-together", "either"),
        ("serial+barriers", "Cannot combine"),
    ],
)
def test_compositions_that_mean_nothing_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        order_schedules([name])


@pytest.mark.parametrize("name", ["two-tower-lstm", "tree-net", "gan", "graph-conv", "mini-transformer"])
def test_samples_that_are_not_cnns_train_under_branch_parallel(device, name):
    _, settings = make_trainer(two_branches(), device, network=name)
    trainer, settings = make_trainer(load_workload(settings), device)
    compiled = compile_for(trainer, "branch-parallel", settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
        outputs = executor.run()
        assert all(gradient.any() for gradient in outputs.values())
        assert len(outputs) == 1 + len(trainer.parameters)
    assert check.passed and compiled.plan.lanes == 3, check.message


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["branch-parallel+partitioned", "resource-aware+partitioned"])
def test_sm_partitions_keep_the_result(schedule):
    _, compiled = assert_trains_like_eager(batch_norm_network(), "cuda", schedule, sm_share=0.5)
    assert compiled.plan.sm_share == 0.5


@pytest.mark.gpu
def test_a_kernel_that_fits_no_partition_is_refused_and_the_gpu_stays_usable():
    """The launch error must not be mistaken for a GPU fault, which would end auto's search."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels are known to need such clusters")
    settings = bench_settings("torchvision:resnet50", 32)
    trainer = Trainer(load_workload(settings), settings, torch.device("cuda", 0))
    with torch.backends.cudnn.flags(enabled=True):
        with pytest.raises(UnavailableError, match="--sm-share"):
            compile_for(trainer, "branch-parallel+partitioned", settings).start()
        compiled = compile_for(trainer, "branch-parallel", settings)
        with compiled.start() as executor:
            assert compiled.check(executor).passed
