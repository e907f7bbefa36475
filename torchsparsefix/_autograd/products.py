"""The one autograd rule of a product, in every spelling and for every kind of pattern.

A product is linear in each of its two factors, so each is saved only for the other's gradient. A
`Form` says which product it is. Gradients are products themselves, and so nest to any order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._primitives import calls, fused, vendor
from .._primitives.backends import KERNELS, has_block_product, is_gpu
from .._primitives.indexing import coordinates
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from .._torch.autograd import saved_hooks
from .._torch.state import is_autocasting, is_below_autograd, is_in_forward_mode, without_autograd
from .node import Rule, record
from .saving import save_with_pattern, saved_with_pattern

Factor = Tensor | None
Gradients = tuple[Tensor | None, Tensor | None]

# The dense rows that fill 1, 2, 4 or 8 of a processor's vectors.
_ROW_BYTES_IN_ONE_PASS = (32, 64, 128, 256, 512)


class Form(NamedTuple):
    """One kind of product of two factors, `a` and `b`, on a pattern."""

    # multiply(pattern, a, b, bias) runs outside autograd.
    multiply: Callable[..., Tensor]
    # gradients(grad, pattern, a, b, a's shape). A factor is None if the other needs no gradient.
    gradients: Callable[..., Gradients]


def _forward(ctx: Any, a: Tensor, b: Tensor, bias: Factor, p: Pattern, form: Form) -> Tensor:
    wanted = ctx.needs_input_grad
    ctx.gradients, ctx.shape = form.gradients, a.shape
    if wanted[0] or wanted[1]:  # a bias needs nothing
        save_with_pattern(ctx, p, a if wanted[1] else None, b if wanted[0] else None)
    with without_autograd():
        return form.multiply(p, a, b, bias)


def _backward(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    found: Gradients = None, None
    if saved:
        found = ctx.gradients(grad, *saved_with_pattern(ctx, saved), ctx.shape)
    return (*found, _by_tokens(grad).sum(0)) if ctx.needs_input_grad[2] else found


_PRODUCT = Rule(_forward, _backward)


def product(form: Form, p: Pattern, a: Tensor, b: Tensor, bias: Factor = None) -> Tensor:
    """Multiply `a` and `b`, and record that if a gradient is wanted. Only `LINEAR` takes a bias."""
    if is_below_autograd():
        return form.multiply(p, a, b, bias)
    is_wanted = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    # In forward mode, the node refuses a tangent that would otherwise be lost.
    if (is_wanted and torch.is_grad_enabled()) or is_in_forward_mode():
        return record(_PRODUCT, a, b, bias, p, form)  # type: ignore[no-any-return]
    with without_autograd():
        return form.multiply(p, a, b, bias)


def _spmm(transpose: bool, p: Pattern, values: Tensor, dense: Tensor, bias: None) -> Any:
    is_kept = transpose and p.is_owned
    if is_kept and not (fused.serves(values) and dense.shape[1] == 1):  # one column is scattered
        (p, values), transpose = calls.transpose(p, values), False
    return KERNELS["_spmm"](p.pointers, p.indices, p.shape, values, dense, transpose, p.facts)


def _spmm_into_columns(
    transpose: bool, p: Pattern, values: Tensor, dense: Tensor, bias: None
) -> Tensor:
    rows = p.shape[transpose]
    out = dense.new_empty_strided((rows, dense.shape[1]), (1, rows)).zero_()
    calls.spmm_add_step(out, p, values, dense, transpose=transpose, alpha=1.0)()
    return out


def _in_one_pass(transpose: bool, grad: Tensor, p: Pattern, values: Tensor, dense: Tensor) -> Any:
    """Return both gradients from the CPU's kernel, which reads each row of `grad` once for both."""
    if transpose or not isinstance(p, OwnedPattern):
        arrays = p.pointers, p.indices, p.shape, values
        return fused.spmm_gradients(*arrays, grad, dense, not transpose, p.facts)
    flipped, values = calls.transpose(p, values)
    to_values, to_dense = _in_one_pass(True, grad, flipped, values, dense)
    return calls.gather(to_values, p.places()), to_dense


def spmm_gradients(
    transpose: bool, grad: Tensor, p: Pattern, values: Factor, dense: Factor, shape: Any = None
) -> Gradients:
    """Return the gradients of ``matrix @ dense``, or of ``matrix.T @ dense``."""
    if values is not None and dense is not None and is_below_autograd():
        is_tiled = grad.shape[1] * grad.itemsize in _ROW_BYTES_IN_ONE_PASS
        if is_tiled and fused.serves(grad, in_graph=False):
            return _in_one_pass(transpose, grad, p, values, dense)  # type: ignore[no-any-return]
    to_values = to_dense = None
    if dense is not None:
        x, y = (dense.conj(), grad) if transpose else (grad, dense.conj())
        to_values = calls.sddmm(p, x, y)
    if values is not None:
        to_dense = calls.spmm(p, values.conj(), grad, transpose=not transpose)
    return to_values, to_dense


def _spmv(transpose: bool, p: Pattern, values: Tensor, vector: Tensor, bias: None) -> Any:
    may_plan = not transpose and p.is_owned and fused.serves(vector, in_graph=False)
    if may_plan and (plan := p.vector_plan()) is not None:  # type: ignore[attr-defined]
        return fused.planned_spmv(plan, p.pointers, p.indices, values, vector)
    return fused.spmv(p.pointers, p.indices, p.shape, values, vector, transpose, p.facts)


