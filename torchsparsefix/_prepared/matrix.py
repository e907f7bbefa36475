"""The prepared matrix: a tensor that wraps an owned pattern and the values of its entries.

Autograd tracks the wrapper, whose gradient is a prepared matrix on the same pattern. `torch.func`
would hide the wrapper's class, so there the values carry the transform and the wrapper is a shell.
"""

import copy
from collections.abc import Callable, Sequence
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
from .._torch.subclass import Traceable, without_torch_function
from .._torch.tracing import has_data, is_being_compiled, is_transformed, outside_transforms
from .contents import Contents

# What serves each kind of call. The package fills it, since those modules need this one.
ENTRIES: dict[str, Callable[..., Any]] = {}

_DENSE_TYPES = (Tensor, torch.nn.Parameter)
# These run the user's hooks and checkpoints, in which `__torch_function__` must stay on.
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_ARRAYS = ("_entries", "_pointers", "_columns", "_t_pointers", "_t_columns", "_t_order")


class Prepared(Traceable):
    """A 2-D sparse matrix whose pattern was checked once, and which nothing else can change.

    `torchsparsefix.prepare` makes one. The class is for annotations and `isinstance`. It is a
    `torch.Tensor`, and every supported call takes it, patched or not, compiled or not. Gradients
    lie at its stored entries. Beyond a tensor's methods it has `with_values`.

    Raises:
        TypeError: If the class is called.

    Example:
        >>> p = torchsparsefix.prepare(torch.eye(2).to_sparse())
        >>> isinstance(p, torchsparsefix.Prepared), isinstance(p * 2, torchsparsefix.Prepared)
        (True, True)
    """

    _contents: Contents
    _shape: tuple[int, ...]
    _is_flipped: bool  # whether the pattern's rows are this matrix's columns
    _is_gradient = False  # whether autograd made it, on the pattern of the matrix that it is for

    def __new__(cls, *args: Any, **options: Any) -> Any:
        raise TypeError("Prepared cannot be called; use torchsparsefix.prepare(matrix)")

    @classmethod
    @hide_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD_PASSES and hasattr(torch.overrides, "redispatch_function"):
            return torch.overrides.redispatch_function(func, types, args, kwargs or {})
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
        """Multiply without PyTorch's relay, which takes a fifth of the time on a small graph."""
        if is_dense(other) and not has_torch_function_unary(other):
            with without_torch_function():
                return ENTRIES["matmul"](self, other)
        return Tensor.__matmul__(self, other)

    def _parts(self) -> Parts:
        return parts_of(self)

    def _finish(self, result: Parts | Tensor) -> Tensor:
        """Keep a matrix on an owned pattern prepared, and give any other its own indices."""
        if isinstance(result, Tensor):
            return result.clone()
        is_matrix = result.dim() == 2 and result.dense_dim == 0
        return prepared(result) if result.pattern.is_owned and is_matrix else released(result)

    @property
    def _entries(self) -> Tensor:
        """The values, in the pattern's order."""
        return self._contents.values[self._is_flipped]  # type: ignore[no-any-return]

    @_entries.setter
    def _entries(self, values: Tensor) -> None:  # as the compiler does to make them contiguous
        self._contents = Contents(self._pattern, values, self._is_flipped)

    @property
    def _pattern(self) -> OwnedPattern:
        return self._contents.pattern

    _pointers = property(lambda self: self._pattern.pointers)
    _columns = property(lambda self: self._pattern.indices)
    _t_pointers = property(lambda self: self._pattern.transposition()[0].pointers)
    _t_columns = property(lambda self: self._pattern.transposition()[0].indices)
    _t_order = property(lambda self: self._pattern.transposition()[1])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, int]]:
        """List the arrays. The longest row is left out, or each pattern would compile anew."""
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
        if has_data(values):  # a graph may return one of its arguments, which is the caller's
            values = values.detach()
        return _borrowing(shell(Parts(_layout(values, is_flipped), tuple(size), pattern, values)))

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
        """Return the stored values in row-major order, differentiably.

        Returns:
            A view of shape (entries,) or (blocks, height, width); write to it to change the
            matrix. For a transpose it is a reordered copy.

        Example:
            >>> torchsparsefix.prepare(torch.tensor([[0, 2], [3, 0]]).to_sparse()).values()
            tensor([2, 3])
        """
        with without_torch_function():
            values = by_rows(parts_of(self)).values
        return values.view_as(values) if values is self._entries else values

    @hide_from_compiler
    def with_values(self, values: Tensor) -> "Prepared":
        """Return a matrix on the same pattern with other values.

        Args:
            values: A dense tensor with the shape, order and device of `values()`, of any dtype.

        Returns:
            A prepared matrix that holds `values` uncopied, and is differentiable in them.

        Raises:
            TypeError: If `values` is no dense tensor.
            RuntimeError: If it has another shape or device.

        Example:
            >>> p = torchsparsefix.prepare(torch.eye(2).to_sparse())
            >>> p.with_values(torch.tensor([5, 7])).to_dense().tolist()
            [[5, 0], [0, 7]]
        """
        require_values(values, self._entries.shape, self._entries.device)
        return holding(_row_pattern(self), self._shape, values)

    @hide_from_compiler
    def crow_indices(self) -> Tensor:
        """Return an int64 copy of the row pointers."""
        return _row_pattern(self).pointers.to(torch.int64, copy=True)

    @hide_from_compiler
    def col_indices(self) -> Tensor:
        """Return an int64 copy of the column indices."""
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
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph supports deepcopy")
        new = shell(outline(self))
        new._contents = copy.deepcopy(self._contents, memo)
        new.requires_grad_(self.requires_grad)
        new.grad = copy.deepcopy(self.grad, memo)
        others = {name: x for name, x in vars(self).items() if name not in vars(new)}
        vars(new).update(copy.deepcopy(others, memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Store it as a call of `prepare` on a CSR or BSR tensor, so that loading checks it."""
        parts = by_rows(outline(self))
        parts = parts.with_entries(calls.copy(parts.pattern), parts.values.contiguous())
        return ENTRIES["load"], (put_together(parts),)


@hide_from_compiler
def shell(parts: Parts) -> Prepared:
    """Wrap parts with an owned pattern as they are, with no link to autograd."""
    values = parts.values
    new: Prepared = Traceable.__new__(Prepared, parts.shape, values.dtype, values.device)
    new._shape, new._is_flipped = parts.shape, parts.layout in BY_COLUMNS
    new._contents = Contents(parts.pattern, values, new._is_flipped)  # type: ignore[arg-type]
    return new


def is_dense(x: Any) -> bool:
    """Return True for a strided tensor or parameter of no subclass."""
    return type(x) in _DENSE_TYPES and x.layout is torch.strided and not x.is_nested


def _borrowing(p: Prepared) -> Prepared:
    p._contents.is_borrowed = True
    return p


def require_values(values: Any, size: Sequence[int], device: torch.device) -> None:
    """Raise unless `values` is a dense tensor of this size on this device."""
    if not isinstance(values, Tensor) or is_sparse(values) or isinstance(values, Prepared):
        raise TypeError("argument 'values' must be a dense tensor")
    if values.shape != size or values.device != device or values.dtype not in DTYPES:
        raise RuntimeError(
            f"argument 'values' must have shape {tuple(size)} and a supported dtype on "
            f"{device}, but is {values.dtype} of {tuple(values.shape)} on {values.device}"
        )


def holding(pattern: OwnedPattern, shape: tuple[int, ...], values: Tensor) -> Prepared:
    """Return the matrix with this pattern of rows that holds a user's `values` uncopied."""
    return _borrowing(prepared(Parts(_layout(values, False), shape, pattern, values)))


def _layout(values: Tensor, is_flipped: bool) -> torch.layout:
    layout = CSR if values.dim() == 1 else BSR
    return TRANSPOSED[layout] if is_flipped else layout


def _row_pattern(p: Prepared) -> OwnedPattern:
    return p._pattern.transposition()[0] if p._is_flipped else p._pattern


def by_rows(parts: Parts) -> Parts:
    """Return compressed parts as CSR or BSR."""
    if parts.layout not in BY_COLUMNS:
        return parts
    return convert(parts, parts.format._replace(layout=TRANSPOSED[parts.layout]))


def outline(p: Prepared, values: Tensor | None = None) -> Parts:
    """Return the parts of `p` outside autograd, with other `values` if they are given."""
    contents = p._contents
    values = contents.values[p._is_flipped] if values is None else values
    return Parts(_layout(values, p._is_flipped), p._shape, contents.pattern, values)


def moved(parts: Parts, device: torch.device) -> Parts:
    """Move the owned pattern to `device`. The values stay where they are."""
    assert isinstance(parts.pattern, OwnedPattern)
    return parts.with_entries(parts.pattern.to(device), parts.values)


def is_aligned(a: Parts, b: Parts) -> bool:
    """Return True if the values of two prepared matrices are known to pair up by position."""
    p = a.pattern
    return a.format == b.format and isinstance(p, OwnedPattern) and p.is_same(b.pattern)


def values_at(source: Tensor, parts: Parts) -> Tensor:
    """Return what a dense, sparse or prepared matrix holds at the entries of `parts`."""
    if not isinstance(source, Prepared) and not is_sparse(source):
        return sample_dense(source, parts).expand(parts.values.shape)
    found = parts_of(source) if isinstance(source, Prepared) else unwrap(source)
    if is_aligned(found, parts):
        return found.values
    found = convert(found, parts.format).canonical()
    return calls.sample(found.pattern, found.values, query=parts.pattern)


class SparsefixValues(torch.autograd.Function):
    """Takes the values out of a wrapper, and wraps their gradient."""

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
        gradient = prepared(Parts(*ctx.outline, values))  # type: ignore[call-arg]
        gradient._is_gradient = True
        return gradient


class SparsefixPrepared(torch.autograd.Function):
    """Wraps values, and reads any gradient at their entries."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, parts: Parts) -> Tensor:
        ctx.outline, ctx.size = (parts.layout, parts.shape, parts.pattern), values.shape
        ctx.set_materialize_grads(False)
        return shell(parts.with_values(values.detach()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        with without_torch_function():
            shaped = torch.empty((), dtype=grad.dtype, device=grad.device).expand(ctx.size)
            return values_at(grad, Parts(*ctx.outline, shaped)), None  # type: ignore[call-arg]


def parts_of(p: Prepared) -> Parts:
    """Return the parts, with values whose gradients lead back to `p`."""
    if not state.is_tracked(p):
        return outline(p)
    with outside_transforms():
        return outline(p, SparsefixValues.apply(p))


def prepared(parts: Parts) -> Prepared:
    """Wrap parts with an owned pattern in a matrix whose gradient leads back to their values."""
    values = parts.values
    if is_transformed(values):
        return shell(parts)
    with outside_transforms():
        if state.is_tracked(values) or state.has_tangent(values):
            return SparsefixPrepared.apply(values, parts)  # type: ignore[no-any-return]
        return shell(parts.with_values(values.detach()))


def flipped(p: Prepared) -> Prepared:
    """Return the transpose, on the same values."""
    return prepared(transposed(parts_of(p)))


def released(parts: Parts) -> Tensor:
    """Return an ordinary sparse tensor, with int64 indices that no prepared matrix uses."""
    pattern = parts.pattern
    if state.is_transforming() or not has_data(pattern.indices):
        raise NotImplementedError(
            "this call on a prepared matrix needs an ordinary sparse tensor, which torch.compile "
            "and torch.func cannot hold; use its values() and with_values()"
        )
    if pattern.pointers is not None:
        rows, cols = (x.to(torch.int64, copy=True) for x in (pattern.pointers, pattern.indices))
        parts = parts.with_entries(pattern.like(rows, cols, pattern.facts), parts.values)
    return wrap(parts)


def unprepared(p: Prepared) -> Tensor:
    """Copy `p` into an ordinary CSR or BSR tensor."""
    parts = by_rows(parts_of(p))
    return released(parts.with_values(packed_copy(parts.values)))


def blank(parts: Parts) -> Prepared:
    """Return a matrix that is kept for its pattern alone. Its values take no memory."""
    true = torch.ones((), dtype=torch.bool, device=parts.pattern.indices.device)
    return shell(parts.with_values(true.expand(parts.values.shape)))
