"""Where each of PyTorch's Python calls goes when an argument is a prepared matrix.

In order of choice: to a function here, to an operator's record, to the same call on an ordinary
sparse copy, or, if it computes no tensor, to PyTorch itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from .._autograd.dense import with_dense_gradient
from .._autograd.products import planned_product
from .._autograd.tensors import unwrap, wrap
from .._dispatch.arguments import Arguments, Options, tensors_in
from .._dispatch.gate import Entry, Gate
from .._dispatch.mode import operator_of, sparse_mode
from .._dispatch.record import OPERATORS
from .._layouts.parts import Parts, Unsupported
from .._operators.products.sparse_dense import tiled_linear
from .._operators.reductions.segments import reduced_dims
from .._torch.autograd import saved_hooks
from .._torch.state import is_autocasting, is_in_forward_mode, is_symbolic, is_tracing, is_tracked
from .._torch.subclass import map_instances, without_torch_function
from .._torch.tracing import aten_name, may_break_graph, returns_tensors
from . import writes
from .matrix import (
    Prepared,
    flipped,
    is_aligned,
    is_dense,
    moved,
    outline,
    parts_of,
    prepared,
    shell,
    unprepared,
)

Route = Callable[[Any, Arguments, Options], Any]

_NO_STOCK: Any = None  # stock has no call on a prepared matrix for the gate to fall back on

# Calls that mean the same of a matrix as of its values.
_OF_VALUES = """to type type_as cpu cuda clone detach contiguous pin_memory share_memory_
    bool byte char short int long half bfloat16 float double cfloat cdouble"""
# Their records share an ordinary operand's index arrays with the result.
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


@functools.cache
def _gate(name: str, is_direct: bool = False) -> Gate:
    """Return the gate of an operator, as PyTorch spells it or, with `is_direct`, as `ops` does."""
    operator = OPERATORS[name]
    return Gate(operator, Entry.DIRECT, name, function=operator.direct if is_direct else None)


def direct(name: str, args: Arguments, options: Options) -> Any:
    """Serve a call of `ops` or ``torch.ops.sparsefix``."""
    return _gate(name, True).enter(_NO_STOCK, args, options)


def _itself(func: Any, args: Arguments, options: Options) -> Any:
    return func(*args, **options)


def _converted(func: Any, args: Arguments, options: Options) -> Any:
    """Run a call in the mode, with an ordinary sparse copy of each prepared matrix."""
    args, options = map_instances(Prepared, unprepared, (tuple(args), options))
    with sparse_mode():
        return func(*args, **options)


def _to_layout(func: Any, args: Arguments, options: Options) -> Any:
    """Serve `to_sparse` and its kin, and keep only the stored entries of a dense gradient."""
    result = _converted(func, args, options)
    return wrap(unwrap(result)) if result.requires_grad else result


def on_copies(func: Any, args: Arguments, options: Options) -> Any:
    """Run a call as `_converted` does, and refuse writes to a result that aliases a copy."""
    p = args[0] if args else options.get("input")
    if not isinstance(p, Prepared):
        return _converted(func, args, options)
    copy = unprepared(p)
    args, options = map_instances(Prepared, lambda x: copy if x is p else x, (tuple(args), options))
    result = _converted(func, args, options)
    if result is copy:
        return p
    if writes.shares_values(result, copy):
        writes.protect(result, p)
    return result


def on_values(func: Any, args: Arguments, options: Options) -> Any:
    """Apply a cast, a move or a copy to the values, and keep the pattern."""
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
    return flipped(args[0]) if args else on_copies(func, args, options)


def _like(func: Any, args: Arguments, options: Options) -> Any:
    """Keep the pattern in `zeros_like` and `empty_like`, unless asked for a layout or a leaf."""
    is_other = not args or options.get("layout") is not None or options.get("requires_grad")
    return (on_copies if is_other else on_values)(func, args, options)


def _in_place(functional: Any, func: Any, args: Arguments, options: Options) -> Any:
    """Run an in-place call as the out-of-place `functional`, and write its result."""
    if not args:  # the destination is a keyword, and `kernels` writes to it or refuses
        return func(*args, **options)
    if not isinstance(args[0], Prepared):
        args, options = map_instances(Prepared, unprepared, (tuple(args), options))
        return func(*args, **options)
    writes.require_writable(func.__name__, *args, *options.values())
    return writes.store(func.__name__, args[0], functional and call(functional, args, options))


def _set_data(func: Any, args: Arguments, options: Options) -> Any:
    raise RuntimeError("the data of a prepared matrix cannot be assigned; use copy_()")


def _values(func: Any, args: Arguments, options: Options) -> Any:
    return args[0].values().detach() if func.__name__ == "_values" else args[0].values()


def _sum(func: Any, args: Arguments, options: Options) -> Any:
    """Sum. With `keepdim` that is sparse, as for CSR, unless no sparse tensor can exist here."""
    gate = _gate("sum")
    if (is_symbolic() and not may_break_graph()) and (bound := gate.parameters.bind(args, options)):
        given = dict(zip(("input", "dim", "keepdim"), bound[0], strict=False)) | bound[1]
        if given.pop("keepdim", False):
            p, dim = given.pop("input"), given.get("dim")
            totals, reduced = gate.enter(_NO_STOCK, (p,), given), reduced_dims(dim, 2)
            return totals.reshape([1 if d in reduced else p.shape[d] for d in range(2)])
    return by_record("sum", func, args, options)


def by_record(name: str, func: Any, args: Arguments, options: Options) -> Any:
    """Send a call through the gate of the operator `name`, or to copies if that declines it."""
    gate = _gate(name)
    if bound := gate.parameters.bind(args, options):
        try:
            result = gate.enter(_NO_STOCK, *bound)
        except Unsupported:
            return on_copies(func, args, options)
        if gate.operator.view and args and gate.operator.view(*args, **options):
            if type(result) is type(args[0]) is Prepared:
                parts = parts_of(args[0])
                if is_aligned(outline(result), parts):  # such as ``p[:]``, which can be a true view
                    return prepared(parts)
            writes.protect(result, args[0])
        return result
    return on_copies(func, args, options)


def _by_schema(name: str, func: Any, args: Arguments, options: Options) -> Any:
    return direct(name, args, options)


@functools.cache
def _named_routes() -> dict[Any, Route]:
    routes: dict[Any, Route] = {}
    for names, route in (
        (_OF_VALUES, on_values),
        ("t", transpose),
        ("zeros_like empty_like", _like),
        ("values _values", _values),
        ("sum", _sum),
        ("copy_", writes.copy),
        (writes.FILLS, writes.fill),
    ):
        for owner in (torch, Tensor):
            found = [getattr(owner, name, None) for name in names.split()]
            routes |= dict.fromkeys(filter(callable, found), route)
    # The compiler's spellings of the properties.
    routes |= dict.fromkeys((torch.ops.aten.numpy_T, torch.ops.aten.mT), transpose)
    return routes | {Tensor.data.__set__: _set_data}  # type: ignore[attr-defined]


def _record(func: Any, name: str) -> str | None:
    """Find the operator that `func` spells: by the names of the mode, or else by ATen's."""
    if name.startswith("special_"):  # `torch.special.expm1` is `torch.expm1`
        name = name.removeprefix("special_")
        func = getattr(torch, name, func)
    usable = (x for x in OPERATORS.values() if x.function and not (x.creates or x.mode))
    namesakes = (x.name for x in usable if name in (y.partition(".")[0] for y in x.aten))
    return operator_of(func) or next(namesakes, None)