def planned_product(p: OwnedPattern, values: Tensor, vector: Tensor) -> Any:
    """Run the fast path of a constant matrix whose pattern has a plan, or return None.

    Iterative methods repeat this call, and on a small graph the gate costs more than the product.
    """
    plan = p.derived.get("plan")
    if plan is None or vector.dim() != 1 or vector.requires_grad or values.requires_grad:
        return None
    if is_autocasting() or saved_hooks() or not fused.serves(vector, in_graph=False):
        return None
    try:
        with without_autograd():
            return fused.planned_spmv(plan, p.pointers, p.indices, values, vector)
    except RuntimeError:  # the gate says why
        return None


def _spmv_gradients(
    transpose: bool, grad: Tensor, p: Pattern, values: Factor, vector: Factor, shape: Any
) -> Gradients:
    column = None if vector is None else vector.unsqueeze(1)
    to_values, to_column = spmm_gradients(transpose, grad.unsqueeze(1), p, values, column)
    return to_values, None if to_column is None else to_column.squeeze(1)


def _sddmm(p: Pattern, x: Tensor, y: Tensor, bias: None) -> Tensor:
    return KERNELS["_sddmm"](p.pointers, p.indices, p.shape, x, y, p.facts)  # type: ignore[no-any-return]


def sddmm_gradients(grad: Tensor, p: Pattern, x: Factor, y: Factor, shape: Any = None) -> Gradients:
    """Return the gradients of ``x @ y.T`` at the entries of `p`."""
    to_x = None if y is None else calls.spmm(p, grad, y.conj())
    return to_x, None if x is None else calls.spmm(p, grad, x.conj(), transpose=True)


def _tiled(is_linear: bool, p: Pattern, values: Tensor, x: Tensor, bias: Factor) -> Any:
    if is_linear:
        return fused.linear(p.pointers, p.indices, p.shape, values, x, bias, p.facts)
    kernel: Any = vendor.block_product if is_gpu(x) else fused.block_product
    return kernel(p.pointers, p.indices, p.shape, values, x, p.facts)


def has_blocks_kernel(values: Tensor, dense: Tensor) -> bool:
    """Return True if `BLOCKS` takes these factors: with our kernel, or on a GPU with stock's."""
    return fused.serves(dense) or (not dense.is_complex() and has_block_product(values, dense))


def _elements(p: Pattern, block: tuple[int, ...]) -> Pattern:
    """Return the position of every element of every block, in the values' order."""
    if not block:
        return p
    corners = coordinates(p.pointers, p.indices)[:, :, None, None]
    rows = corners[0] * block[0] + torch.arange(block[0], device=corners.device)[:, None]
    cols = corners[1] * block[1] + torch.arange(block[1], device=corners.device)
    coords = torch.stack(torch.broadcast_tensors(rows, cols)).flatten(1)
    return Pattern(None, coords, (p.shape[0] * block[0], p.shape[1] * block[1]))


def _by_tokens(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # batched gradients lack `flatten`


def _tiled_gradients(
    is_linear: bool, grad: Tensor, p: Pattern, values: Factor, x: Factor, shape: torch.Size
) -> Gradients:
    to_values, block = None, tuple(shape[1:])
    columns = _by_tokens(grad).mT if is_linear else grad
    if x is not None:
        to_values = calls.sddmm(_elements(p, block), columns, _by_tokens(x).mT if is_linear else x)
        to_values = to_values.view(shape) if block else to_values
    if values is None:
        return to_values, None
    if fused.serves(grad) if is_linear else has_blocks_kernel(values, grad):
        flipped, values = calls.transpose(p, values)
        form = LINEAR if is_linear else BLOCKS
        return to_values, product(form, flipped, values.mT if block else values, grad)
    to_x = calls.spmm(_elements(p, block), values.flatten(), columns, transpose=True)
    return to_values, to_x.mT.reshape(*grad.shape[:-1], to_x.shape[0]) if is_linear else to_x


def _pair(multiply: Callable[..., Tensor], gradients: Callable[..., Gradients]) -> list[Form]:
    """Return the two forms whose functions get False and True as their first argument."""
    return [
        Form(functools.partial(multiply, flag), functools.partial(gradients, flag))
        for flag in (False, True)
    ]


# The matrix times a dense matrix; the same with a column-major result, for a matrix that leaves
# most of its rows zero; the matrix times a vector. Each is indexed by whether to transpose it.
SPMM = _pair(_spmm, spmm_gradients)
SPMM_BY_COLUMNS = _pair(_spmm_into_columns, spmm_gradients)
SPMV = _pair(_spmv, _spmv_gradients)
# ``x @ y.T`` at the pattern's entries.
SDDMM = Form(_sddmm, sddmm_gradients)
# ``matrix @ dense`` for a matrix of blocks, and ``x @ matrix.T + bias`` for one of either kind.
BLOCKS, LINEAR = _pair(_tiled, _tiled_gradients)


def _recorded(kernel: Callable[..., Tensor], form: Form, args: tuple[Any, ...], facts: Any) -> Any:
    """Record a call of a primitive that came with bare arrays, as from a compiled graph."""
    pointers, indices, shape, a, b = args[:5]
    p = Pattern(pointers, indices, tuple(shape), *facts)
    return product(Form(lambda *_: kernel(*args), form.gradients), p, a, b)


# By primitive: record(kernel, *arguments), as `primitives` makes them for the others.
RECORDERS: dict[str, Callable[..., Any]] = {
    "_spmm": lambda kernel, *args: _recorded(kernel, SPMM[args[5]], args, args[6:]),
    "_sddmm": lambda kernel, *args: _recorded(kernel, SDDMM, args, args[5:]),
}


def register() -> None:
    """Make `calls.spmm` and `calls.sddmm`, which lie below this package, use the rule."""
    calls.PRODUCTS["_spmm"] = lambda p, a, b, transpose: product(SPMM[transpose], p, a, b)
    calls.PRODUCTS["_sddmm"] = functools.partial(product, SDDMM)
