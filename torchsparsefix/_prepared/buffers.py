"""A pattern that a module keeps in three buffers: the shape, the row pointers and the columns.

Anything may swap those buffers or write to them. So kernels run on a checked copy, which eager code
keeps until the buffers change, and which a traced graph makes anew on each run.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BSR, CSR, Parts
from .._primitives import calls
from .._primitives.facts import FLAGGED
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import COALESCED, Pattern, packed_copy
from .._primitives.schemas import LIBRARY
from .._torch.arrays import new_compressed
from .._torch.library import overload
from .._torch.memory import stamp, watch
from .._torch.state import hide_from_compiler, is_symbolic, is_tracing, is_transforming
from .._torch.tracing import has_data, unobserved
from .create import prepare
from .matrix import Prepared, holding, outline, require_values

NAMES = ("shape", "crow_indices", "col_indices")

Shape = tuple[int, ...]

_UNSORTED = "col_indices must be sorted and unique within each row; load_state_dict sorts them"


def arrays_of(parts: Parts, device: torch.device) -> list[Tensor]:
    """Return new buffers that hold the pattern of prepared CSR or BSR parts."""
    pattern: Any = parts.pattern
    with unobserved():
        indices = (x.to(device, copy=True) for x in (pattern.pointers, pattern.indices))
        return [torch.tensor(parts.shape, device=device), *indices]


def _stand_in(size: Sequence[int], device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=device).expand(size)


def read(arrays: Sequence[Tensor], values: Tensor, shape: Shape) -> Parts:
    """Check buffers and their values, and return them as canonical parts on an owned pattern."""
    stored_shape, pointers, indices = arrays
    if tuple(stored_shape.tolist()) != shape:
        raise RuntimeError(f"the state has shape {stored_shape.tolist()}, but the layer {shape}")
    layout = CSR if values.dim() == 1 else BSR

    def parts(values: Tensor) -> Parts:
        return outline(prepare(new_compressed(pointers, indices, values, shape, layout)))

    found = parts(_stand_in(values.shape, indices.device))  # the values may be sharded
    if lists(found.pattern, arrays):
        return found.with_values(values)
    return parts(values.detach().to(indices.device))


def lists(pattern: Any, arrays: Sequence[Tensor]) -> bool:
    """Return True if the buffers hold the entries of `pattern`, in its order."""
    pairs = zip((pattern.pointers, pattern.indices), arrays[1:], strict=True)
    return all(not (a.is_meta or b.is_meta) and torch.equal(a, b.to(a.device)) for a, b in pairs)


class Checked:
    """The pattern that a module's buffers held when they were last looked at."""

    def __init__(self, parts: Parts, device: torch.device) -> None:
        assert isinstance(parts.pattern, OwnedPattern)
        self.source = parts.pattern  # on the buffers' device
        self.pattern = self.source.to(device)
        self.layout, self.shape = parts.layout, parts.shape
        self.size, self.device = parts.values.shape, device
        self.is_replaced = False  # whether the layer's values have gone on to another pattern
        self.stamps: tuple[Any, Any] | None = None
        self.arrays: Sequence[Tensor] = ()  # kept alive, so that no other tensor has their stamps

    def parts(self, values: Tensor | None = None) -> Parts:
        values = _stand_in(self.size, self.device) if values is None else values
        return Parts(self.layout, self.shape, self.pattern, values)

    def refuse_if_replaced(self, gradients: Any) -> None:
        """Raise in a backward pass whose gradient would land on the weights of another pattern."""
        if self.is_replaced:
            raise RuntimeError("a SparseLinear's pattern changed between its forward and backward")

    def fits(self, values: Tensor) -> bool:
        return values.shape == self.size and values.device == self.device


def is_traced(arrays: Sequence[Tensor]) -> bool:
    """Return True if a graph is being recorded, or if `torch.func` has wrapped the buffers."""
    if is_transforming():
        return not all(map(has_data, arrays))
    return is_symbolic() or is_tracing()


@contextlib.contextmanager
def _blaming_the_buffers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"the layer's buffers hold no valid pattern: {error}. If this is a moving average of a "
            "model, it must copy integer buffers and not average them (use_buffers=False)"
        ) from None


