"""Setting up must need little more memory than the plain loop, and must leave the user's gradients as they were."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from lanework.engine import Settings, Workload, accelerate, accelerate_module, run_experiment
from lanework.engine.capture import recorder
from lanework.engine.capture.program import Program
from lanework.engine.device.torch_private import StorageWeakRef
from lanework.engine.experiment import comparison
from lanework.engine.measure import timing
from lanework.engine.runtime import host_copies
from tests.gpu_memory import memory_cap


def make_step(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, optimizer


def mlp(width, depth, device):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU()))).to(device)


def test_frozen_weights_are_never_copied(device, monkeypatch):
    model = nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 200)).to(device)
    sizes = []
    transfer = host_copies._transfer
    monkeypatch.setattr(host_copies, "_transfer", lambda to, source: sizes.append(len(to)) or transfer(to, source))
    step, optimizer = make_step(model)
    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    for _ in range(4):
        fast(torch.randn(4, 400, device=device))
    assert fast.schedule == "serial" and set(sizes) == {400 * 200}


def test_zero_grad_frees_the_last_gradients_in_a_recorded_call(device, monkeypatch):
    model = mlp(8, 1, device)
    step, optimizer = make_step(model)
    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    x = torch.randn(4, 8, device=device)
    fast(x)
    freed = []
    finish = recorder.Recorder.finish
    monkeypatch.setattr(recorder.Recorder, "finish", lambda *args: freed.append(last.expired()) or finish(*args))
    for _ in range(2):
        last = StorageWeakRef(model[0].weight.grad.untyped_storage())
        fast(x)
    assert freed == [True, True]


@pytest.mark.parametrize("whole_step", [True, False])
def test_setting_up_leaves_no_tensor_for_the_garbage_collector(device, whole_step):
    model = mlp(8, 2, device)
    step, optimizer = make_step(model)
    if whole_step:
        step = accelerate(step, optimizer=optimizer, schedule="serial")
    else:
        accelerate_module(model, optimizer, schedule="serial")
    step(x := torch.randn(4, 8, device=device))  # The first call imports libraries, which make garbage too.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(8):
            step(x)
        gc.collect()
        kinds = set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not kinds & {torch.Tensor, torch.UntypedStorage}


def test_the_call_that_sets_up_leaves_its_own_gradients(device, without_tf32):
    model = mlp(300, 2, device)
    twin = copy.deepcopy(model)
    step, optimizer = make_step(model)
    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    plain, _ = make_step(twin)
    for x in torch.randn(5, 4, 300, device=device):
        fast(x)
        plain(x)
        for weight, expected in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close((weight, weight.grad), (expected, expected.grad))


@pytest.mark.parametrize("fault", ["lost momentum", "stale weights"])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_check_finds_faults_of_a_recorded_update(device, bf16, fault, monkeypatch):
    """The reference leaves such an update out of its passes, and both steps start from the same momentum."""
    model = mlp(200, 2, device)
    model.forward = torch.autocast(device, torch.bfloat16, enabled=bf16)(model.forward)
    step, optimizer = make_step(model)
    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    for _ in range(3):
        fast(torch.randn(4, 200, device=device))
    compiled = fast._cache.entries[0].compiled
    assert compiled.main.segment.updates_come_last
    weight = model[0].weight.detach()
    first_weight = weight.clone()
    with compiled.start() as executor:
        sound_step = executor.main.step

        def faulty_step():
            if fault == "lost momentum":
                optimizer.state[model[0].weight]["exp_avg"][0].zero_()
            else:
                weight.copy_(first_weight)
            sound_step()

        monkeypatch.setattr(executor.main, "step", faulty_step)
        assert not compiled.check(executor).passed


def test_the_timed_schedules_share_their_batches(monkeypatch):
    host_batches, batches, alive = Program.batches, [], []

    def copied_as_to_a_gpu(program):
        for batch in host_batches(program):
            copy = [tensor.clone() for tensor in batch]
            batches.append(weakref.ref(copy[0]))
            yield copy

    def count_and_time(*args, **kwargs):
        gc.collect()
        alive.append(sum(batch() is not None for batch in batches))
        return timing.time_rounds(*args, **kwargs)

    monkeypatch.setattr(Program, "batches", copied_as_to_a_gpu)
    monkeypatch.setattr(comparison, "time_rounds", count_and_time)
    for schedules in (("serial",), ("eager", "serial", "branch-parallel")):
        batches.clear()
        data = torch.randn(16, 8), torch.randint(8, (16,))
        settings = Settings.parse(network="test", device="cpu", batch=4, steps=1, schedules=schedules, profile=False)
        assert run_experiment(Workload(mlp(8, 1, "cpu"), data=data), settings).status == "complete"
    assert alive[0] == alive[1] >= 2


@pytest.mark.gpu
def test_run_measures_a_network_that_uses_three_quarters_of_the_gpu():
    def run(*schedules):
        data = torch.randn(2**15, 1024), torch.randint(1024, (2**15,))
        workload = Workload(mlp(1024, 24, "cpu"), data=data, held_out=data)
        settings = Settings.parse(network="test", batch=2**14, steps=3, optimizer="adamw", schedules=schedules)
        return run_experiment(workload, settings)

    with memory_cap(run("eager").result("eager").peak_memory_mib * 2**20 / 0.75):
        capped = run("eager", "serial", "branch-parallel")
    assert capped.status == "complete", capped.error
    assert all(result.timeline and result.accuracy is not None for result in capped.results)


@pytest.mark.gpu
def test_a_step_that_uses_three_quarters_of_the_gpu_replays():
    def train(wrap):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = mlp(2048, 32, "cuda")
        step, optimizer = make_step(model)
        step = wrap(step, optimizer)
        batch = torch.randn(1024, 2048, device="cuda")
        values, peaks_bytes = [], []
        for x in (*[batch] * 5, batch[:-1], batch, batch):
            values += [step(x).item(), model[-2].weight.grad.norm().item()]
            peaks_bytes.append(torch.cuda.max_memory_allocated())
        return step, values, peaks_bytes[4]

    expected, plain_bytes = train(lambda step, optimizer: step)[1:]
    with memory_cap(plain_bytes / 0.75):
        fast, values, peak_bytes = train(lambda step, optimizer: accelerate(step, optimizer=optimizer, budget_s=1))
    assert fast.schedule and not fast.explain().startswith("0 of"), fast.explain()
    assert values == pytest.approx(expected, rel=1e-3)
    assert peak_bytes <= 1.25 * plain_bytes
