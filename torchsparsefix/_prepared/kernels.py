"""The ATen calls on a prepared matrix that pass by ``__torch_function__``.

Autograd makes them to store and add gradients. So does `torch.func` for a matrix that is an
argument of the transformed function, and then PyTorch's dense formulas differentiate them.
"""

import functools
from typing import Any

import torch

from .._dispatch.arguments import Arguments, Options, tensors_in
from .._dispatch.record import OPERATORS
from .._torch.subclass import map_instances
from .._torch.tracing import aten_name, has_data, is_transformed
from . import functions, writes
from .matrix import Prepared, outline, shell, unprepared, values_at

# The views that stay prepared. Autograd cannot make an ordinary sparse tensor a wrapper's view.
_TRANSPOSES = ("transpose", "permute")


def _alias(func: Any, args: Arguments, options: Options) -> Any:
    return shell(outline(args[0], func(outline(args[0]).values)))


def _blank(func: Any, args: Arguments, options: Options) -> Any:
    """Make room for a leaf's gradient."""
    p, shape = args[:2]
    if tuple(shape) != p.shape:
        return func(outline(p).values, *args[1:], **options)
    return functions.on_values(torch.empty_like, [p], options)


def _add(func: Any, args: Arguments, options: Options) -> Any:
    """Add, on one gradient's pattern if a tracer hides that the other gradient has it too."""
    a, b = args
    if isinstance(a, Prepared) and isinstance(b, Prepared) and (a._is_gradient or b._is_gradient):
        parts = outline(a if a._is_gradient else b)
        if not has_data(parts.pattern.indices):
            values = func(values_at(a, parts), values_at(b, parts), **options)
            total = shell(parts.with_values(values))
            total._is_gradient = True
            return total
    return functions.by_record("add", func, args, options)


def _accumulate(func: Any, args: Arguments, options: Options) -> Any:
    """Add in place, as autograd does into a leaf's gradient."""
    return functions.call(torch.Tensor.add_, args, options)


def _on_copies(func: Any, args: Arguments, options: Options) -> Any:
    name = aten_name(func)
    destinations = args[:1] if name.partition(".")[0].endswith("_") else [options.get("out")]
    if func.is_view or any(isinstance(x, Prepared) for x in tensors_in(destinations)):
        raise NotImplementedError(f"a prepared matrix does not support {func}")
    args, options = map_instances(Prepared, unprepared, (tuple(args), options))
    return func(*args, **options)


@functools.cache
def _routes() -> dict[str, functions.Route]:
    routes: dict[str, functions.Route] = {
        name: functools.partial(functions.by_record, x.name)
        for x in OPERATORS.values()
        if x.function and x.mode and (x.name in _TRANSPOSES or not x.view)
        for name in x.aten
    }
    routes |= dict.fromkeys(("detach", "alias"), _alias)
    routes |= dict.fromkeys(("_to_copy", "clone", "zeros_like", "empty_like"), functions.on_values)
    routes |= dict.fromkeys((*writes.FILLS.split(), "fill_.Scalar", "fill_.Tensor"), writes.fill)
    return routes | {
        "t": functions.transpose,
        "add.Tensor": _add,
        "add_.Tensor": _accumulate,
        "copy_": writes.copy,
        "new_empty_strided": _blank,
    }


def call(func: Any, args: Arguments, options: Options) -> Any:
    """Serve one ATen call."""
    for x in tensors_in(args):
        if isinstance(x, Prepared) and is_transformed(outline(x).values):
            raise NotImplementedError(
                f"{func} cannot take a prepared matrix whose values torch.func transforms"
            )
    result = _routes().get(aten_name(func), _on_copies)(func, args, options)
    return writes.joined(result, args, options) if type(result) is Prepared else result
