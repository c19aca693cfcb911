"""Sort a top-k's indices in a narrower dtype, as when a mixture of experts groups its tokens by expert.

A radix sort makes a pass for every few bits of its keys, however small their values are.
"""

from dataclasses import replace

import torch

from .flow import Flow, Position
from .rule import KernelRule, aten_call

_aten = torch.ops.aten
_NARROW_DTYPES = (torch.uint8, torch.int16)


def _narrow_keys(flow: Flow, position: Position) -> None:
    sort = flow[position]
    if sort.operator not in (_aten.sort.default, _aten.sort.stable):
        return
    keys, (values, indices) = sort.args[0], sort.results
    top_k = flow.last_writer(keys, position)
    if keys.dtype != torch.int64 or not keys.is_dense or not values or not indices or not top_k:
        return
    if flow[top_k].operator != _aten.topk.default or keys.buffer == flow.result(top_k).buffer:
        return
    choices = (flow[top_k].args[0].sizes or (1,))[flow[top_k].argument("dim")]
    dtype = next((dtype for dtype in _NARROW_DTYPES if choices - 1 <= torch.iinfo(dtype).max), None)
    if not dtype:
        return
    narrow_keys, narrow_values = (flow.new_view(view.sizes, view.strides, dtype) for view in (keys, values))
    flow.put(
        position,
        aten_call(_aten._to_copy.default, [keys], narrow_keys, sort.origin, dtype=dtype),
        replace(
            sort,
            args=(narrow_keys, *sort.args[1:]),
            results=(narrow_values, indices),
            allocates=(narrow_values.buffer, indices.buffer),
        ),
        aten_call(_aten._to_copy.default, [narrow_values], values, sort.origin, dtype=torch.int64),
    )


RULE = KernelRule({"sort"}, _narrow_keys)
