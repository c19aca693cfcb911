import pytest

from lanework.engine.tape.buckets import split_into_buckets


@pytest.mark.parametrize(
    ("count", "max_items", "lengths"),
    [(0, 16, []), (3, 16, [3]), (4, 16, [3, 1]), (50, 16, [3, 9, 16, 16, 6]), (80, 32, [3, 9, 27, 32, 9])],
)
def test_buckets_grow_up_to_their_limit_and_keep_the_order(count, max_items, lengths):
    buckets = split_into_buckets(range(count), max_items=max_items)
    assert [len(bucket) for bucket in buckets] == lengths
    assert [item for bucket in buckets for item in bucket] == list(range(count))


def test_a_bucket_ends_at_its_byte_limit_and_a_larger_item_gets_its_own():
    buckets = split_into_buckets([20, 4, 6, 1, 20, 1], max_items=32, max_size=10, size_of=lambda size: size)
    assert buckets == [[20], [4, 6], [1], [20], [1]]
