"""The backward pass of O = softmax(scale · Q Kᵀ + Mask) V, from the logsumexp L that the forward pass saved.

    P = exp(scale · Q Kᵀ + Mask - L)      Δ = Σ dO ∘ O, for each query      dS = scale · P ∘ (dO Vᵀ - Δ)
    dV = Pᵀ dO                            dK = dSᵀ Q                        dQ = dS K

Both kernels recompute P and dS, so that neither needs atomic adds. GROUP consecutive query heads share one head of keys
and values. A tensor is a tuple of its pointer and its strides for sample, head and position. Where the strides are
multiples of 8, they are doubled: Triton vectorises only what it knows to be a multiple of 16.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_COUNTS = ["n_samples", "n_heads"]


@triton.jit
def _find_work(
    n_samples: tl.tensor, n_heads: tl.tensor, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's sample, head and block.

    A head's blocks run together and share its tensors in L2. With a causal mask it matters more that the blocks with
    the most work start first, and those must be the ones with the lowest numbers.
    """
    program, n_rows = tl.program_id(0), n_samples * n_heads
    n_blocks = tl.num_programs(0) // n_rows
    row = program % n_rows if CAUSAL else program // n_blocks
    return row // n_heads, row % n_heads, program // n_rows if CAUSAL else program % n_blocks


