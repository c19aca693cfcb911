"""Operators that only raise errors, values that are read without an operator, and failures of the recorder itself."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from lanework.engine import RunError, accelerate
from lanework.engine.capture import recorded_call, watchers
from tests.loops import Loop, assert_replays_rightly, layers, train

entropy = functional.cross_entropy


def with_value(device, model, loss, usual, unusual, at=6, **fields):
    """The step gets a third tensor, which has the unusual value in one call."""
    numbers = itertools.count()

    def arguments(x, y):
        return x, y, torch.tensor(unusual if next(numbers) == at else usual, device=device)

    return Loop(device, model, loss, arguments=arguments, **fields)


@pytest.mark.parametrize("at", [1, 6])
def test_a_failed_assertion_leaves_the_state_that_eager_leaves(at):
    def make(device):
        model = layers(device, nn.BatchNorm1d(12), nn.Dropout(0.2))

        def loss(x, y, gain):
            value = entropy(model(x.mul_(2)), y) * gain
            torch._assert_async(value.isfinite(), "bad loss")
            return value

        return with_value(device, model, loss, 1.0, torch.nan, at, skips=RuntimeError)

    assert 9 not in assert_replays_rightly(make, calls=10)


def test_an_assertion_after_the_update_runs_in_the_replay():
    def make(device):
        model, average, limit = layers(device), torch.zeros(3), torch.tensor(9.0)

        def after():
            torch._assert_async(model[2].bias.abs().max() < limit, "too large")
            average.lerp_(model[2].bias.detach(), 0.1)

        changes = {6: lambda: limit.fill_(0), 7: lambda: limit.fill_(9)}
        return Loop(device, model, after=after, changes=changes, watched=lambda: average, skips=RuntimeError)

    assert assert_replays_rightly(make, calls=9) == [0, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_a_gpu_keeps_an_assertion_in_its_graph_and_does_not_wait(fuse):
    def make(device):
        model = layers(device)

        def loss(x, y):
            torch._assert_async((value := entropy(model(x), y)).isfinite())
            return value

        return Loop(device, model, loss)

    _, ran, step = train(make, "cuda", 6, schedule="branch-parallel", fuse=fuse)
    compiled = step._cache.entries[0].compiled
    assert ran == [0, 1, 2] and not compiled.program.reads.values
    assert "_assert_async" in [operation.kind for operation in compiled.main.tape.operations]


@pytest.mark.parametrize("at", [1, 6])
def test_a_failed_factorisation_is_tried_again(device, at):
    def make(device):
        model = layers(device)

        def loss(x, y, diagonal):
            scores = model(x)
            matrix = torch.diag(diagonal + 0.1 * scores.mean(0).tanh())
            try:
                factor = torch.linalg.cholesky(matrix)
            except torch.linalg.LinAlgError:
                factor = torch.linalg.cholesky(matrix + 3 * torch.eye(3, device=device))
            return entropy(scores, y) + factor.sum()

        return with_value(device, model, loss, 1.0, -1.0, at)

    assert 9 not in assert_replays_rightly(make, device, calls=10)


def test_a_check_after_the_update_whose_error_is_caught_is_refused():
    def make(device):
        model = layers(device)

        def after():
            try:
                torch.linalg.inv(model[0].weight.detach()[:6])
            except torch.linalg.LinAlgError:
                model[0].reset_parameters()

        return Loop(device, model, after=after)

    with pytest.raises(RunError, match=r"(?s)raises an error for some values.*torch.linalg.inv"):
        train(make, "cpu", 3, schedule="serial")


READS = {
    "tensor": lambda scores, n: scores * torch.tensor([n[0], n[1], n[0]], device=n.device),
    "legacy constructor": lambda scores, n: scores * torch.Tensor([n[0], n[1], n[0]]),
    "new_tensor": lambda scores, n: scores * scores.new_tensor([[n[0], n[1], n[0]]]),
    "nested index": lambda scores, n: scores + scores[:, [n[0], n[1], n[0]]],
    "tensor_split": lambda scores, n: scores + scores.tensor_split(n)[1].sum(),
    "packing": lambda scores, n: scores + pack_padded_sequence(scores[:2, :, None], n.flip(0), True).data.sum(),
    "gradient hook": lambda scores, n: [scores.register_hook(lambda grad: grad * n.tolist()[0]), scores][1],
}


@pytest.mark.parametrize("read", READS)
def test_a_read_without_an_operator_is_guarded(read):
    def make(device):
        model, function = layers(device), READS[read]
        return with_value(device, model, lambda x, y, n: entropy(function(model(x), n), y), [1, 2], [2, 2])

    assert assert_replays_rightly(make, calls=8, schedule="serial") == [0, 1, 2, 6]


@torch.library.custom_op("checks::validate", mutates_args=())
def validate(values: torch.Tensor) -> None:
    assert values.isfinite().all()


@torch.library.custom_op("checks::largest", mutates_args=())
def largest(values: torch.Tensor) -> float:
    return values.max().item()


TOTALS = np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda scores: validate(scores.detach()), "calls validate, which neither returns a new tensor"),
        (lambda scores: largest(scores.detach()), "gets a number from largest"),
        (lambda scores: torch.tensor([scores.detach().max()]), "reads a list of tensors as numbers"),
        (lambda scores: torch.from_numpy(TOTALS).add_(scores.detach()[0]), "changes a NumPy array through a tensor"),
    ],
)
def test_refused(extra, cause):
    def make(device):
        model = layers(device)
        return Loop(device, model, lambda x, y: [extra(scores := model(x)), entropy(scores, y)][1])

    with pytest.raises(RunError, match=rf"(?s){cause}.*{__file__}, line \d+: \(lambda scores"):
        train(make, "cpu", 3, schedule="serial")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_with_dropout(device, reentrant):
    def make(device):
        blocks = [nn.Sequential(nn.Linear(12, 12), nn.Dropout(0.3), nn.Linear(12, 12)) for _ in range(3)]
        model = layers(device, *blocks)

        def loss(x, y):
            hidden = model[0](x)
            for block in blocks:
                hidden = checkpoint(block, hidden, use_reentrant=reentrant)
            return entropy(model[-1](hidden), y)

        return Loop(device, model, loss)

    assert assert_replays_rightly(make, device, calls=6) == [0, 1, 2]


def sparse_embedding(device):
    model = nn.Embedding(3, 4, sparse=True, device=device)
    optimizer = torch.optim.SparseAdam(list(model.parameters()))
    return Loop(device, model, lambda x, y: model(y).square().sum(), optimizer=optimizer)


def test_sparse_gradients_are_refused_with_their_line(device):
    with pytest.raises(RunError, match=r"(?s)computes a sparse gradient.*line \d+: loss.backward\(\)"):
        train(sparse_embedding, device, 3, schedule="serial")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (watchers.HiddenWriteDetector, "__init__"),
        (watchers.HiddenWriteDetector, "before"),
        (watchers.HiddenWriteDetector, "after"),
        (watchers.HiddenWriteDetector, "end_segment"),
        (recorded_call, "classify_reads"),
    ],
)
def test_the_step_is_taken_once_if_recording_fails(monkeypatch, owner, name):
    def make(device):
        model, given = layers(device), []
        return Loop(
            device,
            model,
            lambda x, y: entropy(model(x.mul_(2)), y),
            arguments=lambda x, y: given.append(x) or (x, y),
            watched=lambda: given,
        )

    def fail(*_):
        raise torch.OutOfMemoryError("No room for a copy.")

    monkeypatch.setattr(owner, name, fail)
    with pytest.warns(UserWarning, match="recording it failed with OutOfMemoryError: No room for a copy"):
        actual, *_ = train(make, "cpu", 3, schedule="serial", fallback=True)
    torch.testing.assert_close(actual, train(make, "cpu", 3)[0], rtol=0, atol=0)


@pytest.mark.parametrize("is_printed", [True, False])
def test_a_tensor_may_be_printed_but_its_text_may_not_steer_the_step(is_printed):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        output = model(x)
        if is_printed:
            print("output", output)
        elif "nan" in str(output):
            return
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    with nullcontext() if is_printed else pytest.raises(RunError, match=r"(?s)as text.*in str\(output\)"):
        for _ in range(5):
            fast(torch.ones(3, 2))
    assert fast.replays == (2 if is_printed else 0)


def test_a_value_that_is_new_in_every_batch_is_refused():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        (model(x) * x.max().item()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    fast = accelerate(step, optimizer=optimizer, schedule="serial")
    with pytest.raises(RunError, match="more than 16 values"):
        for number in range(20):
            fast(torch.full((3, 2), number / 100))