def _overload_route(overload: Any) -> Route:
    """Route an ATen overload, as an exported graph calls it, past PyTorch's dense gradient."""
    name = aten_name(overload)
    usable = (x for x in OPERATORS.values() if x.function and not (x.creates or x.view))
    record = next((x.name for x in usable if name in x.aten), None)

    def route(func: Any, args: Arguments, options: Options) -> Any:
        if record and not is_symbolic() and any(map(is_tracked, tensors_in(args))):
            return by_record(record, func, args, options)
        return func(*args, **options)

    return route


@functools.lru_cache(maxsize=4096)
def _route(func: Any) -> Route:
    if route := _named_routes().get(func):
        return route
    name = getattr(func, "__name__", "")
    if str(func).startswith("sparsefix."):
        return functools.partial(_by_schema, name.partition(".")[0])
    if name.lstrip("_").partition(".")[0] in _CONVERSIONS.split():
        return _to_layout
    if name in _OF_THE_WRAPPER or "." in name:
        return _overload_route(func) if str(func).startswith("aten.") else _itself
    if name in _AUGMENTED or name == "__setitem__":
        return functools.partial(_in_place, getattr(Tensor, _AUGMENTED.get(name, ""), None))
    if name.endswith("_") and not name.endswith("__") and returns_tensors(name):
        return functools.partial(_in_place, getattr(Tensor, name[:-1], None))
    if record := _record(func, name):
        return functools.partial(by_record, record)
    return on_copies if name in _OPERATORS or returns_tensors(name) else _itself


def can_skip_relay(x: Any, values: Any, bias: Any) -> bool:
    """Return True if no mode, subclass or tracer needs to see a layer's call of `F.linear`."""
    if not (is_dense(x) and is_dense(values) and (bias is None or is_dense(bias))):
        return False
    return not (
        has_torch_function_unary(x) or is_symbolic() or is_tracing() or is_in_forward_mode()
    )


def matmul(p: Prepared, dense: Tensor) -> Any:
    """Compute ``p @ dense``. Repeated products with a vector have a fast path."""
    if not (p._is_flipped or p.requires_grad):
        contents = p._contents
        if (out := planned_product(contents.pattern, contents.values[False], dense)) is not None:
            return out
    return _gate("matmul").enter(_NO_STOCK, (p, dense), {})


def linear(x: Tensor, weight: Parts, bias: Tensor | None) -> Any:
    """Compute `F.linear` with no autograd nodes between the weight and its values.

    Operands that agree on the CPU skip the gate, which costs as much as a small layer's product.
    """
    dtype = weight.values.dtype
    is_alike = x.is_cpu and x.dtype is dtype
    is_alike = is_alike and (bias is None or (bias.is_cpu and bias.dtype is dtype))
    is_usual = is_alike and not is_autocasting() and saved_hooks() is None
    if is_usual and (out := tiled_linear(x, weight, bias)) is not None:
        return out
    with without_torch_function():
        out = _gate("linear").enter(_NO_STOCK, (x, shell(weight), bias), {})
    return out if x.requires_grad else with_dense_gradient(out)  # the gate saw no values


def call(func: Any, args: Arguments, options: Options) -> Any:
    """Serve one of PyTorch's Python calls."""
    if options and (isinstance(options.get("out"), Prepared) or options.get("inplace")):
        raise RuntimeError("a prepared matrix cannot be the destination of out= or inplace=True")
    result = _route(func)(func, args, options)
    return writes.joined(result, args, options) if type(result) is Prepared else result
