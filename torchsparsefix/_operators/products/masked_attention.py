"""Attention with a sparse mask: scores, softmax and weights exist at its entries only.

The CPU has one kernel for it all. Its reference, which also serves a GPU, makes one block-diagonal
matrix of the batches and heads, so that each step is one call of a primitive.
"""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._autograd.fused import attention as fused_attention
from ..._dispatch.promotion import Array, always, require_same_device, shared
from ..._dispatch.record import operator
from ..._layouts.convert import convert
from ..._layouts.elements import broadcast, broadcast_shapes, elements
from ..._layouts.parts import CSR, Format, Parts, Shape, from_coordinates
from ..._primitives import calls, fused
from ..._primitives.backends import is_gpu
from ..._primitives.facts import VALID
from ..._primitives.indexing import expand, ravel
from ..._primitives.owned import OwnedPattern, index_dtype
from ..._primitives.pattern import COALESCED, Pattern
from ..._stock import formulas
from ..._torch.state import is_symbolic

# Additive masks hide a position with -inf, with the dtype's minimum, or with a number such as this.
_HIDING_BIAS = -9984.0  # -1e4 in bfloat16


def _matrix(mask: Parts) -> Parts:
    """Convert a 2-D mask to canonical CSR. Prepared blocks have no repeats to look for."""
    if mask.layout is CSR and mask.is_matrix:
        return mask.canonical()
    if mask.block and mask.pattern.is_owned:
        mask = elements(mask)
        coords = mask.pattern.indices
        order = ravel(coords, mask.shape).argsort()
        values = calls.gather(mask.values, order)
        mask = from_coordinates(coords[:, order], values, mask.shape, COALESCED)
    return convert(mask, Format(CSR, index_dtype=mask.pattern.indices.dtype)).canonical()


def _stacked(mask: Parts, shape: Shape) -> Parts:
    """Broadcast a mask to `shape`, as one canonical CSR matrix with a block for each head."""
    *batch, rows, cols = shape
    grid = math.prod(batch) * rows, math.prod(batch) * cols
    mask = elements(broadcast(mask, shape), 0)
    coords, outer = mask.pattern.indices, range(len(batch))
    lines = [ravel(coords, shape, [*outer, len(batch) + side]) for side in (0, 1)]
    return _matrix(from_coordinates(torch.stack(lines), mask.values, grid, VALID))


def _repeated(pattern: Pattern, heads: int) -> Pattern:
    """Build a block-diagonal pattern with this one for each head."""
    if heads == 1:
        return pattern
    (rows, cols), count = pattern.shape, pattern.count
    grid = heads * rows, heads * cols
    assert pattern.pointers is not None
    dtype = index_dtype(heads * count, *grid)
    steps = torch.arange(heads + 1, dtype=dtype, device=pattern.indices.device)[:, None]
    starts = pattern.pointers[:-1].to(dtype) + steps[:-1] * count
    pointers = torch.cat([starts.flatten(), steps[-1] * count])
    indices = (pattern.indices.to(dtype) + steps[:-1] * cols).flatten()
    return OwnedPattern(pointers, indices, grid, pattern.facts)


