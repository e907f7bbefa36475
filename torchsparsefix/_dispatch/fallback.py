"""What happens to a call that has no sparse kernel, ours or stock's.

If one of its dense operands is as large as each sparse one, as in a loss with a sparse target, the
dense form costs no more memory than the call does already, and the call runs on that. Any other
call is refused, with advice in place of the dispatcher's list of backends.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._layouts.elements import broadcast_shapes
from .._layouts.parts import is_sparse
from .._torch.library import Library, Stock, overload
from .._torch.schemas import has_kernel, operators_with, signature
from .._torch.state import hide_from_compiler
from .._torch.subclass import without_torch_function
from .arguments import Arguments, Options, tensors_in
from .record import COMPRESSED_KEYS, SPARSE_KEYS
from .refusals import refusal

# Stock writes these in other calls, some of which are refused since they see no dense operand.
_COMPOSITES = re.compile(r"aten::(\w*(loss|entropy)\w*|convolution_backward)")


def _stored_size(dense: Tensor) -> int:
    """Count the elements that take memory. The gradient of a sum is one element, expanded."""
    sizes = zip(dense.shape, dense.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride or not size)


def _may_densify(name: str, args: Arguments, options: Options) -> bool:
    """Return True if the call means the same on dense copies, and they hide no dense matrix."""
    tensors = tensors_in((*args, *options.values()))
    sizes = [x.numel() for x in tensors if is_sparse(x)]
    dense = [_stored_size(x) for x in tensors if x.layout is torch.strided]
    if not (sizes and dense and name.startswith("aten::")):
        return False
    op = signature(name)
    named = dict(zip(op.parameters, args, strict=False)) | options
    if op.rebinds or any(map(is_sparse, tensors_in(map(named.get, op.aliased)))):
        return False
    if op.is_pointwise:
        shape: tuple[int, ...] = ()
        for x in tensors_in(x for key, x in named.items() if key != "out"):
            shape = broadcast_shapes(shape, x.shape)
        sizes.append(math.prod(shape))
    return max(sizes) <= max(dense)


def _densified(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_densified(x) for x in value]
    return value.to_dense() if is_sparse(value) else value


def _on_dense_copies(name: str, args: Arguments, options: Options) -> Any:
    return overload(name)(*_densified(args), **{k: _densified(x) for k, x in options.items()})


@hide_from_compiler
def _serve(name: str, key: str, /, *args: Any, **options: Any) -> Any:
    with without_torch_function():
        is_dense_call = has_kernel(name, "CUDA" if key.endswith("CUDA") else "CPU")
        if is_dense_call and _may_densify(name, args, options):
            return _on_dense_copies(name, args, options)
        raise refusal(name, key, args, options)


def _before(stock: Stock) -> Callable[..., Any]:
    @hide_from_compiler
    def kernel(*args: Any, **options: Any) -> Any:
        with without_torch_function():
            if _may_densify(stock.name, args, options):
                return _on_dense_copies(stock.name, args, options)
        return stock(*args, **options)

    return kernel


def _base(name: str) -> str:
    return name.partition(".")[0].removesuffix("_")


def kept(name: str, key: str) -> Stock:
    """Keep the kernel for the calls that an override declines: stock's, or else the fallback."""
    stock = Stock(name, key)
    if not stock.exists and key in SPARSE_KEYS:
        stock.boxed = lambda keys, *args, **options: _serve(name, key, *args, **options)
    return stock


def install(overridden: Iterable[str]) -> list[Library]:
    """Register the fallback for all but these operators. Closing the libraries removes it."""
    aten, every = Library("aten"), Library("_")
    taken = {*map(_base, overridden)}
    composites = filter(_COMPOSITES.fullmatch, operators_with("CompositeExplicitAutograd"))
    for name in composites:
        for key in SPARSE_KEYS:
            aten.register(name, key, _before(Stock(name, key)))
    # For compressed layouts these allocate a result, and call an ``out=`` kernel that none has.
    wrappers = operators_with("CompositeExplicitAutogradNonFunctional") & operators_with("CPU")
    for key in COMPRESSED_KEYS:
        served = taken | {*map(_base, operators_with(key))}
        for name in wrappers:
            if _base(name) not in served:
                aten.register(name, key, functools.partial(_serve, name, key))
    for key in SPARSE_KEYS:
        every.register_fallback(key, functools.partial(_for_any_operator, key))
    return [aten, every]


@hide_from_compiler
def _for_any_operator(key: str, op: Any, /, *args: Any, **options: Any) -> Any:
    return _serve(op.name(), key, *args, **options)