def checked(
    last: Checked | None, arrays: Sequence[Tensor], values: Tensor, shape: Shape
) -> Checked:
    """Return the pattern in `arrays`, on the device of `values`. It is `last` if that still holds.

    A stamp shows that an array is unchanged. Without one the arrays are compared, and only if they
    differ are they checked again.
    """
    _, pointers, indices = arrays
    if last is not None and last.stamps == (stamp(pointers), stamp(indices)) and last.fits(values):
        return last
    with unobserved():
        _require_sizes(pointers, indices, values, shape)
        if indices.is_meta:
            return _on_meta(arrays, values, shape)
        watch(pointers)
        watch(indices)
        stamps = stamp(pointers), stamp(indices)
        is_same = last is not None and last.fits(values) and lists(last.source, arrays)
        if last is None or not is_same or tuple(arrays[0].tolist()) != shape:
            with _blaming_the_buffers():
                parts = read(arrays, _stand_in(values.shape, indices.device), shape)
                if not lists(parts.pattern, arrays):
                    raise RuntimeError(_UNSORTED)
            last = Checked(parts, values.device)
    last.arrays, last.stamps = arrays, None if None in stamps else stamps
    return last


def _on_meta(arrays: Sequence[Tensor], values: Tensor, shape: Shape) -> Checked:
    if not values.is_meta:
        raise RuntimeError("the layer's pattern is on the meta device; load it with the values")
    pattern = OwnedPattern(arrays[1], arrays[2], _grid(values, shape), COALESCED)
    return Checked(Parts(CSR if values.dim() == 1 else BSR, shape, pattern, values), values.device)


def _grid(values: Tensor, shape: Shape) -> Shape:
    height, width = values.shape[1:] or (1, 1)
    return shape[0] // height, shape[1] // width


def _require_sizes(pointers: Tensor, indices: Tensor, values: Tensor, shape: Shape) -> None:
    """Raise unless there is a value for each index, and a pointer for each row of blocks."""
    block = values.shape[1:]
    is_tiled = len(block) == 2 and 0 not in block and not shape[0] % block[0] + shape[1] % block[1]
    require_values(values, (*indices.shape, *(block if is_tiled else ())), values.device)
    if pointers.shape != (_grid(values, shape)[0] + 1,):
        raise RuntimeError(
            f"crow_indices of shape {tuple(pointers.shape)} does not go with values of shape "
            f"{tuple(values.shape)} in a layer of shape {shape}"
        )


def _checked_copies(pointers: Tensor, indices: Tensor, grid: Shape) -> tuple[Tensor, Tensor]:
    """Copy a pattern, and raise unless it is canonical. A GPU asserts that, and does not wait."""
    pointers, indices = packed_copy(pointers), packed_copy(indices)
    with _blaming_the_buffers():
        if not (indices.is_meta or calls.is_canonical(Pattern(pointers, indices, grid, FLAGGED))):
            raise RuntimeError(_UNSORTED)
    return pointers, indices


def _for_each_sample(info: Any, dims: Any, pointers: Tensor, indices: Tensor, grid: Shape) -> Any:
    """Serve `_checked_copies` under `vmap`, for the stacked buffers of several layers."""
    arrays = (
        [x] * info.batch_size if dim is None else x.unbind(dim)
        for x, dim in zip((pointers, indices), dims, strict=False)
    )
    copies = [_CHECKED_COPIES(*pair, grid) for pair in zip(*arrays, strict=True)]
    return tuple(map(torch.stack, zip(*copies, strict=True))), (0, 0)


_NAME = "sparsefix::_checked_copies"
LIBRARY.define(
    "_checked_copies(Tensor pointers, Tensor indices, SymInt[] grid) -> (Tensor, Tensor)",
    torch.Tag.pt2_compliant_tag,
)
LIBRARY.register("_checked_copies", "CompositeExplicitAutograd", _checked_copies)
_CHECKED_COPIES = overload(_NAME)
torch.library.register_fake(_NAME, lambda *args: tuple(map(packed_copy, args[:2])))
torch.library.register_vmap(_NAME, _for_each_sample)


class TracedWeight(Prepared):
    """Builds a layer's weight inside a graph, from buffers that stay inputs of that graph.

    It is a class because `torch.compile` puts the call of such a class in its graph as it is.
    """

    @hide_from_compiler
    def __new__(cls, pointers: Tensor, indices: Tensor, values: Tensor, shape: Shape) -> Any:
        _require_sizes(pointers, indices, values, shape)
        grid = _grid(values, shape)
        device = values.device
        pointers, indices = _CHECKED_COPIES(pointers.to(device), indices.to(device), grid)
        return holding(OwnedPattern(pointers, indices, grid, COALESCED), tuple(shape), values)
