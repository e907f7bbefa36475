"""The primitives under `torch.func`, which needs tangents and batches beside the gradients.

Each primitive here gives one tensor, and is linear in each of its values but for `_spmm_extreme`.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from .._primitives.backends import KERNELS
from .._primitives.calls import RECORDERS, TRANSFORMED
from .._primitives.pattern import Pattern
from .._torch.library import parameters
from .._torch.state import is_transforming, without_autograd
from .formulas import FORMULAS
from .saving import lasting

Arguments = dict[str, Any]

# By primitive: the argument whose trailing dimensions are the result's, and can take in a batch.
_WIDENED = {
    "_gather": "values",
    "_segment_sum": "values",
    "_to_dense": "values",
    "_spmm": "dense",
    "_spmm_extreme": "dense",
    "_sddmm": None,
}
_PARAMETERS = {name: [x.name for x in parameters(f"sparsefix::{name}")] for name in _WIDENED}


def _call(name: str, given: Arguments) -> Tensor:
    """Run a primitive at the next level down, which may be ordinary autograd."""
    if is_transforming():
        return TRANSFORMED[name](*given.values())  # type: ignore[no-any-return]
    return RECORDERS[name](KERNELS[name], *given.values())  # type: ignore[no-any-return]


def _gradients(name: str, given: Arguments, grad: Tensor, wanted: set[str]) -> Any:
    known = given | {"grad": grad, "wanted": wanted}
    if "values" in given:
        known["values_shape"] = given["values"].shape
    if "indices" in given:
        facts = lasting(given["facts"], given["indices"])
        known["pattern"] = Pattern(given["pointers"], given["indices"], given["shape"], facts)
    found: Arguments = {}
    for arguments, function, _ in FORMULAS[name]:
        if wanted.intersection(arguments):
            result = function(*[known[x] for x in inspect.signature(function).parameters])
            found.update(zip(arguments, result if len(arguments) > 1 else (result,), strict=True))
    return tuple(map(found.get, given))


def _winners_term(given: Arguments, changed: Arguments) -> Tensor:
    """Multiply the changed factors, at the entries that win among the given ones."""
    detached = {name: given[name].detach() for name in ("values", "dense")}
    entry = _call("_spmm_extreme", given | detached | {"positions": True})
    if not given["indices"].numel():
        return torch.zeros_like(entry, dtype=given["dense"].dtype)
    terms = changed["values"][entry] * changed["dense"].gather(0, given["indices"].long()[entry])
    return terms.masked_fill(entry < 0, 0)


def _tangent(name: str, given: Arguments, tangents: Arguments) -> Tensor:
    term: Any = _winners_term if name == "_spmm_extreme" else lambda _, x: _call(name, x)
    terms = [term(given, given | {x: t}) for x, t in tangents.items() if isinstance(t, Tensor)]
    return functools.reduce(torch.add, terms)


def _batched(name: str, given: Arguments, dims: dict[str, int], size: int) -> tuple[Tensor, int]:
    """Return the result and its batch dimension, in one call if the batch can join the width."""
    widened = _WIDENED[name]
    if widened is None or dims.keys() != {widened}:
        items = ({x: given[x].select(dim, i) for x, dim in dims.items()} for i in range(size))
        return torch.stack([_call(name, given | item) for item in items]), 0
    wide = given[widened].movedim(dims[widened], -1)
    if widened == "values":
        out = _call(name, given | {widened: wide})
    else:
        out = _call(name, given | {widened: wide.flatten(1)}).unflatten(1, wide.shape[1:])
    return out, out.dim() - 1


def _named(name: str, args: Any) -> Arguments:
    return dict(zip(_PARAMETERS[name], args, strict=True))


def _restored(ctx: Any) -> tuple[str, Arguments]:
    """Return the primitive's name and its arguments."""
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    name, *args = (constant if x is None else x for x, constant in pairs)
    return name, _named(name, args)


class SparsefixTransformed(torch.autograd.Function):
    """Runs the primitive that its first argument names.

    `torch.func` needs `setup_context`, which would double the cost of the usual node.
    """

    @staticmethod
    def forward(name: str, *args: Any) -> Any:
        with without_autograd():
            return KERNELS[name](*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors = [x if isinstance(x, Tensor) else None for x in inputs]
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.constants)
        name, given = _restored(ctx)
        wanted = {x for x, is_wanted in _named(name, ctx.needs_input_grad[1:]).items() if is_wanted}
        return None, *_gradients(name, given, grad, wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        name, given = _restored(ctx)
        return _tangent(name, given, _named(name, tangents[1:]))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], name: str, *args: Any) -> Any:
        dims = {x: dim for x, dim in _named(name, in_dims[1:]).items() if isinstance(dim, int)}
        return _batched(name, _named(name, args), dims, info.batch_size)


def _refuse(*args: Any) -> Any:
    raise NotImplementedError("torch.func cannot transform a call that makes a new sparse pattern")


def register() -> None:
    """Make `calls` use these nodes under `torch.func`."""
    for name in FORMULAS:
        node = functools.partial(SparsefixTransformed.apply, name)
        TRANSFORMED[name] = node if name in _WIDENED else _refuse
