"""Where each of PyTorch's Python calls goes when an argument is a prepared matrix.

In order of choice: to a function here, to an operator's record, to the same call on a plain copy,
or, if it computes no tensor, to PyTorch itself.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import views
from .._dispatch.gate import Arguments, Options
from .._dispatch.mode import operator_of, sparse_mode
from .._dispatch.record import OPERATORS
from .._layouts.parts import Unsupported, is_sparse
from .._torch.state import is_tracked
from .._torch.subclass import map_instances
from .._torch.tracing import returns_tensors
from .create import prepare
from .entry import direct, gate_of
from .matrix import (
    Prepared,
    adopt,
    by_rows,
    flipped,
    is_aligned,
    moved,
    outline,
    parts_of,
    plain,
    prepared,
)
from .short_paths import SHORT_PATHS

Route = Callable[[Any, Arguments, Options], Any]

# Calls that mean the same of a matrix as of its values.
_OF_VALUES = """to type type_as cpu cuda clone detach contiguous pin_memory share_memory_
    bool byte char short int long half bfloat16 float double cfloat cdouble"""
# Their records share a plain operand's index arrays with the result.
_CONVERSIONS = "to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc"
# Calls that ATen knows, but which concern the wrapper.
_OF_THE_WRAPPER = {"requires_grad_", "detach_", "data", "grad"}
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "pow", "and", "or", "xor")
_OPERATORS = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("getitem", "neg", "abs", "invert", "mod", "rmod", "rdiv")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
}
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in (*_ARITHMETIC, "div", "mod")}


def _itself(func: Any, args: Arguments, options: Options) -> Any:
    return func(*args, **options)


def on_plain_copies(func: Any, args: Arguments, options: Options) -> Any:
    args, options = map_instances(Prepared, plain, (tuple(args), options))
    with sparse_mode():
        return func(*args, **options)


def on_values(func: Any, args: Arguments, options: Options) -> Any:
    if not args or not isinstance(args[0], Prepared):
        return func(*args, **options)
    p, *others = args
    parts = parts_of(p)
    values = func(parts.values, *others, **options)
    if not isinstance(values, Tensor):
        return values
    if values is parts.values:
        return p
    return prepared(moved(parts.with_values(values), values.device))


def transpose(func: Any, args: Arguments, options: Options) -> Any:
    return flipped(args[0]) if args else on_plain_copies(func, args, options)


def _like(func: Any, args: Arguments, options: Options) -> Any:
    """`zeros_like` and `empty_like` keep the pattern, unless asked for a layout or a leaf."""
    is_other = not args or options.get("layout") is not None or options.get("requires_grad")
    return (on_plain_copies if is_other else on_values)(func, args, options)


def _require_writable(name: str, *tensors: Any) -> None:
    views.require_writable(_holder(tensors[0]))
    if any(isinstance(x, Tensor) and is_tracked(x) for x in tensors):
        raise RuntimeError(
            f"autograd cannot record {name} into a prepared matrix; use the out-of-place call"
        )


def copy(func: Any, args: Arguments, options: Options) -> Any:
    """`copy_`, by which a buffer is loaded. A prepared destination takes the source's pattern."""
    p, source = args[:2]
    if not isinstance(p, Prepared):
        return p.copy_(source.to_dense() if not is_sparse(p) else plain(source))
    _require_writable("copy_", p, source)
    if source.shape != p.shape:
        raise RuntimeError(f"cannot copy shape {tuple(source.shape)} into {tuple(p.shape)}")
    own, new = outline(p), outline(prepare(source))
    if not is_aligned(own, new):
        new = moved(by_rows(new), own.device)
        if own.format != new.format or not own.pattern.has_arrays_of(new.pattern):
            adopt(p, new.with_values(new.values.to(own.device, own.dtype, copy=True)))
            return p
    own.values.copy_(new.values)
    return p


