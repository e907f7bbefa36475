"""Reductions over the elements that an index puts into one group, which torch_scatter is made of.

Each is defined in dense torch calls. Those serve GPUs, compilers, `torch.func`, tensor subclasses
and small inputs. A large CPU tensor is seen as rows with one group each, and takes our primitives.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._autograd.node import Rule, record
from ..._autograd.saving import save
from ..._layouts.parts import DTYPES, HALVES
from ..._primitives import calls
from ..._primitives.backends import has_gpu_routes
from ..._primitives.owned import index_dtype
from ..._primitives.pattern import Pattern
from ..._torch.state import is_in_forward_mode, is_symbolic, is_tracing, is_transforming
from .._functions import ordinary

# Below this many elements, the Python around a primitive costs more than the primitive saves.
_FEWEST_NATIVE = 1 << 16


def can_read(x: Tensor) -> bool:
    """Return True if the host can look at `x` without waiting or disturbing a tracer."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return False
    return not (is_transforming() or is_tracing() or is_symbolic())


def require_indices(name: str, index: Tensor) -> None:
    """Raise unless `index` is a tensor of int32 or int64."""
    if not isinstance(index, Tensor):
        raise TypeError(f"argument '{name}' must be a tensor, not {type(index).__name__}")
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"argument '{name}' must be int32 or int64, not {index.dtype}")


