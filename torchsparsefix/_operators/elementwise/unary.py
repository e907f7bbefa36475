"""Functions of one tensor. Those that keep zero at zero keep its pattern."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.destinations import Destination
from ..._dispatch.promotion import Array
from ..._dispatch.record import declare
from ..._layouts.parts import COO, Parts
from ..._layouts.sampling import sample_dense, sample_sparse, spread
from ..._primitives import calls
from ..._stock import formulas
from .pointwise import OnValues, for_result, map_in_place, pointwise, summed, zeros_error

_ATEN = torch.ops.aten


def _on_entries(function: OnValues) -> Callable[..., Array]:
    """Make the operator for a function that keeps zero at zero.

    As in stock, a compressed result has its operand's entries, even the duplicates.
    """

    def apply(input: Parts, *args: Any, **options: Any) -> Parts:
        parts = summed(input := for_result(input))
        values = function(parts.values, *args, **options)
        if parts.layout is COO or parts is input:
            return parts.with_values(values)
        return input.with_values(spread(values, *calls.sort(input.pattern)[1:]))

    return apply


def _anywhere(name: str, function: OnValues, *, masks: bool = False) -> Callable[..., Array]:
    """Make the operator for a function that may move zeros, or take further tensors."""

    def apply(input: Array, *args: Any, **options: Any) -> Array:
        if not options:
            return pointwise(name, function, input, *args, masks=masks)

        def call(*given: Any) -> Tensor:
            by_name = dict(zip(options, given[1 + len(args) :], strict=True))
            return function(*given[: 1 + len(args)], **by_name)

        return pointwise(name, call, input, *args, *options.values(), masks=masks)

    return apply


def _in_values(name: str, function: OnValues, may_move: bool) -> Callable[..., bool]:
    """Make the in-place form. It writes into the values, so ``.data.clamp_()`` works."""
    function_: Any = getattr(_ATEN, f"{name}_", None)

    def into(out: Destination, a: Parts, *args: Any, **options: Any) -> bool:
        is_in_place = function_ and isinstance(a, Parts) and out.is_(a)
        if not is_in_place or any(isinstance(x, Array) for x in args):
            return False
        if may_move and function(torch.zeros(1, dtype=a.dtype, device="cpu"), *args, **options):
            raise zeros_error(name)
        # `abs` has ``out=`` for complex numbers, but no in-place form.
        if (name == "abs" and a.dtype.is_complex) or not out.holds(a):
            return False
        map_in_place(a, lambda values: function_(values, *args, **options))
        return True

    return into


def _mapped_gradient(kernel: OnValues) -> Callable[..., Parts]:
    """Make a derivative's kernel that pairs entries by index, where stock's pairs by position."""

    def apply(grad: Parts | Tensor, *args: Any, **options: Any) -> Parts:
        slot, saved = next((i, x) for i, x in enumerate(args) if isinstance(x, Array))
        if isinstance(saved, Parts):
            parts = summed(saved)
            sample: Any = sample_sparse if isinstance(grad, Parts) else sample_dense
            grads, values = sample(grad, parts), parts.values
        else:  # a dense tensor's activation, with a sparse gradient
            assert isinstance(grad, Parts)
            parts, grads, values = grad, grad.values, sample_dense(saved, grad)
        return parts.with_values(kernel(grads, *args[:slot], values, *args[slot + 1 :], **options))

    return apply


def unary(
    name: str,
    overloads: Sequence[str] = ("",),
    *,
    may_move: bool = False,
    backward: str | None = None,
    is_in_stock: bool = False,
    aliases: Sequence[str] = (),
    **fields: Any,
) -> None:
    """Declare ATen's function `name`, with its in-place form and its names for the mode.

    `may_move` says that it need not keep zero at zero, and `is_in_stock` that stock has it for
    every layout. `backward` names the ATen kernel of its derivative formula.
    """
    function = getattr(torch, name, None) or getattr(_ATEN, name)
    has_out = is_in_stock and "out" in getattr(_ATEN, name).overloads() and name != "relu"
    defaults: dict[str, Any] = {
        "aten": [name + x for x in overloads],
        "in_place": [f"{name}_{x}" for x in overloads if hasattr(_ATEN, f"{name}_")],
        "out": [f"{name}.out"] * has_out,
        "mode": [name, *aliases],
        "into": _in_values(name, function, may_move),
        "gradient": {backward: _mapped_gradient(getattr(_ATEN, backward))} if backward else {},
        "family": "unary" * is_in_stock,
        "title": f"`{name}`",
    }
    defaults["function"] = _anywhere(name, function) if may_move else _on_entries(function)
    if name in formulas.MASKING:
        defaults["in_formulas"] = {formulas.MASKING[name]: _anywhere(name, function, masks=True)}
    declare(name, **defaults | fields)


def _power(input: Array, exponent: Any, *, masks: bool = False) -> Array:
    """Raise to a power. As in stock, a negative one of COO takes the stored entries alone."""
    is_negative = isinstance(exponent, int | float) and exponent < 0
    if is_negative and isinstance(input, Parts) and input.layout is COO:
        return _on_entries(torch.pow)(input, exponent)
    return pointwise("pow", torch.pow, input, exponent, masks=masks)


for _name in ("asin", "asinh", "atan", "atanh"):
    unary(_name, is_in_stock=True, aliases=[f"arc{_name[1:]}"])
for _name in ("expm1", "log1p", "sgn", "sin", "sinh", "sqrt", "tan", "deg2rad", "rad2deg"):
    unary(_name, is_in_stock=True)
for _name in ("isinf", "isnan"):
    unary(_name, is_in_stock=True, out=[])
for _name in ("ceil", "erf", "erfinv", "floor", "frac", "sign", "trunc"):
    unary(_name, is_in_stock=True)
for _name in ("signbit", "isposinf", "isneginf"):
    unary(_name, is_in_stock=True)
unary("abs", is_in_stock=True, aliases=["absolute", "__abs__"])
unary("tanh", is_in_stock=True, backward="tanh_backward")
unary("relu", is_in_stock=True, backward="threshold_backward")
unary("round", ("", ".decimals"), out=["round.out"])
unary("nan_to_num", out=["nan_to_num.out"])
unary("angle", out=["angle.out"])

# Stock gets these linear ones right, or builds them from others.
unary(
    "neg",
    (),
    aliases=["negative", "__neg__"],
    function=lambda input: input.with_values(input.values.neg().contiguous()),
    out=["neg.out"],
)
for _name in ("square", "selu", "celu", "relu6"):
    unary(_name, ())

for _name in ("leaky_relu", "gelu", "silu", "elu", "mish", "hardswish", "softshrink", "hardshrink"):
    unary(_name, backward=f"{_name}_backward")
unary("hardtanh", may_move=True, backward="hardtanh_backward")
unary("clamp", ("", ".Tensor"), may_move=True, aliases=["clip"])
unary("clamp_min", ("", ".Tensor"), may_move=True)
unary("clamp_max", ("", ".Tensor"), may_move=True)

declare(
    "pow",
    _power,
    aten=["pow.Tensor_Scalar", "pow.Tensor_Tensor"],
    in_place=["pow_.Scalar", "pow_.Tensor"],
    mode=["pow", "__pow__"],
    into=_in_values("pow", torch.pow, True),
    in_formulas={formulas.MASKING["pow"]: functools.partial(_power, masks=True)},
    title="`pow`, `**`",
)

# These move zeros, so they serve vectors alone and never work in place.
for _name in ("exp", "log", "log2", "log10", "cos", "cosh", "sigmoid", "rsqrt", "reciprocal"):
    unary(_name, may_move=True, in_place=[], title=f"`{_name}` of a vector")
unary("logical_not", may_move=True, in_place=[], title="`logical_not` of a vector")
unary("bitwise_not", may_move=True, in_place=[], aliases=["__invert__"], title="`~` of a vector")