def in_place(functional: Any, func: Any, args: Arguments, options: Options) -> Any:
    """A write into a prepared matrix, which must keep its pattern."""
    p = args[0]
    if not isinstance(p, Prepared):
        return func(*map_instances(Prepared, plain, tuple(args)), **options)
    _require_writable(func.__name__, *args)
    own = outline(p)
    result = functional and call(functional, args, options)
    if not (isinstance(result, Prepared) and is_aligned(own, outline(result))):
        raise RuntimeError(
            f"{func.__name__} could change the pattern of a prepared matrix, which is fixed; "
            "write to its values(), or use the out-of-place call"
        )
    if not torch.can_cast(result.dtype, own.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to {own.dtype}")
    own.values.copy_(outline(result).values)
    return p


def _zero(func: Any, args: Arguments, options: Options) -> Any:
    _require_writable("zero_", args[0])
    outline(args[0]).values.zero_()
    return args[0]


def _set_data(func: Any, args: Arguments, options: Options) -> Any:
    raise RuntimeError("the data of a prepared matrix cannot be assigned; use copy_()")


def _holder(x: Tensor) -> Tensor:
    """The plain tensor that has the values of `x`."""
    return outline(x).values if isinstance(x, Prepared) else x


def _by_short_path(short: Any, general: Route, func: Any, args: Arguments, options: Options) -> Any:
    result = None if options else short(*args)
    return general(func, args, options) if result is None else result


def by_record(name: str, func: Any, args: Arguments, options: Options) -> Any:
    gate = gate_of(name)
    if bound := gate.bind(args, options):
        with contextlib.suppress(Unsupported):
            result = gate.serve(*bound)
            if gate.operator.view and args and gate.operator.view(*args, **options):
                pieces = result if isinstance(result, list | tuple) else [result]
                views.remember([*map(_holder, pieces)], _holder(args[0]))
            return result
    return on_plain_copies(func, args, options)


def _by_schema(name: str, func: Any, args: Arguments, options: Options) -> Any:
    return direct(name, args, options)


@functools.cache
def _own_routes() -> dict[Any, Route]:
    routes: dict[Any, Route] = {}
    for names, route in (
        (_OF_VALUES, on_values),
        ("t", transpose),
        (_CONVERSIONS, on_plain_copies),
        ("zeros_like empty_like", _like),
        ("copy_", copy),
        ("zero_", _zero),
    ):
        for owner in (torch, Tensor):
            found = [getattr(owner, name, None) for name in names.split()]
            routes |= dict.fromkeys(filter(callable, found), route)
    # The compiler's spellings of the properties.
    routes |= dict.fromkeys((torch.ops.aten.numpy_T, torch.ops.aten.mT), transpose)
    return routes | {Tensor.data.__set__: _set_data}  # type: ignore[attr-defined]


def _record(func: Any, name: str) -> str | None:
    """The operator that `func` spells: by the names of the mode, or else by ATen's."""
    usable = (x for x in OPERATORS.values() if x.function and not (x.creates or x.mode))
    namesakes = (x.name for x in usable if name in (y.partition(".")[0] for y in x.aten))
    return operator_of(func) or next(namesakes, None)


@functools.lru_cache(maxsize=4096)
def _route(func: Any) -> Route:
    if route := _own_routes().get(func):
        return route
    name = getattr(func, "__name__", "")
    if str(func).startswith("sparsefix."):
        return functools.partial(_by_schema, name.partition(".")[0])
    if name in _OF_THE_WRAPPER or "." in name:
        return _itself
    if name in _AUGMENTED or name == "__setitem__":
        return functools.partial(in_place, getattr(Tensor, _AUGMENTED.get(name, ""), None))
    if name.endswith("_") and not name.endswith("__") and returns_tensors(name):
        return functools.partial(in_place, getattr(Tensor, name[:-1], None))
    if record := _record(func, name):
        route, short = functools.partial(by_record, record), SHORT_PATHS.get(record)
        return functools.partial(_by_short_path, short, route) if short else route
    return on_plain_copies if name in _OPERATORS or returns_tensors(name) else _itself


def call(func: Any, args: Arguments, options: Options) -> Any:
    if options and (isinstance(options.get("out"), Prepared) or options.get("inplace")):
        raise RuntimeError("a prepared matrix cannot be the destination of out= or inplace=True")
    return _route(func)(func, args, options)
