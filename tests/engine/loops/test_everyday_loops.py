"""Loops that most projects have: loss scaling, accumulation, bad batches, several shapes, padding and several ranks."""

import os
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from lanework.engine import RunError, accelerate
from tests.loops import Loop, assert_replays_rightly, layers, step_of, train
from tests.processes import start_call

entropy = functional.cross_entropy


def normed(device):
    return layers(device, nn.BatchNorm1d(12), nn.Dropout(0.2))


def numbered(change):
    numbers = count()
    return lambda x, y: change(next(numbers), x, y)


@pytest.mark.parametrize(("fused", "first_scale"), [(False, 2.0**13), (False, 2.0**21), (True, 2.0**21)])
def test_a_gradient_scaler_that_overflows_now_and_then(device, fused, first_scale):
    def make(device):
        model = normed(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=first_scale, growth_interval=5)

        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        return Loop(device, model, optimizer=optimizer, step=step, watched=scaler.get_scale)

    ran = assert_replays_rightly(make, device, calls=45)
    assert ran == [0, 1, 2] if fused else 0 < sum(number >= 25 for number in ran) <= 5


def test_a_bad_batch_is_skipped_and_leaves_what_the_real_step_leaves(device):
    def make(device):
        model = layers(device, nn.Dropout(0.2))
        model.register_buffer("seen", torch.zeros((), device=device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            model.seen += 1
            if (loss := entropy(model(x), y)).isfinite():
                loss.backward()
                optimizer.step()
            return loss.detach()

        return Loop(
            device, model, optimizer=optimizer, step=step, arguments=numbered(lambda n, x, y: (x / (n != 6), y))
        )

    assert assert_replays_rightly(make, device) == [0, 1, 2, 6]


def accumulating(device, wrap=lambda model: model):
    model = wrap(normed(device))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y, last):
        with nullcontext() if last or not hasattr(model, "no_sync") else model.no_sync():
            (loss := entropy(model(x), y)).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return Loop(device, model, optimizer=optimizer, step=step, arguments=numbered(lambda n, x, y: (x, y, n % 4 == 3)))


def test_gradients_that_add_up_over_calls(device):
    assert max(assert_replays_rightly(accumulating, device, calls=26)) < 16


def test_shapes_that_take_turns(device):
    def make(device):
        return Loop(device, normed(device), arguments=numbered(lambda n, x, y: (x[: 3 + n % 3], y[: 3 + n % 3])))

    assert assert_replays_rightly(make, device, calls=21) == list(range(9))


def test_each_value_read_from_the_batch_gets_a_replay(device):
    def make(device):
        model = normed(device)

        def loss(x, y, mask):
            return entropy(model(x if mask.all() else x * mask), y)

        masks = numbered(lambda n, x, y: (x, y, torch.arange(6, device=device) >= n % 3))
        optimizer = torch.optim.AdamW(model.parameters())
        changes = dict.fromkeys(range(1, 20), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step)
        return Loop(device, model, loss, arguments=masks, optimizer=optimizer, changes=changes)

    assert max(assert_replays_rightly(make, device, calls=20)) < 11


def logs_inside(device):
    model = layers(device)
    return Loop(device, model, lambda x, y: (loss := entropy(model(x), y)) * loss.item())


def test_a_fallback_warns_once_trains_plainly_and_explains():
    with pytest.warns(UserWarning, match=r"(?s)runs as it is from now on.*\.item\(\)") as caught:
        actual, ran, step = train(logs_inside, "cpu", 6, fallback=True)
    torch.testing.assert_close(actual, train(logs_inside, "cpu", 6)[0], rtol=0, atol=0)
    assert len(caught) == 1 and ran == list(range(6))
    assert step.explain().startswith("0 of 6 calls were replayed.\n4 ran eagerly, because the step cannot be replayed.")
    assert f"{__file__}, line" in step.explain()


def test_a_refused_step_stays_refused_if_the_error_is_caught():
    loop = logs_inside("cpu")
    step, refusals = accelerate(step_of(loop), optimizer=loop.optimizer, schedule="serial"), 0
    for _ in range(6):
        try:
            step(torch.ones(2, 6), torch.zeros(2, dtype=torch.long))
        except RunError:
            refusals += 1
    assert refusals == 3 and step.schedule is None


def test_explain_counts_the_calls_by_reason():
    def make(device):
        model = normed(device)
        shorter = numbered(lambda n, x, y: (x[: 5 - (n == 4)], y[: 5 - (n == 4)]))
        return Loop(device, model, arguments=shorter, changes={7: lambda: setattr(model[2], "p", 0.5)})

    assert train(make, "cpu", 12, schedule="serial")[-1].explain().splitlines() == [
        "5 of 12 calls were replayed, under serial.",
        "5 ran eagerly, because it was being traced, recorded or checked.",
        "1 ran eagerly, because an argument's shape or Python value changes.",
        "1 ran eagerly, because 'model.2.p' changes.",
    ]


def rank_trains(rank, world, store, device):
    """Each rank has its own data, and the second its own shapes, so that one replays while the other does not."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), world, rank)

    def own_data(n, x, y):
        size = 5 - rank * (n in (6, 7, 9))
        return (x + rank)[:size], y[:size]

    def whole(device):
        return Loop(device, DistributedDataParallel(normed(device)), arguments=numbered(own_data))

    def by_hand(device):
        model = layers(device)
        return Loop(device, model, after=lambda: dist.all_reduce(model[0].bias.data), arguments=numbered(own_data))

    try:
        assert max(assert_replays_rightly(whole, device, calls=13)) <= (9 if rank else 4)
        assert max(assert_replays_rightly(by_hand, device, calls=6)) == 2
        assert max(assert_replays_rightly(partial(accumulating, wrap=DistributedDataParallel), device, calls=32)) < 24
        (_, weights, *_), _, step = train(whole, device, 7, schedule="branch-parallel", fuse=True)
        torch.testing.assert_close(weights, train(whole, device, 7)[0][1], rtol=1e-3, atol=1e-4)
        (compiled,) = (segment for entry in step._cache.entries for segment in entry.compiled.segments)
        lanes = {compiled.tape.operations[x.operation].kind == "all_reduce": x.lane for x in compiled.plan.launches}
        beside = {compiled.tape.operations[x.operation].kind for x in compiled.plan.launches if x.lane == lanes[True]}
        assert beside <= {"all_reduce", "broadcast"} and bool(compiled.tape.unfused) == (device == "cuda")
        unused = partial(DistributedDataParallel, find_unused_parameters=True)
        with pytest.raises(RunError, match="find_unused_parameters"):
            train(lambda device: Loop(device, unused(layers(device))), device, 1, schedule="serial")
    finally:
        dist.destroy_process_group()


def test_distributed_data_parallel(device, tmp_path):
    world = 1 if device == "cuda" else 2
    processes = [start_call(rank_trains, rank, world, str(tmp_path / "store"), device) for rank in range(world)]
    assert [process.wait(300) for process in processes] == [0] * world


@pytest.mark.parametrize("viewed", ["old", "new"])
def test_a_view_of_replaced_optimizer_state_is_as_under_eager(viewed):
    def view_after_training(wrap):
        torch.manual_seed(0)
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step = wrap(step, optimizer)
        for number in range(14):
            if number == 6:
                state = optimizer.state[model.weight]
                old, state["exp_avg"] = state["exp_avg"], torch.zeros(3, 4)
                view = (old if viewed == "old" else state["exp_avg"])[0]
            step(torch.randn(2, 4))
        return view, step

    actual, step = view_after_training(lambda step, optimizer: accelerate(step, optimizer=optimizer, schedule="serial"))
    torch.testing.assert_close(actual, view_after_training(lambda step, _: step)[0], rtol=0, atol=0)
    assert step.replays >= 8, step.explain()
