"""A batched product as one product of two matrices, with no operand repeated.

A batch dimension that the left operand has joins its rows, and one that only the right operand has
joins its columns. One that both have also joins the inner dimension, which makes the left matrix
block diagonal.
"""

from torch import Tensor

from ..._layouts.elements import broadcast, broadcast_shapes, elements, regroup, with_dims
from ..._layouts.parts import Parts, Shape, from_coordinates
from ..._primitives.facts import VALID
from ..._primitives.indexing import unravel


class Batches:
    """Turns the operands of these shapes into matrices, and their product back into a batch."""

    def __init__(self, a_shape: Shape, b_shape: Shape) -> None:
        batch = broadcast_shapes(a_shape[:-2], b_shape[:-2])
        self.shape = (*batch, a_shape[-2], b_shape[-1])
        self.a_shape, self.b_shape = (with_dims(s, len(self.shape)) for s in (a_shape, b_shape))
        row, col = len(batch), len(batch) + 1
        tall = [dim for dim in range(row) if self.a_shape[dim] != 1]
        shared = [dim for dim in tall if self.b_shape[dim] != 1]
        self.rows = [*tall, row]
        self.cols = [*(dim for dim in range(row) if dim not in tall), col]
        self.a_inner, self.b_inner = [*shared, col], [*shared, row]

    def left(self, a: Parts) -> Parts:
        return regroup(broadcast(a, self.a_shape), [self.rows, self.a_inner])

    def right(self, b: Parts) -> Parts:
        return regroup(broadcast(b, self.b_shape), [self.b_inner, self.cols])

    def right_dense(self, b: Tensor) -> Tensor:
        """Permute `b` so that the dimensions which make up the inner one come first."""
        return b[(None,) * (len(self.shape) - b.dim())].permute(self.rows + self.cols)

    def _sizes(self, dims: list[int]) -> list[int]:
        return [self.shape[dim] for dim in dims]

    def result(self, matrix: Parts) -> Parts:
        matrix = elements(matrix)
        rows, cols = matrix.pattern.indices
        coords = rows.new_empty(len(self.shape), rows.shape[0])
        coords[self.rows] = unravel(rows, self._sizes(self.rows))
        coords[self.cols] = unravel(cols, self._sizes(self.cols))
        return from_coordinates(coords, matrix.values, self.shape, VALID)

    def result_dense(self, matrix: Tensor) -> Tensor:
        order = self.rows + self.cols
        grouped = matrix.reshape(self._sizes(order))
        return grouped.movedim(tuple(range(len(order))), tuple(order)).contiguous()
