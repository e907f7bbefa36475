"""Turns a kernel's refusal into a message that names the argument at fault."""

from collections.abc import Iterable

from torch import Tensor

from .._primitives.faults import compressed_fault, coordinate_fault
from .._torch.arrays import coo_indices
from .._torch.subclass import Operand
from .parts import BY_COLUMNS, COO, is_sparse
from .tensors import compressed_arrays, compressed_grid


def _fault(tensor: Tensor) -> str | None:
    if tensor.layout is COO:
        return coordinate_fault(coo_indices(tensor), tensor.shape[: tensor.sparse_dim()])
    pointers, indices, values = compressed_arrays(tensor)
    try:
        grid = compressed_grid(tensor.layout, tensor.shape, indices, values)
    except RuntimeError as error:
        return str(error)
    by_columns = tensor.layout in BY_COLUMNS
    names = ("ccol_indices", "row_indices") if by_columns else ("crow_indices", "col_indices")
    return compressed_fault(pointers, indices, grid, names)


def raise_if_invalid(operator: str, arguments: Iterable[tuple[str, object]]) -> None:
    for name, value in arguments:
        for item in value if isinstance(value, list | tuple) else (value,):
            if not isinstance(item, Operand) and is_sparse(item) and (fault := _fault(item)):
                message = f"{operator}: argument '{name}' is not a valid sparse tensor: {fault}"
                raise RuntimeError(message) from None
