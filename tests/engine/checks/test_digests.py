"""A digest must tell a distance as the whole tensor would, wherever in the tensor the error is."""

import math

import pytest
import torch

from lanework.engine.checks.digests import digest_of
from lanework.engine.checks.distances import exact_distance
from lanework.engine.checks.nearest_digests import NearestDigests
from lanework.engine.tape.tape import Key

SHAPES = {"kept whole": (60, 70), "one chunk": (100, 2039), "many chunks": (1024, 600)}


@pytest.fixture(params=SHAPES)
def tensor(request, device):
    return torch.randn(SHAPES[request.param], generator=torch.Generator().manual_seed(0)).to(device)


def distance(one, other):
    return digest_of(one).distance_to(digest_of(other))


ERRORS = {
    "one element": lambda x: x[-1, -1].add_(1e-3),
    "one row": lambda x: x[3].zero_(),
    "a constant": lambda x: x.add_(1e-4),
    "a factor": lambda x: x.mul_(1.05),
    "two rows swapped": lambda x: x[:2].copy_(x[:2].flip(0)),
    "two halves swapped": lambda x: x.copy_(x.roll(len(x) // 2, 0)),
    "every sign": lambda x: x.neg_(),
    "one column": lambda x: x[:, 5].add_(1.0),
}


@pytest.mark.parametrize("error", ERRORS)
def test_the_distance_is_within_six_percent_of_the_true_one(tensor, error):
    wrong = tensor.clone()
    ERRORS[error](wrong)
    true_distance = (wrong.double() - tensor.double()).norm().item()
    assert distance(wrong, tensor) == pytest.approx(true_distance, rel=0.06)
    assert exact_distance(wrong, tensor) == pytest.approx(true_distance, rel=1e-5)
    assert digest_of(wrong).norm == pytest.approx(wrong.double().norm().item())


def test_the_last_bit_of_a_tiny_element_is_not_identical(tensor):
    tensor[7, 7] = 1e-30
    other = tensor.clone()
    other[7, 7] = torch.nextafter(tensor[7, 7], tensor[7, 7] + 1)
    assert 0 < distance(other, tensor) < 1e-12


def test_equal_values_are_identical_in_any_layout_or_type(tensor):
    tensor = tensor.bfloat16()
    tensor[0, 0] = 0.0
    other = tensor.float().t().contiguous().t()
    other[0, 0] = -0.0
    assert distance(other, tensor) == 0


def test_nan_and_infinity_must_be_in_the_same_places(tensor):
    finite = tensor.clone()
    tensor[0, 0], tensor[-1, 1] = math.nan, -math.inf
    shifted = tensor.clone()
    shifted[5, 5] += 1
    other_sign = tensor.clone()
    other_sign[-1, 1] = math.inf
    assert distance(tensor.clone(), tensor) == 0
    assert distance(shifted, tensor) == pytest.approx(1)
    assert distance(finite, tensor) == distance(other_sign, tensor) == math.inf


def test_an_update_is_measured_by_its_own_norm(tensor):
    after = tensor + 1e-5 * tensor.flip(0)
    change = digest_of(after).change_since(digest_of(tensor))
    assert change.norm == pytest.approx((after - tensor).norm().item(), rel=0.06)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex64])
def test_other_types_are_compared_too(tensor, dtype):
    ones = torch.ones_like(tensor, dtype=dtype)
    other = ones.clone()
    other[1, 2] = 0
    assert (distance(ones.clone(), ones), distance(other, ones)) == (0, 1)


@pytest.mark.parametrize("size", [50, 20_000])
def test_the_nearest_digests_are_those_that_comparing_one_by_one_finds(size):
    torch.manual_seed(0)
    first, second = torch.randn(2, size, dtype=torch.float64)
    masked = first.masked_fill(second > 0, -math.inf)
    tensors = [second, first, first + 1e-10 * second, first.clone(), 1e-20 * first, 1e20 * first, 0 * first, masked]
    digests = {Key("result", str(number)): digest_of(tensor) for number, tensor in enumerate(tensors)}
    nearest = NearestDigests(digests)
    for tensor in (*tensors, *(1.01 * tensor for tensor in tensors)):
        digest = digest_of(tensor)
        errors = {key: digest.distance_to(other) / (other.norm or 1e-30) for key, other in digests.items()}
        assert nearest.find(digest) == [key for key, error in errors.items() if error == min(errors.values())]
    assert [key.name for key in nearest.find(digest_of(first))] == ["1", "3"]
    assert nearest.find(digest_of(first[1:])) == []
