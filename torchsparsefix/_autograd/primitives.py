"""The autograd rule of a primitive, which saves only what the wanted formulas name.

`torch.library.register_autograd` does as much, but costs several times a small kernel's time.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._primitives.calls import RECORDERS
from .._primitives.pattern import COALESCED, Pattern
from .._primitives.schemas import LIBRARY
from .._torch.library import parameters, quickest
from .._torch.state import is_in_forward_mode, without_autograd
from .formulas import Formula
from .node import Rule, record
from .saving import lasting, save


class _Plan(NamedTuple):
    """What one set of wanted gradients takes."""

    names: list[str]  # of the primitive's parameters
    formulas: list[tuple[Formula, tuple[str, ...]]]  # each with its parameters
    wanted: set[str]
    saved: list[str]  # tensors
    kept: list[str]  # constants and shapes
    patterns: list[str]  # prefixes


def _forward(ctx: Any, kernel: Callable[..., Any], plan: _Plan, *args: Any) -> Any:
    with without_autograd():
        output = kernel(*args)
    known = dict(zip(plan.names, args, strict=True))
    if "result_" in plan.patterns:
        _describe_result(known, *output[1:])
    save(ctx, *[known[name] for name in plan.saved])
    ctx.plan = plan
    ctx.known = {
        name: known[name] if name in known else known[name.removesuffix("_shape")].shape
        for name in plan.kept
    }
    return output


def _backward(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    plan = ctx.plan
    known = dict(zip(plan.saved, saved, strict=True), **ctx.known)
    known["grad"], known["wanted"] = grad, plan.wanted
    for x in plan.patterns:
        arrays = known[f"{x}pointers"], known[f"{x}indices"]
        facts = lasting(known[f"{x}facts"], arrays[1])
        known[f"{x}pattern"] = Pattern(*arrays, tuple(known[f"{x}shape"]), facts)
    found: dict[str, Tensor | None] = {}
    for (arguments, function, _), needs in plan.formulas:
        result = function(*[known[name] for name in needs])
        found.update(zip(arguments, result if len(arguments) > 1 else (result,), strict=True))
    return None, None, *map(found.get, plan.names)


_PRIMITIVE = Rule(_forward, _backward)


def _describe_result(known: dict[str, Any], pointers: Tensor, indices: Tensor) -> None:
    """Add the result's pattern: the first operand's form and rows, and the last one's columns."""
    first, last = ("a_", "b_") if "a_shape" in known else ("", "")
    known["result_pointers"] = None if known[f"{first}pointers"] is None else pointers
    known["result_indices"], known["result_facts"] = indices, COALESCED
    known["result_shape"] = (*known[f"{first}shape"][:1], *known[f"{last}shape"][1:])


def _plan(names: list[str], formulas: list[Formula], wanted: set[str], tensors: set[str]) -> _Plan:
    chosen = [
        (formula, tuple(inspect.signature(formula.function).parameters))
        for formula in formulas
        if wanted.intersection(formula.arguments)
    ]
    needs = sorted({name for _, needed in chosen for name in needed} - {"grad", "wanted"})
    patterns = [name.removesuffix("pattern") for name in needs if name.endswith("pattern")]
    saved = [name for name in needs if name in tensors]
    kept = [name for name in needs if name not in tensors and not name.endswith("pattern")]
    saved += [prefix + array for prefix in patterns for array in ("pointers", "indices")]
    kept += [prefix + constant for prefix in patterns for constant in ("shape", "facts")]
    return _Plan(names, chosen, wanted, saved, kept, patterns)


def _recorder(name: str, formulas: list[Formula]) -> Callable[..., Any]:
    schema = parameters(f"sparsefix::{name}")
    names = [parameter.name for parameter in schema]
    tensors = {parameter.name for parameter in schema if parameter.is_tensor}
    defaults = tuple(parameter.default for parameter in schema)
    slots = sorted({names.index(x) for formula in formulas for x in formula.arguments})
    switches = sorted({names.index(x) for formula in formulas for x in formula.when})

    @functools.cache
    def plan(wanted: tuple[int, ...], settings: tuple[bool, ...]) -> _Plan:
        when = {names[slot]: setting for slot, setting in zip(switches, settings, strict=True)}
        applicable = [formula for formula in formulas if formula.when == when]
        return _plan(names, applicable, {names[slot] for slot in wanted}, tensors)

    def recorder(kernel: Callable[..., Any], *args: Any) -> Any:
        wanted = tuple([slot for slot in slots if args[slot].requires_grad])
        # In forward mode, the node refuses a tangent that would otherwise be lost.
        if (wanted and torch.is_grad_enabled()) or is_in_forward_mode():
            settings = tuple([args[slot] for slot in switches])
            return record(_PRIMITIVE, kernel, plan(wanted, settings), *args, *defaults[len(args) :])
        with without_autograd():
            return kernel(*args)

    return recorder


def register(formulas: dict[str, list[Formula]], products: dict[str, Callable[..., Any]]) -> None:
    """Make each primitive differentiable: by the product's rule, or else by its formulas."""
    for name in formulas:
        RECORDERS[name] = products.get(name) or _recorder(name, formulas[name])
        kernel = functools.partial(RECORDERS[name], quickest(f"sparsefix::{name}"))
        LIBRARY.register(name, "Autograd", kernel)