def _by_primitives(
    pattern: Pattern,
    scale: float,
    bias: Tensor,
    kept: Tensor | float | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """Attend with heads that share a mask. `kept` is dropout's factors, or its probability."""
    shape, heads = (*q.shape[:-1], v.shape[-1]), math.prod(q.shape[:-2])
    pattern, bias = _repeated(pattern, heads), bias if heads == 1 else bias.repeat(heads)
    assert pattern.pointers is not None
    q, k, v = (x.flatten(0, -2) for x in (q, k, v))
    scores = calls.sddmm(pattern, q, k) * scale
    scores = scores.where(bias, -math.inf) if bias.dtype is torch.bool else scores + bias

    ones = torch.ones(pattern.shape[1], 1, dtype=v.dtype, device=v.device)
    peaks = calls.spmm_extreme(pattern, scores.detach(), ones, minimum=False)[:, 0]
    peaks = peaks.masked_fill(peaks == -math.inf, 0)
    weights = (scores - calls.gather(peaks, expand(pattern.pointers, pattern.count))).exp()
    totals = calls.spmm(pattern, weights, ones)
    weights = weights * kept if isinstance(kept, Tensor) else F.dropout(weights, kept or 0.0)
    return (calls.spmm(pattern, weights, v) / totals.masked_fill(totals == 0, 1)).reshape(shape)


def _attend(mask: Parts, scale: float, dropout_p: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    pattern, bias = mask.pattern, mask.values
    bias = bias if bias.dtype in (torch.bool, q.dtype) else bias.to(q.dtype)
    is_fused = (
        fused.serves(q) and q.numel() and v.numel() and (pattern.is_owned or not is_symbolic())
    )
    if not is_fused:
        return _by_primitives(pattern, scale, bias, dropout_p, q, k, v)
    count = math.prod(q.shape[:-2]) * mask.count
    kept = F.dropout(q.new_ones(count), dropout_p) if dropout_p else None
    return fused_attention(_by_primitives, pattern, scale, bias, kept, q, k, v)  # type: ignore[no-any-return]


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


def _warn_if_all_hidden(bias: Tensor) -> None:
    """Warn of an additive mask that lost its zeros, unless looking would make the host wait."""
    if is_gpu(bias) or bias.is_meta or is_symbolic() or not bias.numel():
        return
    bias = bias.detach()
    if bias[(0,) * bias.dim()].item() <= _HIDING_BIAS and bias.max().item() <= _HIDING_BIAS:
        warnings.warn(
            "Every stored entry of this attention mask hides its position, and a sparse mask also "
            "hides all that it does not store. to_sparse() drops the zeros of an additive mask, "
            "which are the positions to keep: convert `mask == 0` instead.",
            stacklevel=formulas.stack_level(),
        )


@operator(
    "attention",
    mode=["scaled_dot_product_attention"],
    autocast=always,
    has_masks=True,
    title="`F.scaled_dot_product_attention`, with a sparse mask",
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
    """Attend to the mask's entries: the true ones if it is Boolean, else all, with it as bias."""
    if isinstance(query, Parts) or isinstance(key, Parts) or isinstance(value, Parts):
        raise NotImplementedError(
            "query, key and value must be dense; only attn_mask may be sparse"
        )
    assert isinstance(attn_mask, Parts)
    if is_causal:
        raise RuntimeError("attn_mask must not be set when is_causal=True")
    dtype = shared(query, key, value)
    require_same_device(query, attn_mask)
    is_boolean = attn_mask.dtype is torch.bool
    if not (dtype.is_floating_point and (is_boolean or attn_mask.dtype.is_floating_point)):
        raise NotImplementedError(
            "attention needs floating-point operands and a Boolean or floating-point mask, "
            f"not {dtype} and {attn_mask.dtype}"
        )
    if not is_boolean:
        _warn_if_all_hidden(attn_mask.values)
    if enable_gqa:
        key, value = _grouped(query, key), _grouped(query, value)
    shape = _scores_shape(query, key, value, attn_mask)
    wide, batch = torch.promote_types(dtype, torch.float32), shape[:-2]
    heads = [x if x.dtype is wide else x.to(wide) for x in (query, key, value)]
    heads = [x if x.shape[:-2] == batch else x.expand(*batch, *x.shape[-2:]) for x in heads]
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    if attn_mask.shape == shape[-2:]:
        out = _attend(_matrix(attn_mask), scale, dropout_p, *heads)
    else:
        heads = [x.flatten(0, -2) for x in heads]
        out = _attend(_stacked(attn_mask, shape), scale, dropout_p, *heads)
        out = out.reshape(*shape[:-1], value.shape[-1])
    return out.to(dtype)
