"""The dense tensor that a sparse one stands for."""

import torch
from torch import Tensor

from .._layouts.autograd import unwrap
from .._layouts.convert import convert
from .._layouts.elements import elements
from .._layouts.parts import BY_COLUMNS, COO, CSR, TRANSPOSED, Parts, is_sparse
from .._primitives import calls


def densify(parts: Parts) -> Tensor:
    if parts.layout in BY_COLUMNS:
        by_rows = parts.format._replace(layout=TRANSPOSED[parts.layout], index_dtype=torch.int64)
        parts = elements(parts) if parts.batch else convert(parts, by_rows)
    dense = calls.to_dense(*parts.pattern, parts.values)
    if parts.layout not in (COO, CSR):
        dense = dense.transpose(1, 2).contiguous()  # each block's rows join the matrix's rows
    # Nothing else holds `dense`, so the result need not be marked as a view of it.
    return dense if dense.shape == parts.shape else torch.ops.aten._unsafe_view(dense, parts.shape)


def to_dense(a: Tensor) -> Tensor:
    return densify(unwrap(a)) if is_sparse(a) else a
