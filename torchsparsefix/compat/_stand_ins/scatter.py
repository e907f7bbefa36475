"""torch_scatter's ``scatter_*`` functions, which reduce `src` along `dim` by an index.

`index` broadcasts to `src`, and a vector runs along `dim`. The result has `dim_size` groups there,
or as many as the index needs. What `out` holds takes part in the reduction.
"""

import math

import torch
from torch import Tensor

from ..._layouts.parts import HALVES, is_inexact
from .groups import Groups, widened

Out = Tensor | None
Size = int | None


def _groups(src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size) -> Groups:
    if out is None:
        return Groups(src, index, dim, None if dim_size is None else int(dim_size))
    groups = Groups(src, index, dim, out.size(dim))
    require_fit(out, groups.shape, src.dtype)
    return groups


def require_fit(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Raise unless `out` has this shape and dtype."""
    if out.shape != shape or out.dtype != dtype:
        raise RuntimeError(
            f"argument 'out' must be {dtype} of shape {tuple(shape)}, "
            f"not {out.dtype} of shape {tuple(out.shape)}"
        )


def _require_floats(name: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{name} needs floating-point numbers, not {src.dtype}")


def _written(result: Tensor, out: Out) -> Tensor:
    return result if out is None else out.copy_(result)


def _corner(out: Tensor, src: Tensor, dim: int) -> Tensor:
    """Cut `out` to the sizes of `src`, except along `dim`."""
    for other, (have, need) in enumerate(zip(out.shape, src.shape, strict=False)):
        if have > need and dim not in (other, other - src.dim()):
            out = out.narrow(other, 0, need)
    return out


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None
) -> Tensor:
    """Sum each group. `out` may be larger than `src` in the other dimensions too."""
    if out is not None and (corner := _corner(out, src, dim)) is not out:
        scatter_sum(src, index, dim, corner)
        return out
    groups = _groups(src, index, dim, out, dim_size)
    if out is None:
        return groups.sum(src)
    if src.dtype in HALVES or (groups.is_native(src) and out.numel() <= src.numel()):
        return out.add_(groups.sum(src))
    return out.scatter_add_(groups.dim, groups.index, src)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None
) -> Tensor:
    """Multiply each group. An empty one gives 1."""
    product = _groups(src, index, dim, out, dim_size).product(src)
    return product if out is None else out.copy_(out.clone() * product)


def mean(src: Tensor, index: Tensor, dim: int, out: Out, dim_size: Size, rounding: str) -> Tensor:
    """Average each group, with this rounding for integers."""
    groups = _groups(src, index, dim, out, dim_size)
    total = groups.sum(widened(src) if is_inexact(src.dtype) else src.long())
    total, count = total if out is None else total + out, groups.count().clamp(min=1)
    result = total / count if is_inexact(src.dtype) else total.div(count, rounding_mode=rounding)
    return _written(result.to(src.dtype), out)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None
) -> Tensor:
    """Average each group. An empty one gives 0, and integers round down."""
    return mean(src, index, dim, out, dim_size, "floor")


def _extreme(groups: Groups, src: Tensor, out: Out, minimum: bool) -> tuple[Tensor, Tensor]:
    best, place = groups.extreme(src, minimum)
    if out is None:
        return best, place
    length = src.shape[groups.dim]
    wins = (place < length) & ((best < out if minimum else best > out) | best.isnan())
    return out.copy_(best.where(wins, out)), place.where(wins, length)


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None
) -> tuple[Tensor, Tensor]:
    """Return each group's minimum and its first position; 0 and ``src.size(dim)`` if empty."""
    return _extreme(_groups(src, index, dim, out, dim_size), src, out, True)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Out = None, dim_size: Size = None
) -> tuple[Tensor, Tensor]:
    """Return each group's maximum and its first position; 0 and ``src.size(dim)`` if empty."""
    return _extreme(_groups(src, index, dim, out, dim_size), src, out, False)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Out = None,
    dim_size: Size = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce each group by "sum", "add", "mul", "mean", "min" or "max"."""
    if reduce in ("min", "max"):
        return _extreme(_groups(src, index, dim, out, dim_size), src, out, reduce == "min")[0]
    functions = {"sum": scatter_sum, "add": scatter_sum, "mul": scatter_mul, "mean": scatter_mean}
    if reduce not in functions:
        raise ValueError(f"reduce must be one of {(*functions, 'min', 'max')}, not {reduce!r}")
    return functions[reduce](src, index, dim, out, dim_size)


def _peaks(groups: Groups, src: Tensor) -> Tensor:
    """Return each group's maximum, to subtract before `exp`. An empty one gives -inf."""
    data = src.detach()
    return data.new_full(groups.shape, -math.inf).scatter_reduce(
        groups.dim, groups.index, data, "amax"
    )


def _centred(name: str, src: Tensor, index: Tensor, dim: int, size: Size) -> tuple[Groups, Tensor]:
    _require_floats(name, src)
    groups, wide = _groups(src, index, dim, None, size), widened(src)
    return groups, wide - groups.spread(_peaks(groups, wide).nan_to_num(0, 0, 0))


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: Size = None) -> Tensor:
    """Take the softmax within each group."""
    groups, centred = _centred("scatter_softmax", src, index, dim, dim_size)
    weights = centred.exp()
    return (weights / groups.spread(groups.sum(weights))).to(src.dtype)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: Size = None
) -> Tensor:
    """Take the logarithm of the softmax within each group. No denominator is below `eps`."""
    groups, centred = _centred("scatter_log_softmax", src, index, dim, dim_size)
    return (centred - groups.spread(groups.sum(centred.exp()).clamp(min=eps).log())).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Out = None,
    dim_size: Size = None,
    eps: float = 1e-12,
) -> Tensor:
    """Take the log-sum-exp of each group. An empty one gives 0. `eps` is not needed."""
    _require_floats("scatter_logsumexp", src)
    groups, wide = _groups(src, index, dim, out, dim_size), widened(src)
    peaks = _peaks(groups, wide)
    peaks = (peaks if out is None else peaks.maximum(out.detach())).nan_to_num(0, 0, 0)
    total = groups.sum((wide - groups.spread(peaks)).exp())
    total = total + (groups.count() == 0 if out is None else (out - peaks).exp())
    is_masked = total == 0  # all terms are -inf, and get no gradient
    result = (total.masked_fill(is_masked, 1).log() + peaks).masked_fill(is_masked, -math.inf)
    return _written(result.to(src.dtype), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Out = None,
    dim_size: Size = None,
    unbiased: bool = True,
) -> Tensor:
    """Take the standard deviation of each group. Where it is 0, so is the gradient.

    What `out` holds is added to the sum of squares.
    """
    groups = _groups(src, index, dim, out, dim_size)
    wide = widened(src) if src.is_floating_point() else src * torch.ones((), device=src.device)
    count = groups.count().clamp(min=1)
    squares = groups.sum((wide - groups.spread(groups.sum(wide) / count)).square())
    variance = (squares if out is None else squares + out) / (count - int(unbiased)).clamp(min=1)
    is_flat = variance == 0
    result = variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
    return _written(result.to(src.dtype), out) if src.is_floating_point() else result
