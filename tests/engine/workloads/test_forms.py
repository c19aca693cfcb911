"""Each combination of sample structure, forward signature and loss function gives the intended loss."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, default_collate

from lanework.engine import InputError, Workload
from lanework.engine.tape.tape import LOSS_KEY
from tests.training import compile_for, make_trainer

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(8) % 4
ROWS = [{"x": x, "label": int(y), "file": "a.png"} for x, y in zip(X, Y, strict=True)]
COLUMNS = {"x": X, "labels": Y}


def make_net(forward):
    torch.manual_seed(0)
    model = type("Net", (nn.Module,), {"forward": forward})()
    model.f = nn.Linear(4, 4)
    return model


def plain_loss(f):
    return cross_entropy(f(X), Y)


def smoothed_loss(f):
    return cross_entropy(f(X), Y, label_smoothing=0.3)


def reconstruction_loss(f):
    return mse_loss(f(X), X)


def inner_loss(m, x, y):
    return cross_entropy(m.f(x), y, label_smoothing=0.3)


# Each case is the network's forward, the data, the loss, and the expected loss as a function of the one layer.
CASES = {
    "dictionaries": (lambda m, x: m.f(x), ROWS, None, plain_loss),
    "columns": (lambda m, x: m.f(x), COLUMNS, None, plain_loss),
    "another name for the one input": (lambda m, images: m.f(images), ROWS, None, plain_loss),
    "the whole dictionary": (lambda m, batch: inner_loss(m, batch["x"], batch["label"]), ROWS, None, smoothed_loss),
    "as transformers do": (
        lambda m, x=None, labels=None, **kwargs: {"loss": inner_loss(m, x, labels), "logits": m.f(x)},
        ROWS,
        None,
        smoothed_loss,
    ),
    "a collator's mapping": (
        lambda m, x, label: inner_loss(m, x, label),
        DataLoader(ROWS, collate_fn=lambda rows: UserDict(default_collate(rows))),
        None,
        smoothed_loss,
    ),
    "a loss on the target": (lambda m, x: m.f(x), ROWS, nn.CrossEntropyLoss(label_smoothing=0.3), smoothed_loss),
    "a loss on the batch": (
        lambda m, x: m.f(x),
        ROWS,
        lambda out, batch: mse_loss(out, batch["x"]),
        reconstruction_loss,
    ),
    "a dictionary and a target": (lambda m, x: m.f(x), [({"x": r["x"]}, r["label"]) for r in ROWS], None, plain_loss),
    "it needs the target": (inner_loss, (X, Y), None, smoothed_loss),
    "it may take the target": (
        lambda m, x, y=None: (m.f(x)[:, None], None if y is None else inner_loss(m, x, y)),
        (X, Y),
        None,
        smoothed_loss,
    ),
    "it need not take the target": (
        lambda m, x, y=None: m.f(x) if y is None else inner_loss(m, x, y),
        (X, Y),
        None,
        plain_loss,
    ),
    "losses to add": (
        lambda m, x, y: {"a": inner_loss(m, x, y), "b": mse_loss(m.f(x), x)},
        (X, Y),
        None,
        lambda f: smoothed_loss(f) + reconstruction_loss(f),
    ),
    "no target": (lambda m, x: mse_loss(m.f(x), x), X, None, reconstruction_loss),
    "labels that it ignores": (
        lambda m, x: {"image": m.f(x), "loss": mse_loss(m.f(x), x)},
        (X, Y),
        None,
        reconstruction_loss,
    ),
    "the input as target": (lambda m, x: m.f(x), (X,), mse_loss, reconstruction_loss),
    "a loss of the output alone": (
        lambda m, x: m.f(x) - x,
        DataLoader(X),
        lambda out: out.square().mean(),
        reconstruction_loss,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_eager_and_replay_compute_the_intended_loss(case, device):
    forward, data, loss, expected = CASES[case]
    model = make_net(forward)
    expected = expected(model.f).item()
    trainer, settings = make_trainer(Workload(model, data=data, held_out=data, loss=loss), device)
    assert trainer.prepared.evaluate().loss == pytest.approx(expected, rel=1e-3) and not trainer.prepared.notes
    with compile_for(trainer, "pipelined", settings).start() as executor:
        assert executor.run()[LOSS_KEY].item() == pytest.approx(expected, rel=1e-3)


def test_unused_outputs_and_keys_get_a_note():
    model = make_net(lambda m, x, mask=None: (m.f(x), m.f.weight.sum()))
    trainer, _ = make_trainer(Workload(model, data=COLUMNS | {"attention_mask": X}), "cpu")
    assert "The number that it also returns is left out" in trainer.prepared.notes[0]
    assert "does not take attention_mask" in trainer.prepared.notes[1]


@pytest.mark.parametrize(
    ("forward", "data", "message"),
    [
        (lambda m, a, b, c: a, COLUMNS, r"keys labels, x, and the network's forward\(\) takes a, b, c"),
        (lambda m, x: m.f(x), X, "its own loss, as the data has no target"),
        (lambda m, x: m.f(x), {"x": X, "labels": Y[:3]}, "equal length"),
        (lambda m, x: m.f(x), {"x": X, "labels": Y + 1}, "label 4, and the network 4 outputs"),
        (lambda m, x: m.f(x), DataLoader(X, collate_fn=lambda rows: (torch.stack(rows), 3)), "One holds int"),
    ],
)
def test_data_that_does_not_fit_the_network_is_refused(forward, data, message):
    with pytest.raises(InputError, match=message):
        make_trainer(Workload(make_net(forward), data=data, held_out=data), "cpu")


def test_a_label_for_each_token_or_pixel_needs_no_loss():
    tokens = torch.arange(24).reshape(8, 3) % 4
    words = nn.Embedding(4, 4)
    evaluation = make_trainer(Workload(words, data=(tokens, tokens), held_out=(tokens, tokens)), "cpu")[
        0
    ].prepared.evaluate()
    assert evaluation.loss == pytest.approx(cross_entropy(words(tokens.flatten()), tokens.flatten()).item())
    images = torch.randn(8, 1, 3, 1)
    masks = tokens[:, :, None]
    pixels = nn.Conv2d(1, 4, 1)
    evaluation = make_trainer(Workload(pixels, data=(images, masks), held_out=(images, masks)), "cpu")[
        0
    ].prepared.evaluate()
    assert evaluation.accuracy == pytest.approx((pixels(images).argmax(1) == masks).float().mean().item())