def _aligned(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Give `index` as many dimensions as `src`. A vector runs along `dim`; others lead."""
    leading = dim if index.dim() == 1 else 0
    return index[(None,) * leading + (...,) + (None,) * (src.dim() - index.dim() - leading)]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand the index `src` to the shape of `other`. A vector runs along `dim`."""
    return _aligned(src, other, dim % max(other.dim(), 1)).expand(other.shape)


def bounded(index: Tensor, size: int | None) -> int:
    """Return the number of groups, and raise for an index outside them. A GPU asserts instead."""
    if index.numel() == 0 or (size is not None and not can_read(index)):
        return 0 if size is None else size
    least, most = map(int, index.aminmax())
    size = max(most + 1, 0) if size is None else size
    if least < 0 or most >= size:
        place = ((index < 0) | (index >= size)).nonzero()[0].tolist()
        raise RuntimeError(
            f"index{place} is {int(index[tuple(place)])}, out of bounds for size {size}"
        )
    return size


def widened(x: Tensor) -> Tensor:
    """Return `x` in a dtype in which sums are accurate."""
    return x.float() if x.dtype in HALVES else x


class Groups:
    """Says for each element of `src` where along `dim` of the result it goes.

    `keys` is the index with length 1 in each other dimension along which it does not change.
    """

    def __init__(self, src: Tensor, index: Tensor, dim: int, size: int | None) -> None:
        require_indices("index", index)
        shape = src.shape
        if not -len(shape) <= dim < len(shape):
            raise IndexError(f"dim is {dim}, but 'src' has {len(shape)} dimensions")
        self.dim = dim = dim % len(shape)
        keys = _aligned(index, src, dim)
        pairs = zip(keys.shape, shape, strict=False)
        if keys.dim() != len(shape) or any(a != 1 and a != b for a, b in pairs):
            raise RuntimeError(
                f"an index of shape {tuple(index.shape)} does not broadcast to the shape "
                f"{tuple(shape)} of 'src' along dimension {dim}"
            )
        if index.dim() > 1 and can_read(index):
            for other in range(keys.dim()):
                if keys.stride(other) == 0 and keys.shape[other] > 1:
                    keys = keys.narrow(other, 0, 1)
        is_same = keys.numel() == index.numel()  # so that an error gives the caller's position
        self.size = bounded(index if is_same else keys, size)
        self.keys = keys.long().expand(*keys.shape[:dim], shape[dim], *keys.shape[dim + 1 :])
        self.index = self.keys.expand(shape)
        self.shape = self._resized(shape)

    def _resized(self, shape: torch.Size) -> tuple[int, ...]:
        return *shape[: self.dim], self.size, *shape[self.dim + 1 :]

    def is_native(self, src: Tensor) -> bool:
        """Return True if our primitives should reduce `src`."""
        return (
            can_read(self.keys)
            and type(src) in (Tensor, torch.nn.Parameter)
            and src.numel() >= _FEWEST_NATIVE
            and not has_gpu_routes(src)
            and src.dtype in DTYPES
            and not src.is_complex()  # whose infinities a product by 1 would spoil
            and not is_in_forward_mode()
        )

    def _order(self) -> list[int]:
        """List the other dimensions along which the keys change, then `dim`, then the rest."""
        others = [x for x in range(self.keys.dim()) if x != self.dim]
        batch = [x for x in others if self.keys.shape[x] != 1]
        return [*batch, self.dim, *(x for x in others if x not in batch)]

    def _as_rows(self, src: Tensor) -> tuple[Pattern, Tensor, Tensor]:
        """Return the sparse matrix that has a 1 at each row's group, and `src` as such rows."""
        order = self._order()
        keys = ordinary(self.keys).permute(order).reshape(-1, src.shape[self.dim])
        if len(keys) > 1:
            keys = keys + torch.arange(len(keys), device="cpu")[:, None] * self.size
        height, count = keys.numel(), len(keys) * self.size
        by_row = Pattern(torch.arange(height + 1, device="cpu"), keys.flatten(), (height, count))
        ones = torch.ones(height, dtype=src.dtype, device="cpu")
        return by_row, ones, src.permute(order).reshape(height, -1)

    def _from_rows(self, rows: Tensor) -> Tensor:
        order = self._order()
        shaped = rows.view([self.shape[x] for x in order])
        return shaped.movedim(list(range(len(order))), order).contiguous()

    def count(self) -> Tensor:
        """Count the elements of each group, in a shape that broadcasts to the result's."""
        zeros = self.keys.new_zeros(self._resized(self.keys.shape))
        return zeros.scatter_add_(self.dim, self.keys, self.keys.new_ones(()).expand_as(self.keys))

    def spread(self, values: Tensor) -> Tensor:
        """Give each element what `values` holds for its group."""
        if self.keys.numel() == self.keys.shape[self.dim]:
            return values.index_select(self.dim, self.keys.flatten())
        return values.gather(self.dim, self.index)

    def sum(self, src: Tensor) -> Tensor:
        """Sum each group."""
        if self.is_native(src):
            return self._from_rows(calls.spmm(*self._as_rows(src), transpose=True))
        wide = widened(src)
        return wide.new_zeros(self.shape).scatter_add_(self.dim, self.index, wide).to(src.dtype)

    def product(self, src: Tensor) -> Tensor:
        """Multiply each group. An empty one gives 1."""
        wide = widened(src)
        ones = wide.new_ones(self.shape)
        return ones.scatter_reduce(self.dim, self.index, wide, "prod").to(src.dtype)

    def extreme(self, src: Tensor, minimum: bool) -> tuple[Tensor, Tensor]:
        """Return each group's extreme and its first position, which gets all of the gradient.

        An empty group gives 0, at the position past the end. So does a maximum of -inf and a
        minimum of inf: programs mask elements in that way, and then subtract the result. NaN wins.
        """
        length = src.shape[self.dim]
        if src.is_complex():
            raise RuntimeError(f"{src.dtype} has no maximum or minimum")
        if length == 0:
            return self.sum(src), self.keys.new_zeros(self.shape)
        src = src[...]  # forms messages that `geometric.accelerate` has deferred
        find = self._native_extreme if self.is_native(src) else self._dense_extreme
        best, place = find(src, minimum)
        if not src.is_floating_point():
            return best, place
        is_masked = best == (math.inf if minimum else -math.inf)
        if can_read(best) and not is_masked.any():
            return best, place
        return best.masked_fill(is_masked, 0), place.masked_fill(is_masked, length)

    def _dense_extreme(self, src: Tensor, minimum: bool) -> tuple[Tensor, Tensor]:
        dim, length, data = self.dim, src.shape[self.dim], src.detach()
        best = data.new_zeros(self.shape).scatter_reduce(
            dim, self.index, data, "amin" if minimum else "amax", include_self=False
        )
        wins = (data == self.spread(best)) | data.isnan()
        places = _aligned(torch.arange(length, device=src.device), src, dim).where(wins, length)
        place = places.new_full(self.shape, length).scatter_reduce(dim, self.index, places, "amin")
        best = src.gather(dim, place.clamp(max=length - 1))
        return best.masked_fill(place == length, 0), place

    def _native_extreme(self, src: Tensor, minimum: bool) -> tuple[Tensor, Tensor]:
        by_row, ones, rows = self._as_rows(src)
        length, height = src.shape[self.dim], len(rows)
        best, row = record(_EXTREME, rows, *calls.transpose(by_row, ones), minimum)
        place = row if height == length else (row % length).masked_fill_(row == height, length)
        return self._from_rows(best), self._from_rows(place)


def _winners(
    ctx: Any, rows: Tensor, members: Pattern, ones: Tensor, minimum: bool
) -> tuple[Tensor, Tensor]:
    """Return each group's extremes and their rows, or the number of rows for an empty group."""
    ctx.shape, height = rows.shape, len(rows)
    entry = calls.spmm_extreme(members, ones, rows, minimum=minimum, positions=True)
    row = calls.gather(members.indices - height, entry.flatten()).view_as(entry).add_(height)
    if ctx.needs_input_grad[0]:
        save(ctx, row.to(index_dtype(height), copy=True))  # since the caller may write to `row`
    return calls.spmm_extreme(members, ones, rows, minimum=minimum), row


def _to_winners(ctx: Any, grad: Tensor, row: Tensor) -> tuple[Tensor]:
    """Put the gradient into zeros from our allocator, which are far quicker to touch."""
    height, width = ctx.shape
    nothing = Pattern(None, row.new_empty(1, 0, dtype=torch.long), (height + 1,))
    zeros = calls.to_dense(nothing, grad.new_empty(0, width))
    return (zeros.scatter_(0, row.long(), grad)[:height],)


_EXTREME = Rule(_winners, _to_winners)
