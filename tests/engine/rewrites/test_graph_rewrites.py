"""Edits of the traced graph that save copies and slow kernels. The graph runs as it is, without Inductor."""

from functools import partial

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

from lanework.engine.rewrites.fusion.graph_rewrites import attend_without_copies, scatter_in_fp32
from lanework.engine.tape.tape import Origin

aten = torch.ops.aten


def edited(function, edit, *inputs):
    module = make_fx(function)(*inputs)
    edit(module.graph, {node.name: Origin("layer", "forward") for node in module.graph.nodes})
    module.recompile()
    return module


def calls_of(module: fx.GraphModule, target):
    return len(module.graph.find_nodes(op="call_function", target=target))


@pytest.mark.parametrize(
    "scatter",
    [
        lambda table, index, terms: table.index_add(0, index, terms, alpha=2),
        lambda table, index, terms: table.clone().index_add_(0, index, terms),
        lambda table, index, terms: table.scatter_add(0, index[:, None].expand_as(terms), terms),
        lambda table, index, terms: table.clone().scatter_add_(0, index[:, None].expand_as(terms), terms),
    ],
)
def test_a_16_bit_scatter_is_added_up_in_fp32(scatter):
    torch.manual_seed(0)
    table, index, terms = torch.randn(4, 8).bfloat16(), torch.randint(4, (100,)), torch.randn(100, 8).bfloat16()
    module = edited(scatter, scatter_in_fp32, table, index, terms)
    assert calls_of(module, aten._to_copy.default) >= 2
    assert torch.equal(module(table, index, terms), scatter(table.float(), index, terms.float()).bfloat16())


@pytest.mark.parametrize("term_count", [2, 1000], ids=["into a larger table", "in long sums"])
def test_other_scatters_stay_in_16_bits(term_count):
    inputs = (
        torch.ones(4, 8).bfloat16(),
        torch.zeros(term_count, dtype=torch.int64),
        torch.ones(term_count, 8).bfloat16(),
    )
    module = edited(lambda table, index, terms: table.index_add(0, index, terms), scatter_in_fp32, *inputs)
    assert not calls_of(module, aten._to_copy.default)


@pytest.mark.parametrize(
    ("case", "copies_left"), [("plain", 0), ("the source changes", 1), ("another reader", 1), ("unaligned", 1)]
)
def test_attention_reads_its_inputs_where_they_are(case, copies_left):
    def attend(x):
        x = x * 2
        heads = (x[..., 1:9] if case == "unaligned" else x[..., :8]).transpose(1, 2).contiguous()
        if case == "the source changes":
            x.neg_()
        result = scaled_dot_product_attention(heads, heads, heads)
        return result + heads.view(-1)[0] if case == "another reader" else result

    x = torch.randn(2, 5, 3, 16)
    module = edited(attend, partial(attend_without_copies, device=x.device), x)
    assert calls_of(module, aten.clone.default) == copies_left
    torch.testing.assert_close(module(x), attend(x))
