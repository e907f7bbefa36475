"""The dense tensor that sparse parts stand for."""

import torch
from torch import Tensor

from .._primitives import calls
from .._torch.arrays import unmarked_view
from .convert import convert
from .elements import elements
from .parts import BY_COLUMNS, COO, CSR, TRANSPOSED, Parts


def densify(parts: Parts) -> Tensor:
    if parts.layout in BY_COLUMNS:
        by_rows = parts.format._replace(layout=TRANSPOSED[parts.layout], index_dtype=torch.int64)
        parts = elements(parts) if parts.batch else convert(parts, by_rows)
    dense = calls.to_dense(parts.pattern, parts.values)
    if parts.layout not in (COO, CSR):
        dense = dense.transpose(1, 2).contiguous()  # each block's rows join the matrix's rows
    return dense if dense.shape == parts.shape else unmarked_view(dense, parts.shape)
