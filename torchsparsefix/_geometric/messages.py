"""Messages as formulas in the nodes' rows, and the sparse products that reduce them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._layouts.parts import HALVES
from .._primitives.pattern import Pattern
from . import products
from .kernels import scale_heads


class Messages(NamedTuple):
    """The product of ``tables[k][indices[k]]`` for one or two k, times a factor by edge and head.

    A table is (nodes, width), and `factor` is (edges, heads) or None. Nothing else holds them, so
    they cannot change. As a tensor, the messages have `shape`, with the edges along `dim`.
    """

    tables: tuple[Tensor, ...]
    indices: tuple[Tensor, ...]
    factor: Tensor | None
    shape: tuple[int, ...]
    dim: int
    dtype: torch.dtype

    @staticmethod
    def gathered(source: Tensor, index: Tensor, dim: int) -> "Messages":
        """Describe ``source.index_select(dim, index)``."""
        table = source.movedim(dim, 0).clone(memory_format=torch.contiguous_format).flatten(1)
        shape = *source.shape[:dim], index.shape[0], *source.shape[dim + 1 :]
        index = index.to(torch.int64, copy=True)
        return Messages((table,), (index,), None, shape, dim, source.dtype)

    @property
    def edges(self) -> int:
        return self.shape[self.dim]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[: self.dim] + self.shape[self.dim + 1 :]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """The tensors that may need gradients."""
        return self.tables if self.factor is None else (*self.tables, self.factor)

    def with_operands(self, operands: Sequence[Tensor]) -> "Messages":
        count = len(self.tables)
        factor = None if self.factor is None else operands[count]
        return self._replace(tables=tuple(operands[:count]), factor=factor)

    def as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.dim, 0).flatten(1)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, self.row_shape).movedim(0, self.dim)

    def elements(self) -> Tensor:
        """Form the messages."""
        pairs = zip(self.tables, self.indices, strict=True)
        rows = functools.reduce(torch.mul, (x.index_select(0, index) for x, index in pairs))
        if self.factor is not None:
            rows = scale_heads(rows, self.factor)
        return self.from_rows(rows).to(self.dtype).contiguous()

    # Each of the methods below returns None for a result that it cannot describe or compute.

    def reshaped(self, shape: tuple[int, ...]) -> "Messages | None":
        keeps_edges = self.dim == 0 and len(shape) > 1 and shape[0] == self.edges
        return self._replace(shape=shape) if keeps_edges else None

    def scaled(self, factor: Tensor, dtype: torch.dtype) -> "Messages | None":
        """Multiply by a tensor that broadcasts to the messages, and is constant in each head."""
        sizes = (1,) * (len(self.shape) - factor.dim()) + factor.shape
        if len(sizes) > len(self.shape) or any(
            size not in (1, full) for size, full in zip(sizes, self.shape, strict=True)
        ):
            return None
        factor = factor.reshape(sizes).movedim(self.dim, 0)
        while factor.dim() > 1 and factor.shape[-1] == 1:
            factor = factor.squeeze(-1)
        heads = self.row_shape[: factor.dim() - 1]
        if math.prod(heads) == math.prod(self.row_shape):
            return None
        wide = torch.promote_types(dtype, torch.float32)
        factor = factor.expand(self.edges, *heads).to(
            self.tables[0].device, wide, copy=True, memory_format=torch.contiguous_format
        )
        return self._times_factor(factor.view(self.edges, -1), dtype)

    def times(self, other: "Messages") -> "Messages | None":
        """Multiply the rows of one end of each edge by those of the other."""
        if len(self.tables + other.tables) > 2 or (self.shape, self.dim) != (
            other.shape,
            other.dim,
        ):
            return None
        both = self._replace(
            tables=self.tables + other.tables, indices=self.indices + other.indices
        )
        return both._times_factor(other.factor, torch.promote_types(self.dtype, other.dtype))

    def _times_factor(self, factor: Tensor | None, dtype: torch.dtype) -> "Messages | None":
        if factor is not None and self.factor is not None:
            few, many = sorted((factor, self.factor), key=lambda x: x.shape[1])
            if many.shape[1] % few.shape[1]:
                return None
            factor = scale_heads(many, few)
        return self._replace(factor=self.factor if factor is None else factor, dtype=dtype)

    def summed(self, kept: int) -> Tensor | None:
        """Sum the products of two rows over all but the first `kept` dimensions."""
        heads = math.prod(self.shape[1:kept])
        is_by_head = self.factor is None or heads % self.factor.shape[1] == 0
        if len(self.tables) != 2 or self.dim != 0 or not is_by_head:
            return None
        x, y, *factor = self._wide_operands()
        edges = Pattern(None, torch.stack(self.indices), (x.shape[0], y.shape[0]))
        dots = products.sddmm(edges, x, y, heads)
        dots = scale_heads(dots, *factor) if factor else dots
        return dots.view(self.shape[:kept]).to(self.dtype)

    def reduced(self, targets: Tensor, initial: Tensor, reduce: str) -> Tensor | None:
        """Reduce the messages of each target by "sum", "amax" or "amin", into `initial`'s shape.

        An extreme takes `initial` where there is no message.
        """
        # Half-precision products are rounded before they compare, which makes more ties.
        has_rounded_ties = reduce != "sum" and self.factor is not None and self.dtype in HALVES
        if len(self.tables) != 1 or has_rounded_ties:
            return None
        table, *factor = self._wide_operands()
        values = factor[0] if factor else table.new_ones(self.edges, 1)
        shape = initial.shape[self.dim], table.shape[0]
        edges = Pattern(None, torch.stack([targets, *self.indices]), shape)
        if reduce == "sum":
            rows = products.spmm(edges, values, table)
        else:
            start = self.as_rows(initial).to(table.dtype)
            rows = products.extreme(edges, values, table, start, minimum=reduce == "amin")
        return self.from_rows(rows).to(self.dtype)

    def _wide_operands(self) -> list[Tensor]:
        return [x.to(torch.promote_types(self.dtype, torch.float32)) for x in self.operands]
