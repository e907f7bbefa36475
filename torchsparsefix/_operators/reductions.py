"""Reductions, which count unstored entries as zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch.promotion import Number
from .._dispatch.record import operator
from .._layouts.parts import Parts, Unsupported


@operator(
    "vector_norm",
    aten=["linalg_vector_norm"],
    title="`torch.linalg.vector_norm` of a whole tensor",
    refuses="bool, integers",
)
def vector_norm(
    a: Parts,
    order: Number = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim is not None:
        raise Unsupported
    values = a.canonical().values.flatten()
    if values.numel() < torch.Size(a.shape).numel():
        values = torch.nn.functional.pad(values, (0, 1))  # one zero stands for all the unstored
    norm = torch.linalg.vector_norm(values, order, dtype=dtype)
    return norm.reshape([1] * a.dim()) if keepdim else norm
