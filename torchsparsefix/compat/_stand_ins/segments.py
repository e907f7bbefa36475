"""torch_scatter's ``segment_*`` and ``gather_*`` functions, for groups that are stretches.

They act along the last dimension of `index` or `indptr`, whose other dimensions broadcast. A "coo"
function takes each element's group, and what `out` holds takes part in the reduction. A "csr"
function takes the offsets of the groups, and overwrites `out`.
"""

import torch
from torch import Tensor

from . import scatter
from .groups import Groups, bounded, can_read, require_indices
from .scatter import Out, Size, require_fit

_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def _last(name: str, index: Tensor, src: Tensor) -> int:
    require_indices(name, index)
    if not 0 < index.dim() <= src.dim():
        raise RuntimeError(
            f"argument '{name}' must have 1 to {src.dim()} dimensions, as 'src' allows, "
            f"not {index.dim()}"
        )
    return index.dim() - 1


def _reduced(src: Tensor, index: Tensor, out: Out, size: Size, reduce: str) -> tuple[Tensor, ...]:
    """Return the reduction, and for an extreme its positions too."""
    arguments = src, index, _last("index", index, src), out, size
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {_REDUCTIONS}, not {reduce!r}")
    if reduce in ("min", "max"):
        return (scatter.scatter_min if reduce == "min" else scatter.scatter_max)(*arguments)
    is_mean = reduce == "mean"
    return (scatter.mean(*arguments, "trunc") if is_mean else scatter.scatter_sum(*arguments),)


def _stretches(indptr: Tensor, length: int) -> Tensor:
    """Number each element's stretch from 1, with one more before the first and after the last."""
    *batch, count = indptr.shape
    ends = indptr.new_zeros(*batch, 1), indptr.new_full((*batch, 1), length)
    lengths = indptr.diff(prepend=ends[0], append=ends[1]).long()
    if can_read(indptr) and bool((lengths < 0).any()):
        is_wrong = (lengths[..., :-1] < 0) | (indptr > length)
        place = is_wrong.nonzero()[0].tolist()
        raise RuntimeError(
            f"indptr{place} is {int(indptr[tuple(place)])}, but offsets must rise from 0 or more "
            f"to {length} at most"
        )
    total = ends[0].numel()
    found = torch.repeat_interleave(lengths.flatten(), output_size=total * length)
    return (found if total == 1 else found % (count + 1)).view(*batch, length)


def _reduced_stretches(src: Tensor, indptr: Tensor, out: Out, reduce: str) -> tuple[Tensor, ...]:
    dim = _last("indptr", indptr, src)
    count = max(indptr.shape[-1] - 1, 0)
    found = _reduced(src, _stretches(indptr, src.shape[dim]), None, count + 2, reduce)
    result, *places = (x.narrow(dim, 1, count).contiguous() for x in found)
    if out is not None:
        require_fit(out, result.shape, src.dtype)
    return result if out is None else out.copy_(result), *places


def segment_coo(
    src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each group by "sum", "add", "mean", "min" or "max". `index` need not be sorted."""
    return _reduced(src, index, out, dim_size, reduce)[0]


def segment_sum_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Tensor:
    """Sum each group."""
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None) -> Tensor:
    """Average each group. An empty one gives 0, and integers round toward zero."""
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None
) -> tuple[Tensor, ...]:
    """Return each group's minimum and its first position, as `scatter_min` does."""
    return _reduced(src, index, out, dim_size, "min")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Out = None, dim_size: Size = None
) -> tuple[Tensor, ...]:
    """Return each group's maximum and its first position, as `scatter_max` does."""
    return _reduced(src, index, out, dim_size, "max")


def segment_csr(src: Tensor, indptr: Tensor, out: Out = None, reduce: str = "sum") -> Tensor:
    """Reduce from each offset to the next, by "sum", "add", "mean", "min" or "max"."""
    return _reduced_stretches(src, indptr, out, reduce)[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    """Sum from each offset to the next."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    """Average from each offset to the next. Integers round toward zero."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Out = None) -> tuple[Tensor, ...]:
    """Return each stretch's minimum and its first position, as `scatter_min` does."""
    return _reduced_stretches(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Out = None) -> tuple[Tensor, ...]:
    """Return each stretch's maximum and its first position, as `scatter_max` does."""
    return _reduced_stretches(src, indptr, out, "max")


def gather_coo(src: Tensor, index: Tensor, out: Out = None) -> Tensor:
    """Give each element what `src` holds for its group."""
    dim = _last("index", index, src)
    shape = (*src.shape[:dim], index.shape[-1], *src.shape[dim + 1 :])
    like = torch.empty((), device=index.device).expand(shape)
    result = Groups(like, index, dim, src.shape[dim]).spread(src)
    if out is not None:
        require_fit(out, shape, src.dtype)
    return result if out is None else out.copy_(result)


def gather_csr(src: Tensor, indptr: Tensor, out: Out = None) -> Tensor:
    """Repeat each element of `src` from its offset to the next. The rest of `out` is kept."""
    dim = _last("indptr", indptr, src)
    count = max(indptr.shape[-1] - 1, 0)
    if count != src.shape[dim]:
        raise RuntimeError(f"'indptr' has {count} groups, but 'src' has {src.shape[dim]}")
    length = max(bounded(indptr[..., -1:], None) - 1, 0) if out is None else out.shape[dim]
    index = _stretches(indptr, length)
    zeros = src.new_zeros(*src.shape[:dim], 1, *src.shape[dim + 1 :])
    result = gather_coo(torch.cat([zeros, src, zeros], dim), index)
    if out is None:
        return result
    require_fit(out, result.shape, src.dtype)
    is_covered = (index > 0) & (index <= count)
    return out.copy_(result.where(is_covered[(...,) + (None,) * (src.dim() - dim - 1)], out))
