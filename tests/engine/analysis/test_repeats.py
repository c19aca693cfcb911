from lanework.engine.analysis.repeats import CallSignature, Repeat, find_repeats


def chain(*layers):
    """Return calls that each read the one before. A layer is its name, or its name and its traits."""
    named = [(layer, "same") if isinstance(layer, str) else layer for layer in layers]
    return [CallSignature(name, traits, (index - 1,) * (index > 0)) for index, (name, traits) in enumerate(named)]


def block(name, width=8):
    return [(f"{name}.{kind}", (kind, width)) for kind in ("conv", "norm", "relu")]


def test_a_block_of_another_width_ends_a_repeat():
    calls = chain(
        "stem", *block("body.0", 4), *block("body.1"), *block("body.2"), *block("body.3"), *block("body.4", 2)
    )
    assert find_repeats(calls, {}) == [Repeat("body", start=4, length=3, count=3)]


def test_blocks_of_another_class_are_no_repeat():
    calls = chain(*block("a"), *block("b"), *block("c"))
    assert find_repeats(calls, dict.fromkeys("abc", "Block")) == [Repeat("", 0, 3, 3)]
    assert find_repeats(calls, {"a": "Block", "b": "Other", "c": "Block"}) == []


def test_identical_parallel_branches_are_no_repeat():
    calls = [CallSignature("stem", "stem", ())]
    for branch in range(4):
        for position, (name, traits) in enumerate(block(f"branches.{branch}")):
            calls.append(CallSignature(name, traits, (len(calls) - 1 if position else 0,)))
    assert find_repeats(calls, {}) == []


def test_a_repeat_comes_before_those_inside_it():
    calls = chain(*(layer for stage in range(2) for index in range(3) for layer in block(f"stages.{stage}.{index}")))
    assert find_repeats(calls, {}) == [
        Repeat("stages", 0, 9, 2),
        Repeat("stages.0", 0, 3, 3),
        Repeat("stages.1", 9, 3, 3),
    ]


def test_one_module_that_is_called_in_a_loop_is_a_repeat():
    assert find_repeats(chain(*block("cell") * 5), {}) == [Repeat("cell", 0, 3, 5)]


def test_a_flat_list_of_residual_blocks_is_cut_between_the_blocks():
    calls = chain(("stem", "stem"), ("conv", "conv"), ("norm", "norm"), ("add", "add"))
    calls[-1] = CallSignature("add", "add", (0, 2))
    calls[1] = CallSignature("conv", "strided conv", (0,))
    for index in range(3):
        first = len(calls)
        calls.append(CallSignature(f"conv{index}", "conv", (first - 1,)))
        calls.append(CallSignature(f"norm{index}", "norm", (first,)))
        calls.append(CallSignature(f"add{index}", "add", (first - 1, first + 1)))
    assert find_repeats(calls, {}) == [Repeat("", start=4, length=3, count=3)]
