"""A recorded call gets copies of its arguments. The step must not be able to tell."""

import itertools
from collections.abc import MutableMapping
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision import tv_tensors
from torchvision.transforms import v2

from lanework.engine import RunError
from tests.loops import Loop, assert_replays_rightly, layers, step_of, train

entropy = functional.cross_entropy


def numbered(make):
    """Give `make` the call's number before the batch."""
    numbers = itertools.count()
    return lambda x, y: make(next(numbers), x, y)


def trained_argument(device):
    model, latent = layers(device).requires_grad_(False), torch.randn(5, 6, device=device, requires_grad=True)
    return Loop(
        device,
        model,
        arguments=lambda x, y: (latent, y),
        optimizer=torch.optim.Adam([latent], 0.1),
        watched=lambda: [latent.detach(), latent.grad],
    )


def trained_arguments_in_turn(device):
    model, codes = layers(device), [torch.randn(5, 6, device=device, requires_grad=True) for _ in range(2)]
    return Loop(
        device,
        model,
        arguments=numbered(lambda number, x, y: (codes[number % 2], y)),
        optimizer=torch.optim.SGD([*model.parameters(), *codes], 0.1),
        watched=lambda: [code.detach() for code in codes],
    )


def view_of_a_weight(device):
    model = layers(device)
    loop = Loop(device, model, lambda x, y, _: entropy(model(x), y), arguments=lambda x, y: (x, y, model[2].bias.data))
    inner = step_of(loop)
    loop.step = lambda x, y, bias: inner(x, y, bias) + bias.sum()  # It reads the bias after the update.
    return loop


def view_of_changed_state(device, through_data=False):
    model, table = layers(device), torch.randn(8, 6, device=device)

    def loss(x, y):
        (table.data if through_data else table).mul_(0.9)
        return entropy(model(x), y)

    return Loop(device, model, loss, arguments=lambda x, y: (table[:5], y), watched=lambda: table)


def view_of_changed_data(device):
    return view_of_changed_state(device, through_data=True)


def view_of_state_only_later(device):
    loop = view_of_changed_state(device)
    loop.arguments = numbered(lambda number, x, y: (x if number < 6 else loop.watched()[:5], y))
    return loop


def changed_view_of_state(device):
    model, table = layers(device), torch.randn(5, 6, device=device)
    return Loop(
        device,
        model,
        lambda x, y: entropy(model(x.mul_(0.9)) + model(table), y),
        arguments=lambda x, y: (table[:], y),
        watched=lambda: table,
    )


def slices_of_a_data_set_that_the_step_reads(device):
    model, data = layers(device), torch.randn(40, 6, device=device)
    return Loop(
        device,
        model,
        lambda x, y: entropy(model(x - data.mean(0)), y),
        arguments=numbered(lambda number, x, y: (data[number : number + 5], y)),
    )


def compared_with_state(device):
    model, anchor = layers(device), torch.randn(5, 6, device=device)
    return Loop(
        device,
        model,
        lambda x, y: entropy(model(x), y) * (3 if x is anchor else 1),
        arguments=numbered(lambda number, x, y: (anchor if number == 7 else x, y)),
    )


def key_of_a_dictionary(device):
    model, anchor = layers(device), torch.randn(5, 6, device=device)
    weights = {anchor: 3.0}
    return Loop(
        device,
        model,
        lambda x, y: entropy(model(x), y) * weights.get(x, 1.0),
        arguments=numbered(lambda number, x, y: (anchor if number == 7 else x, y)),
    )


def with_attributes(device):
    model, given = layers(device), []

    def arguments(number, x, y):
        x.gain, x.noise, x.path = 1.0 + (number > 6), torch.randn_like(x), f"{number}.png"
        given.append(x)
        return x, y

    def loss(x, y):
        x.scores = (scores := model(x + x.noise)).detach()
        return entropy(scores, y) * x.gain

    return Loop(
        device,
        model,
        loss,
        arguments=numbered(arguments),
        watched=lambda: [(x.scores, int(x.path[:-4])) for x in given],
    )


def with_a_hook(device):
    model, total = layers(device), torch.zeros(5, 6, device=device)

    def add(gradient):
        total.add_(gradient)

    def arguments(x, y):
        x.requires_grad_().register_hook(add)
        return x, y

    return Loop(device, model, arguments=arguments, watched=lambda: total)


def image_with_mask_and_boxes(device):
    model = nn.Conv2d(1, 2, 1).to(device)

    def arguments(x, y):
        boxes = tv_tensors.BoundingBoxes(x[:, :4].abs(), format="XYXY", canvas_size=(2, 3))
        return tv_tensors.Image(x.view(5, 1, 2, 3)), tv_tensors.Mask((x.view(5, 2, 3) > 0).long()), boxes

    def loss(*batch):
        image, mask, boxes = (v2.functional.horizontal_flip(item) for item in batch)
        # On a GPU, the loss's own mean over pixels adds in a random order.
        return entropy(model(image), mask, reduction="none").mean() * boxes[:, 0].mean()

    return Loop(device, model, loss, arguments=arguments)


