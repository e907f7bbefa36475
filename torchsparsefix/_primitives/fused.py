"""CPU kernels that each do the work of several primitives, for real floats of full precision.

The same work written in primitives is their reference, and serves every other dtype and device.
They take a compressed pattern and its facts as the primitives do, and run outside autograd.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.library import Kernel, quickest
from .._torch.state import is_in_forward_mode, is_symbolic, is_tracing, is_transforming
from .._torch.tracing import is_being_compiled
from .backends import switches
from .fakes import register_fake
from .schemas import LIBRARY

_DTYPES = (torch.float32, torch.float64)


def serves(tensor: Tensor, *, in_graph: bool = True) -> bool:
    """Return True if these kernels take such a tensor now.

    They have no tangents and no batching rules. In a graph they have no gradient either, so only
    the compiler, which traces the backward pass too, gets them, and only those that are `in_graph`.
    """
    return (
        tensor.is_cpu
        and tensor.dtype in _DTYPES
        and switches.are_fast_paths_open
        and not (is_in_forward_mode() or is_tracing() or torch.compiler.is_dynamo_compiling())
        and (not is_symbolic() or (in_graph and _is_compiling()))
    )


def _is_compiling() -> bool:
    return is_being_compiled() and not (is_transforming() or torch.compiler.is_exporting())


def _define(
    name: str, parameters: str, fake: Callable[..., Any] | None, result: str = "Tensor"
) -> Kernel:
    """Define a kernel that takes a pattern first. One with no `fake` never enters a graph."""
    pattern = "Tensor? pointers, Tensor indices, SymInt[] shape"
    LIBRARY.define(f"{name}({pattern}, {parameters}) -> {result}")
    if fake:
        register_fake(name, fake)
    return quickest(f"sparsefix::{name}")


def _rows(shape: Sequence[int], values: Tensor) -> int:
    return shape[0] * (values.shape[1] if values.dim() > 1 else 1)


def _gradients(
    bias: Tensor, q: Tensor, k: Tensor, v: Tensor, wants_bias: bool, **others: Any
) -> tuple[Tensor, ...]:
    shapes = q.shape, k.shape, v.shape, bias.shape if wants_bias else (0,)
    return tuple(map(q.new_empty, shapes))


_ATTENTION = "Tensor bias, Tensor? kept, Tensor q, Tensor k, Tensor v, float scale, int facts"

spmv = _define(
    "_spmv",
    "Tensor values, Tensor vector, bool transpose, int facts",
    lambda shape, vector, transpose, **others: vector.new_empty(shape[transpose]),
)
spmm_gradients = _define(
    "_spmm_gradients",
    "Tensor values, Tensor grad, Tensor dense, bool transpose, int facts",
    None,
    "(Tensor, Tensor)",
)
plan_columns = _define("_plan_columns", "int facts", None)
LIBRARY.define(
    "_planned_spmv(Tensor plan, Tensor pointers, Tensor indices, Tensor values, Tensor vector)"
    " -> Tensor"
)
planned_spmv = quickest("sparsefix::_planned_spmv")
block_product = _define(
    "_block_product",
    "Tensor values, Tensor dense, int facts",
    lambda shape, values, dense, **others: dense.new_empty(_rows(shape, values), dense.shape[1]),
)
linear = _define(
    "_linear",
    "Tensor values, Tensor x, Tensor? bias, int facts",
    lambda shape, values, x, **others: x.new_empty(*x.shape[:-1], _rows(shape, values)),
)
softmax = _define(
    "_softmax",
    "Tensor values, bool log, int facts",
    lambda values, **others: values.new_empty(values.shape),
)
attention = _define(
    "_attention", _ATTENTION, lambda q, v, **others: q.new_empty(*q.shape[:-1], v.shape[-1])
)
attention_backward = _define(
    "_attention_backward",
    f"{_ATTENTION}, Tensor t_pointers, Tensor t_indices, Tensor order, Tensor grad, "
    "bool wants_bias",
    _gradients,
    "(Tensor, Tensor, Tensor, Tensor)",
)
