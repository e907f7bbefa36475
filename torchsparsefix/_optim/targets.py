"""Finds what a step writes to: a dense table, the coordinates of its rows, and their gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._layouts.convert import convert
from .._layouts.elements import elements
from .._layouts.parts import COO, Parts
from .._layouts.sampling import sample_dense
from .._layouts.tensors import compressed_arrays, take_apart
from .._prepared.matrix import Prepared, outline
from .._primitives import calls
from .._primitives.backends import is_gpu
from .._primitives.faults import pattern_fault
from .._primitives.pattern import Pattern
from .._torch.arrays import coo_indices, coo_values


class Target(NamedTuple):
    weights: Tensor
    pattern: Pattern  # coordinates in `weights`, perhaps repeated
    values: Tensor


def _stored_values(parameter: Tensor) -> Tensor:
    """Return the dense tensor that holds a sparse parameter's weights."""
    if isinstance(parameter, Prepared):
        return outline(parameter).values  # `values()` of a transpose is a copy
    return (
        coo_values(parameter.detach()) if parameter.is_sparse else compressed_arrays(parameter)[2]
    )


def require_valid(p: Pattern, name: str) -> None:
    try:
        calls.inspect(p) if is_gpu(p.indices) else calls.validate(p)
    except RuntimeError as error:
        fault = pattern_fault(p.pointers, p.indices, p.shape) or error
        raise RuntimeError(f"{name} is invalid: {fault}") from None


def of(parameter: Tensor, grad: Tensor) -> Target:
    """Return the target of a step in which the parameter or its gradient is sparse.

    Raises if an index is invalid.
    """
    if parameter.layout is not torch.strided:
        return _stored_entries(parameter, grad)
    if grad.layout is COO:
        indices = coo_indices(grad)
        pattern = Pattern(None, indices, grad.shape[: indices.shape[0]])
        require_valid(pattern, "a sparse gradient")
        return Target(parameter, pattern, coo_values(grad))
    parts = elements(_checked(grad, "a sparse gradient"))
    return Target(parameter, parts.pattern, parts.values)


def _checked(tensor: Tensor, name: str) -> Parts:
    if isinstance(tensor, Prepared):
        return outline(tensor)
    parts = take_apart(tensor.detach(), may_wait=True)
    require_valid(parts.pattern, name)
    return parts


def _stored_entries(parameter: Tensor, grad: Tensor) -> Target:
    """Treat each stored entry as a row."""
    parts, weights = _checked(parameter, "a sparse parameter"), _stored_values(parameter)
    distinct, order, _ = calls.sort(parts.pattern)
    if distinct.count < parts.count:
        raise RuntimeError(
            "a sparse parameter stores a position twice; make it from a coalesced tensor"
        )
    if grad.layout is torch.strided:
        entries = torch.arange(parts.count, device=order.device)
        values = sample_dense(grad, parts).expand_as(parts.values)
    else:
        given = convert(_checked(grad, "a sparse gradient"), parts.format)
        found = calls.locate(distinct, query=given.pattern)
        is_stored = found >= 0
        entries, values = order[found[is_stored]], given.values[is_stored]
    leading = weights.shape[: weights.dim() - parts.values.dim() + 1]  # batches, and then entries
    coordinates = torch.stack(torch.unravel_index(entries, leading))
    return Target(weights, Pattern(None, coordinates, leading), values)