@triton.jit
def _pointers(X: tl.tuple, sample: tl.tensor, head: tl.tensor, positions: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    starts = sample * (X[1] // 16) + head * (X[2] // 16) + positions * (X[3] // 16)
    return X[0] + (8 * starts[:, None] + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _in_range(positions: tl.tensor, length: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    return (positions < length)[:, None] & (tl.arange(0, BLOCK_DIM) < DIM)[None, :]


@triton.jit
def _load_mask(
    Mask: tl.tuple, sample: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, in_range: tl.tensor
) -> tl.tensor:
    offsets = sample * Mask[1] + head * Mask[2] + queries[:, None] * Mask[3] + keys[None, :]
    return tl.load(Mask[0] + offsets, in_range, 0.0)


@triton.jit
def _probabilities(products: tl.tensor, mask: tl.tensor, logsumexp: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if mask is None:
        exponents = products * (scale * _LOG2_E) - logsumexp * _LOG2_E
    else:  # A mask may hold the lowest finite number, which must not be multiplied before L is subtracted.
        exponents = (products * scale + mask.to(tl.float32) - logsumexp) * _LOG2_E
        exponents = tl.where(exponents > 0, 0.0, exponents)  # If a whole row is that low, L's rounding error is huge.
    return tl.exp2(exponents)


@triton.jit(do_not_specialize=_COUNTS)
def attention_query_gradient(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Mask: tl.tuple,
    Out: tl.tuple,
    Logsumexp: tl.tuple,
    dOut: tl.tuple,
    dQ: tl.tuple,
    Statistics_ptr: tl.tensor,
    scale: tl.tensor,
    n_samples: tl.tensor,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    padded_queries: tl.tensor,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute dQ for one block of queries. Store their Δ and L in Statistics, in rows that need no bounds check."""
    sample, head, block = _find_work(n_samples, n_heads, CAUSAL)
    first_query = (tl.cdiv(padded_queries, BLOCK_QUERIES) - 1 - block) * BLOCK_QUERIES
    queries = first_query + tl.arange(0, BLOCK_QUERIES)
    query_range = _in_range(queries, n_queries, DIM, BLOCK_DIM)
    q = tl.load(_pointers(Q, sample, head, queries, BLOCK_DIM), query_range, 0.0)
    dout = tl.load(_pointers(dOut, sample, head, queries, BLOCK_DIM), query_range, 0.0)
    out = tl.load(_pointers(Out, sample, head, queries, BLOCK_DIM), query_range, 0.0)
    logsumexp_ptrs = Logsumexp[0] + sample * Logsumexp[1] + head * Logsumexp[2] + queries * Logsumexp[3]
    logsumexp = tl.load(logsumexp_ptrs, queries < n_queries, 0.0)
    logsumexp = tl.where(logsumexp == float("-inf"), 0.0, logsumexp)  # A query whose keys are all masked has P = 0.
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    statistics_ptrs = Statistics_ptr + 2 * (sample * n_heads + head) * padded_queries + queries
    tl.store(statistics_ptrs, delta, queries < padded_queries)
    tl.store(statistics_ptrs + padded_queries, logsumexp, queries < padded_queries)

    dq = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for first_key in range(0, tl.minimum(first_query + BLOCK_QUERIES, n_keys) if CAUSAL else n_keys, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        key_range = _in_range(keys, n_keys, DIM, BLOCK_DIM)
        k = tl.load(_pointers(K, sample, head // GROUP, keys, BLOCK_DIM), key_range, 0.0)
        v = tl.load(_pointers(V, sample, head // GROUP, keys, BLOCK_DIM), key_range, 0.0)
        mask = None
        if Mask is not None:
            mask = _load_mask(Mask, sample, head, queries, keys, (queries < n_queries)[:, None] & (keys < n_keys))
        p = _probabilities(tl.dot(q, k.T), mask, logsumexp[:, None], scale)
        p = tl.where(keys[None, :] <= queries[:, None] if CAUSAL else keys[None, :] < n_keys, p, 0.0)
        ds = p * (tl.dot(dout, v.T) - delta[:, None]) * scale
        dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(_pointers(dQ, sample, head, queries, BLOCK_DIM), dq.to(q.dtype), query_range)


@triton.jit(do_not_specialize=_COUNTS)
def attention_key_gradients(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Mask: tl.tuple,
    dOut: tl.tuple,
    dK: tl.tuple,
    dV: tl.tuple,
    Statistics_ptr: tl.tensor,
    scale: tl.tensor,
    n_samples: tl.tensor,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    padded_queries: tl.tensor,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Compute dK and dV for one block of keys, summed over its GROUP of query heads. P and dS are transposed here."""
    sample, key_head, block = _find_work(n_samples, n_heads // GROUP, CAUSAL)
    keys = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    key_range = _in_range(keys, n_keys, DIM, BLOCK_DIM)
    k = tl.load(_pointers(K, sample, key_head, keys, BLOCK_DIM), key_range, 0.0)
    v = tl.load(_pointers(V, sample, key_head, keys, BLOCK_DIM), key_range, 0.0)
    dk = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    dv = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    first_block = block * BLOCK_KEYS // BLOCK_QUERIES if CAUSAL else 0
    for index in range(first_block * GROUP, tl.cdiv(n_queries, BLOCK_QUERIES) * GROUP):
        head = key_head * GROUP + index % GROUP
        queries = index // GROUP * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
        query_range = _in_range(queries, n_queries, DIM, BLOCK_DIM)
        q = tl.load(_pointers(Q, sample, head, queries, BLOCK_DIM), query_range, 0.0)
        dout = tl.load(_pointers(dOut, sample, head, queries, BLOCK_DIM), query_range, 0.0)
        statistics_ptrs = Statistics_ptr + 2 * (sample * n_heads + head) * padded_queries + queries
        delta, logsumexp = tl.load(statistics_ptrs), tl.load(statistics_ptrs + padded_queries)
        mask = None
        if Mask is not None:
            mask = _load_mask(Mask, sample, head, queries, keys, (queries < n_queries)[:, None] & (keys < n_keys)).T
        p = _probabilities(tl.dot(k, q.T), mask, logsumexp[None, :], scale)
        if CAUSAL:
            p = tl.where(keys[:, None] <= queries[None, :], p, 0.0)
        dv = tl.dot(p.to(v.dtype), dout, dv)
        ds = p * (tl.dot(v, dout.T) - delta[None, :]) * scale
        dk = tl.dot(ds.to(q.dtype), q, dk)
    tl.store(_pointers(dK, sample, key_head, keys, BLOCK_DIM), dk.to(k.dtype), key_range)
    tl.store(_pointers(dV, sample, key_head, keys, BLOCK_DIM), dv.to(v.dtype), key_range)
