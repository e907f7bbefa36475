"""Changes to an existing sparse tensor: `copy_`, `resize_` and assignment to `.data`."""

import functools
from typing import Any

import torch

from ..._dispatch.overrides import OTHERS, Override
from ..._dispatch.promotion import Array
from ..._dispatch.record import (
    AUTOGRAD_KEYS,
    COMPRESSED_KEYS,
    COO_KEYS,
    SPARSE_KEYS,
    Function,
    operator,
)
from ..._layouts.elements import broadcast, broadcast_shapes
from ..._layouts.parts import BLOCKED, CSR, Parts, Unsupported
from ..._layouts.tensors import put_together, take_apart
from ..._stock.shims import has_equal_arrays
from ..._torch.arrays import new_compressed
from ..._torch.library import Stock
from ..._torch.modules import SHALLOW_COPY_TEST, is_compressed
from ..._torch.state import hide_from_compiler
from ..._torch.subclass import Wrapper
from ..indexing.entries import result_of


@operator(
    "copy",
    in_place=["copy_"],
    title="`copy_` and `load_state_dict`, from any sparse tensor",
)
def copy_(out: Array, source: Array, non_blocking: bool = False) -> Parts:
    """Return `source` with the shape, dtype and device of `out`, for the gate to write there."""
    if not isinstance(source, Parts):
        raise NotImplementedError(
            f"a dense tensor cannot be copied into a {out.layout} one; convert it with to_sparse()"
        )
    if out.device.type == "meta" or source.device.type == "meta":
        raise Unsupported
    if broadcast_shapes(source.shape, out.shape) != out.shape:
        raise RuntimeError(
            f"output with shape {list(out.shape)} doesn't match the shape {list(source.shape)}"
        )
    a = result_of(broadcast(source, tuple(out.shape)), [source], source.format).to(out.dtype)
    return a if a.device == out.device else take_apart(put_together(a).to(out.device))


@functools.cache
def _assignment_takes_arrays() -> bool:
    """Return True if ``a.data = b`` gives a compressed tensor the arrays of `b` in this PyTorch."""
    with torch.inference_mode(False):
        pointers, indices = (torch.tensor(x, device="cpu") for x in ([0, 1], [0]))
        a = new_compressed(pointers, indices, torch.ones(1, device="cpu"), (1, 1), CSR)
        a.data = b = a.clone()
        return a.values().is_set_to(b.values())


def _shallow_copy_test(stock: Stock) -> Function:
    """Answer that ``a.data = b`` cannot work where it would leave `a` with its old elements.

    The assignment then raises. A module's cast would make it, so `_stock/shims.py` wraps it.
    """

    @hide_from_compiler
    def test(*args: Any) -> bool:
        a, b = args[-2:]
        if isinstance(b, Wrapper) and not isinstance(a, Wrapper):  # it has no memory to hand over
            return False
        is_both = is_compressed(a) and is_compressed(b)
        if is_both and not (has_equal_arrays(a, b) or _assignment_takes_arrays()):
            return False
        return stock.boxed(stock.keys, a, b)  # type: ignore[no-any-return]

    return test


def _resize(stock: Stock) -> Function:
    """Keep a tensor with blocks from stock's kernel, which leaves one value for each block."""

    @hide_from_compiler
    def resize_(a: torch.Tensor, size: list[int], **options: Any) -> Any:
        if a.layout in BLOCKED and a.shape == tuple(size):
            return a
        if a.layout in BLOCKED and a.values().numel():
            raise RuntimeError(f"a {a.layout} tensor with entries cannot be resized; use F.pad")
        return stock(a, size, **options)

    return resize_


OTHERS += [Override("aten::resize_", key, _resize) for key in COMPRESSED_KEYS]
OTHERS += [
    Override(SHALLOW_COPY_TEST, key, _shallow_copy_test)
    for key in (*AUTOGRAD_KEYS, *SPARSE_KEYS)
    if key not in COO_KEYS
]
