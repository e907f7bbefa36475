"""Attention with a sparse mask: scores, softmax and weights exist at its entries only.

The batches and heads make one block-diagonal matrix, so each step is one call of a primitive.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.promotion import Array, always, require_same_device, shared
from .._dispatch.record import operator
from .._layouts.convert import convert
from .._layouts.elements import broadcast, broadcast_shapes, elements
from .._layouts.parts import CSR, Format, Parts, Shape, from_coordinates
from .._primitives import calls
from .._primitives.facts import VALID
from .._primitives.indexing import expand, ravel
from .._primitives.owned import OwnedPattern, index_dtype
from .._primitives.pattern import COALESCED, Pattern


def _matrix(mask: Parts) -> Parts:
    """A 2-D mask as canonical CSR. A prepared one is in order already, whatever its blocks."""
    if mask.block and mask.pattern.is_owned:
        mask = elements(mask)
        coords = mask.pattern.indices
        order = ravel(coords, mask.shape).argsort()
        values = calls.gather(mask.values, order)
        mask = from_coordinates(coords[:, order], values, mask.shape, COALESCED)
    return convert(mask, Format(CSR, index_dtype=mask.pattern.indices.dtype)).canonical()


def _block_diagonal(mask: Parts, shape: Shape) -> tuple[Pattern, Tensor]:
    """The mask for scores of this shape, as one canonical CSR matrix with a block for each head."""
    *batch, rows, cols = shape
    heads = math.prod(batch)
    grid = heads * rows, heads * cols
    if mask.shape != (rows, cols):
        mask = elements(broadcast(mask, shape), 0)
        coords, outer = mask.pattern.indices, range(len(batch))
        lines = [ravel(coords, shape, [*outer, len(batch) + side]) for side in (0, 1)]
        mask = _matrix(from_coordinates(torch.stack(lines), mask.values, grid, VALID))
        return mask.pattern, mask.values
    mask = _matrix(mask)
    pattern, count = mask.pattern, mask.count
    if heads == 1:
        return pattern, mask.values
    assert pattern.pointers is not None
    dtype = index_dtype(heads * count, *grid)
    steps = torch.arange(heads + 1, dtype=dtype, device=mask.device)[:, None]
    starts = pattern.pointers[:-1].to(dtype) + steps[:-1] * count
    pointers = torch.cat([starts.flatten(), steps[-1] * count])
    indices = (pattern.indices.to(dtype) + steps[:-1] * cols).flatten()
    return OwnedPattern(pointers, indices, grid, pattern.facts), mask.values.repeat(heads)


def _grouped(query: Tensor, shared_heads: Tensor) -> Tensor:
    if min(query.dim(), shared_heads.dim()) < 3 or query.shape[-3] % shared_heads.shape[-3]:
        raise RuntimeError("enable_gqa needs the heads of key and value to divide those of query")
    return shared_heads.repeat_interleave(query.shape[-3] // shared_heads.shape[-3], -3)


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, mask: Parts) -> Shape:
    shapes = [tuple(x.shape) for x in (query, key, value)]
    q, k, v = shapes
    if min(map(len, shapes)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise RuntimeError(f"query, key and value of shapes {q}, {k} and {v} do not fit each other")
    shape = (*broadcast_shapes(broadcast_shapes(q[:-2], k[:-2]), v[:-2]), q[-2], k[-2])
    if broadcast_shapes(mask.shape, shape) != shape:
        raise RuntimeError(f"a mask of shape {mask.shape} does not fit scores of shape {shape}")
    return shape


@operator(
    "attention",
    mode=["scaled_dot_product_attention"],
    autocast=always,
    factors_end=3,
    title="`F.scaled_dot_product_attention`, with a sparse mask",
    refuses="integers, complex",
)
def attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A Boolean mask keeps its true entries. A float one is the bias, and masks what it lacks."""
    if isinstance(query, Parts) or isinstance(key, Parts) or isinstance(value, Parts):
        raise RuntimeError("query, key and value must be dense; only attn_mask may be sparse")
    assert isinstance(attn_mask, Parts)
    if is_causal:
        raise RuntimeError("attn_mask must not be set when is_causal=True")
    dtype = shared(query, key, value)
    require_same_device(query, attn_mask)
    is_boolean = attn_mask.dtype is torch.bool
    if not (dtype.is_floating_point and (is_boolean or attn_mask.dtype.is_floating_point)):
        raise RuntimeError(
            "attention needs floating-point operands and a Boolean or floating-point mask, "
            f"not {dtype} and {attn_mask.dtype}"
        )
    if enable_gqa:
        key, value = _grouped(query, key), _grouped(query, value)
    shape = _scores_shape(query, key, value, attn_mask)
    pattern, bias = _block_diagonal(attn_mask, shape)
    assert pattern.pointers is not None
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v = (
        x.to(wide).expand(*shape[:-2], *x.shape[-2:]).flatten(0, -2) for x in (query, key, value)
    )
    scores = calls.sddmm(pattern, q, k) * (max(q.shape[1], 1) ** -0.5 if scale is None else scale)
    scores = scores.where(bias, -math.inf) if is_boolean else scores + bias.to(wide)

    ones = torch.ones(pattern.shape[1], 1, dtype=wide, device=v.device)
    peaks = calls.spmm_extreme(pattern, scores.detach(), ones, minimum=False)[:, 0]
    peaks = peaks.masked_fill(peaks == -math.inf, 0)
    weights = (scores - calls.gather(peaks, expand(pattern.pointers, pattern.count))).exp()
    totals = calls.spmm(pattern, weights, ones)
    out = calls.spmm(pattern, F.dropout(weights, dropout_p), v) / totals.masked_fill(totals == 0, 1)
    return out.to(dtype).reshape(*shape[:-1], v.shape[1])