class Tagged(torch.Tensor):
    gain = 2.0


def subclass_in_and_out(device):
    model, kinds = layers(device), []
    Tagged.gain = 2.0
    loop = Loop(device, model, lambda x, y: entropy(model(x * getattr(x, "gain", 1.0)), y))
    inner = step_of(loop)

    def step(x, y):
        model.last = inner(x, y)
        model.last.unit = "nats"
        return model.last

    def note():
        kinds.append((type(model.last) is Tagged, model.last.unit == "nats"))

    loop.step, loop.watched = step, lambda: kinds
    loop.arguments = numbered(lambda number, x, y: (x if number == 5 else x.as_subclass(Tagged), y))
    loop.changes = dict.fromkeys(range(1, 14), note) | {7: lambda: setattr(Tagged, "gain", 3.0)}
    return loop


class Batch(MutableMapping):
    def __init__(self, gain, **items):
        self.gain, self._items = gain, items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def mapping_with_attributes(device):
    model, given = layers(device), []

    def arguments(number, x, y):
        given.append(Batch(1.0 + (number > 6), x=x, y=y))
        return given[-1:]

    return Loop(
        device,
        model,
        lambda batch: entropy(model(batch["x"]), batch.pop("y")) * batch.gain,
        arguments=numbered(arguments),
        watched=lambda: list(map(dict, given)),
    )


def one_container_twice(device):
    model = layers(device)

    def loss(first, second, y):
        first["x"] = first["x"] * 2
        return entropy(model(second["x"]), y)

    def arguments(number, x, y):
        batch = {"x": x}
        return batch, dict(batch) if number == 7 else batch, y

    return Loop(device, model, loss, arguments=numbered(arguments))


def changed_dataclass_with_an_unread_field(device):
    @dataclass
    class Sample:
        x: torch.Tensor
        y: torch.Tensor
        serial: int

    model, given = layers(device), []

    def loss(sample):
        sample.x = sample.x * 2
        return entropy(model(sample.x), sample.y)

    def arguments(number, x, y):
        given.append(Sample(x, y, number))
        return given[-1:]

    return Loop(device, model, loss, arguments=numbered(arguments), watched=lambda: list(map(vars, given)))


def stored_view_of_state(device):
    model, table, rows = layers(device), torch.zeros(2, 3, device=device), []
    changes = dict.fromkeys(range(1, 14), lambda: rows.append([table.add_(1).sum(), model.row.clone()]))
    return Loop(device, model, after=lambda: setattr(model, "row", table[0]), changes=changes, watched=lambda: rows)


def retained_gradients(device):
    model, seen = layers(device), []

    def loss(x, y):
        model.offsets = torch.zeros_like(x, requires_grad=True)
        model.hidden = model[0](x + model.offsets)
        model.hidden.retain_grad()
        return entropy(model[2](model[1](model.hidden)), y)

    changes = dict.fromkeys(range(1, 14), lambda: seen.append([model.hidden.grad, model.offsets.grad]))
    return Loop(device, model, loss, changes=changes, watched=lambda: seen)


@pytest.mark.parametrize(
    "make",
    [
        *(trained_argument, trained_arguments_in_turn, view_of_a_weight, view_of_changed_state, view_of_changed_data),
        *(view_of_state_only_later, changed_view_of_state, slices_of_a_data_set_that_the_step_reads),
        *(compared_with_state, key_of_a_dictionary, with_attributes, with_a_hook, image_with_mask_and_boxes),
        *(subclass_in_and_out, mapping_with_attributes, one_container_twice, changed_dataclass_with_an_unread_field),
        *(retained_gradients, stored_view_of_state),
    ],
)
def test_replayed(device, make):
    assert 13 not in assert_replays_rightly(make, device, calls=14)


@pytest.mark.parametrize("key_of", [lambda x: id(x), lambda x: x.data_ptr()])
def test_looking_an_argument_up_by_its_address_is_refused_and_still_trains_rightly(key_of):
    def make(device):
        model, anchor = layers(device), torch.randn(5, 6)
        weights = {key_of(anchor): 3.0}
        return Loop(
            device,
            model,
            lambda x, y: entropy(model(x), y) * weights.get(key_of(x), 1),
            arguments=lambda x, y: (anchor, y),
        )

    with pytest.warns(UserWarning, match=r"(?s)takes the \w+\(\) of an argument.*lambda x"):
        actual, *_ = train(make, "cpu", 5, schedule="serial", fallback=True)
    torch.testing.assert_close(actual, train(make, "cpu", 5)[0], rtol=0, atol=0)


def test_a_view_of_changed_state_that_needs_a_gradient_is_refused():
    def make(device):
        model = layers(device)
        return Loop(device, model, arguments=lambda x, y: (model[0].weight.detach()[:5].requires_grad_(), y))

    with pytest.raises(RunError, match="is a view of a tensor that the step changes"):
        train(make, "cpu", 3, schedule="serial")
