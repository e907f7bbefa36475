"""The prepared matrix: a tensor that wraps an owned pattern and the values of its entries.

Autograd tracks the wrapper, whose gradient is a prepared matrix on the same pattern. `torch.func`
would hide the wrapper's class, so there the values carry the transform and the wrapper is a shell.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from .._autograd.tensors import unwrap, wrap
from .._layouts.convert import convert
from .._layouts.elements import transposed
from .._layouts.parts import BSR, BY_COLUMNS, CSR, DTYPES, TRANSPOSED, Parts, is_sparse
from .._layouts.sampling import sample_dense
from .._layouts.tensors import put_together
from .._primitives import calls
from .._primitives.facts import BITS
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import packed_copy
from .._torch import state
from .._torch.state import hide_from_compiler
from .._torch.subclass import Operand, without_torch_function
from .._torch.tracing import has_data, is_being_compiled, is_transformed, outside_transforms

# What serves each kind of call. The package fills it, since those modules need this one.
ENTRIES: dict[str, Callable[..., Any]] = {}

_ARRAYS = ("_entries", "_pointers", "_columns", "_t_pointers", "_t_columns", "_t_order")


class Prepared(Operand):
    """What `torchsparsefix.prepare` returns."""

    _entries: Tensor  # the values, in the pattern's order
    _pattern: OwnedPattern
    _shape: tuple[int, ...]
    _is_flipped: bool  # whether the pattern's rows are this matrix's columns

    @hide_from_compiler
    def __new__(cls, parts: Parts) -> Any:
        assert isinstance(parts.pattern, OwnedPattern)
        self = super().__new__(cls, parts.shape, parts.dtype, parts.device)
        self._entries, self._pattern, self._shape = parts.values, parts.pattern, parts.shape
        self._is_flipped = parts.layout in BY_COLUMNS
        return self

    @classmethod
    @hide_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return ENTRIES["function"](func, args, kwargs or {})

    @classmethod
    @hide_from_compiler
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_torch_function():
            return ENTRIES["kernel"](func, args, kwargs or {})

    @hide_from_compiler
    def _serve(self, operator: str, *args: Any, **options: Any) -> Any:
        with without_torch_function():
            return ENTRIES["direct"](operator, args, options)

    @hide_from_compiler
    def __matmul__(self, other: Any) -> Any:
        """An iteration on a small graph would spend a fifth of its time in PyTorch's relay."""
        if not has_torch_function_unary(other):
            with without_torch_function():
                if (result := ENTRIES["matmul"](self, other)) is not None:
                    return result
        return Tensor.__matmul__(self, other)

    _pointers = property(lambda self: self._pattern.pointers)
    _columns = property(lambda self: self._pattern.indices)
    _t_pointers = property(lambda self: self._pattern.transposition()[0].pointers)
    _t_columns = property(lambda self: self._pattern.transposition()[0].indices)
    _t_order = property(lambda self: self._pattern.transposition()[1])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, int]]:
        """Leaves out the longest row, so that another pattern needs no new compilation."""
        return list(_ARRAYS), (self._is_flipped, self._pattern.facts & BITS)

    @staticmethod
    def __tensor_unflatten__(arrays: Any, known: Any, size: Any, strides: Any) -> "Prepared":
        (is_flipped, facts), (values, pointers, indices, *flipped) = known, map(arrays.get, _ARRAYS)
        rows, cols = size
        if values.dim() > 1:
            rows, cols = rows // values.shape[1], cols // values.shape[2]
        grid = (cols, rows) if is_flipped else (rows, cols)
        pattern = OwnedPattern(pointers, indices, grid, facts)
        pattern.keep_transposition(*flipped)
        return Prepared(Parts(_layout(values, is_flipped), tuple(size), pattern, values))

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        """CSR or BSR, which is what libraries look for. The compiler takes only strided tensors."""
        if is_being_compiled() or type(self._pattern.indices) is not Tensor:
            return torch.strided
        return _layout(self._entries, False)

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self.layout is CSR

    @hide_from_compiler
    def values(self) -> Tensor:
        """The stored values in row-major order. They are a view, unless `self` is a transpose."""
        with without_torch_function():
            values = by_rows(parts_of(self)).values
        return values.view_as(values) if values is self._entries else values

    @hide_from_compiler
    def with_values(self, values: Tensor) -> "Prepared":
        """A matrix on the same pattern that holds `values`, uncopied and in row-major order."""
        if not isinstance(values, Tensor) or is_sparse(values) or isinstance(values, Prepared):
            raise TypeError("argument 'values' must be a dense tensor")
        own = self._entries
        if values.shape != own.shape or values.device != own.device or values.dtype not in DTYPES:
            raise RuntimeError(
                f"argument 'values' must have shape {tuple(own.shape)} and a supported dtype on "
                f"{own.device}, but is {values.dtype} of {tuple(values.shape)} on {values.device}"
            )
        return prepared(Parts(_layout(own, False), self._shape, _row_pattern(self), values))

    @hide_from_compiler
    def crow_indices(self) -> Tensor:
        """An int64 copy of the row pointers."""
        return _row_pattern(self).pointers.to(torch.int64, copy=True)

    @hide_from_compiler
    def col_indices(self) -> Tensor:
        """An int64 copy of the column indices."""
        return _row_pattern(self).indices.to(torch.int64, copy=True)

    def _nnz(self) -> int:
        return self._pattern.count

    def sparse_dim(self) -> int:
        return 2

    def dense_dim(self) -> int:
        return 0

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        values = self._entries
        block = f", block={tuple(values.shape[1:])}" * (values.dim() > 1)
        device = f", device='{values.device}'" * (not values.is_cpu)
        return (
            f"prepared(size={self._shape}, nnz={self._pattern.count}{block}, dtype={values.dtype}"
            f"{device}{', requires_grad=True' * self.requires_grad})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prepared":
        """The pattern never changes, so the copy shares it."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph supports deepcopy")
        new = Prepared(outline(self, copy.deepcopy(self._entries, memo)))
        new.requires_grad_(self.requires_grad)
        new.grad = copy.deepcopy(self.grad, memo)
        others = {name: x for name, x in vars(self).items() if name not in vars(new)}
        vars(new).update(copy.deepcopy(others, memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as the call of `prepare` on a plain matrix, so that loading checks it."""
        parts = by_rows(outline(self))
        parts = parts.with_entries(calls.copy(parts.pattern), parts.values.contiguous())
        return ENTRIES["load"], (put_together(parts),)


def _layout(values: Tensor, is_flipped: bool) -> torch.layout:
    layout = CSR if values.dim() == 1 else BSR
    return TRANSPOSED[layout] if is_flipped else layout


def _row_pattern(p: Prepared) -> OwnedPattern:
    return p._pattern.transposition()[0] if p._is_flipped else p._pattern


def by_rows(parts: Parts) -> Parts:
    """Compressed parts as CSR or BSR."""
    if parts.layout not in BY_COLUMNS:
        return parts
    return convert(parts, parts.format._replace(layout=TRANSPOSED[parts.layout]))


def outline(p: Prepared, values: Tensor | None = None) -> Parts:
    """The parts of `p` as it holds them, outside autograd, or with other `values`."""
    values = p._entries if values is None else values
    return Parts(_layout(values, p._is_flipped), p._shape, p._pattern, values)


def moved(parts: Parts, device: torch.device) -> Parts:
    """With the owned pattern on `device`. The values stay where they are."""
    assert isinstance(parts.pattern, OwnedPattern)
    return parts.with_entries(parts.pattern.to(device), parts.values)


def adopt(p: Prepared, parts: Parts) -> None:
    """Makes `p` hold other parts of its own shape, dtype and device."""
    vars(p).update(vars(Prepared(parts)))


def is_aligned(a: Parts, b: Parts) -> bool:
    """Whether the values of two prepared matrices are known to pair up by position."""
    return (
        a.format == b.format
        and isinstance(a.pattern, OwnedPattern)
        and a.pattern.is_same(b.pattern)
    )


def values_at(source: Tensor, parts: Parts) -> Tensor:
    """What a dense, sparse or prepared matrix holds at the entries of `parts`."""
    if not isinstance(source, Prepared) and not is_sparse(source):
        return sample_dense(source, parts).expand(parts.values.shape)
    found = parts_of(source) if isinstance(source, Prepared) else unwrap(source)
    if is_aligned(found, parts):
        return found.values
    found = convert(found, parts.format).canonical()
    return calls.sample(found.pattern, found.values, query=parts.pattern)


class SparsefixValues(torch.autograd.Function):
    """From the wrapper to its values."""

    @staticmethod
    def forward(ctx: Any, p: Prepared) -> Tensor:
        ctx.outline = _layout(p._entries, p._is_flipped), p._shape, p._pattern
        ctx.set_materialize_grads(False)
        return p._entries.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        # A leaf keeps these values and adds to them, so they must be its alone.
        values = packed_copy(grad.to_dense() if is_sparse(grad) else grad)
        return prepared(Parts(*ctx.outline, values))  # type: ignore[call-arg]


class SparsefixPrepared(torch.autograd.Function):
    """From values to a wrapper."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, parts: Parts) -> Tensor:
        ctx.outline, ctx.size = (parts.layout, parts.shape, parts.pattern), values.shape
        ctx.set_materialize_grads(False)
        return Prepared(parts.with_values(values.detach()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        with without_torch_function():
            shaped = torch.empty((), dtype=grad.dtype, device=grad.device).expand(ctx.size)
            return values_at(grad, Parts(*ctx.outline, shaped)), None  # type: ignore[call-arg]


def parts_of(p: Prepared) -> Parts:
    """The parts, with values that lead back to `p`."""
    if not state.is_tracked(p):
        return outline(p)
    with outside_transforms():
        return outline(p, SparsefixValues.apply(p))


def prepared(parts: Parts) -> Prepared:
    """The matrix of parts with an owned pattern, whose gradient leads back to their values."""
    values = parts.values
    if is_transformed(values):
        return Prepared(parts)
    with outside_transforms():
        if state.is_tracked(values) or state.has_tangent(values):
            return SparsefixPrepared.apply(values, parts)  # type: ignore[no-any-return]
        return Prepared(parts.with_values(values.detach()))


def flipped(p: Prepared) -> Prepared:
    """The transpose, on the same values."""
    return prepared(transposed(parts_of(p)))


def released(parts: Parts) -> Tensor:
    """A plain sparse tensor, with int64 indices that no prepared matrix uses."""
    pattern = parts.pattern
    if state.is_transforming() or not has_data(pattern.indices):
        raise NotImplementedError(
            "this call on a prepared matrix needs a plain sparse tensor, which torch.compile and "
            "torch.func cannot hold; use its values() and with_values()"
        )
    if pattern.pointers is not None:
        rows, cols = (x.to(torch.int64, copy=True) for x in (pattern.pointers, pattern.indices))
        parts = parts.with_entries(pattern.like(rows, cols, pattern.facts), parts.values)
    return wrap(parts)


def plain(p: Prepared) -> Tensor:
    """`p` as a CSR or BSR tensor of its own."""
    parts = by_rows(parts_of(p))
    return released(parts.with_values(packed_copy(parts.values)))


def blank(parts: Parts) -> Prepared:
    """A matrix that is kept for its pattern alone. Its values take no memory."""
    true = torch.ones((), dtype=torch.bool, device=parts.pattern.indices.device)
    return Prepared(parts.with_values(true.expand(parts.values.shape)))
