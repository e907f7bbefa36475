"""Sparse times sparse, with matrices or batches of them."""

import torch

from ..._layouts.convert import convert
from ..._layouts.elements import elements
from ..._layouts.merge import widest_index_dtype
from ..._layouts.parts import CSR, Format, Parts, from_coordinates
from ..._primitives import calls
from ..._primitives.facts import VALID
from ..._primitives.pattern import COALESCED
from .batches import Batches

# Row pointers and work arrays cost memory by the dimension. When one is longer than this, and than
# the number of entries, only the rows and columns in use are kept.
_SHORT_DIMENSION = 1 << 20


def sparse_sparse(a: Parts, b: Parts) -> Parts:
    """Multiply two sparse matrices or batches, into new CSR or COO arrays."""
    if len(a.shape) == len(b.shape) == 2:
        if _is_sprawling(a, b):
            return _relabelled_product(elements(a, 0), elements(b, 0))
        return _row_product(a, b)
    batches = Batches(a.shape, b.shape)
    a, b = batches.left(a), batches.right(b)  # these may have over 2^63 positions
    return batches.result((_relabelled_product if _is_sprawling(a, b) else _row_product)(a, b))


def _is_sprawling(a: Parts, b: Parts) -> bool:
    """Return True if an array as long as a dimension would dwarf the entries."""
    return max(*a.shape, *b.shape) > max(_SHORT_DIMENSION, a.values.numel() + b.values.numel())


def _row_product(a: Parts, b: Parts) -> Parts:
    index_dtype = widest_index_dtype(a, b)
    a, b = (convert(x, Format(CSR, index_dtype=index_dtype)).canonical() for x in (a, b))
    pattern, values = calls.spgemm(a.pattern, a.values, b.pattern, b.values)
    return Parts(CSR, pattern.shape, pattern, values)


def _relabelled_product(a: Parts, b: Parts) -> Parts:
    """Multiply COO matrices after numbering the rows and columns in use from 0."""
    (a_rows, a_cols), (b_rows, b_cols) = a.pattern.indices, b.pattern.indices
    rows, a_rows = a_rows.unique(return_inverse=True)
    cols, b_cols = b_cols.unique(return_inverse=True)
    inner, labels = torch.cat([a_cols, b_rows]).unique(return_inverse=True)
    a_cols, b_rows = labels.split([a_cols.shape[0], b_rows.shape[0]])
    left = from_coordinates(torch.stack([a_rows, a_cols]), a.values, (len(rows), len(inner)), VALID)
    right = from_coordinates(
        torch.stack([b_rows, b_cols]), b.values, (len(inner), len(cols)), VALID
    )
    product = elements(_row_product(left, right))
    row, col = product.pattern.indices
    coords = torch.stack([rows[row], cols[col]])
    return from_coordinates(coords, product.values, (a.shape[0], b.shape[1]), COALESCED)
