"""Puts a differentiable primitive into the autograd graph, saving only what its formulas name.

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
from .._torch.state import hide_from_compiler, is_in_forward_mode, without_autograd
from .formulas import Formula
from .saving import backward_context, lasting, save


class _Plan(NamedTuple):
    """What one set of wanted gradients takes."""

    formulas: list[tuple[Formula, tuple[str, ...]]]  # each with its parameters
    wanted: set[str]
    saved: list[str]  # tensors
    kept: list[str]  # constants and shapes
    patterns: list[str]  # prefixes


class _Primitive(torch.autograd.Function):
    """The base of one class for each primitive, so that a node's name says which it is."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], plan: Any, *args: Any) -> Any:
        with without_autograd():
            output = kernel(*args)
        names, plan = plan
        known = dict(zip(names, args, strict=True))
        if "result_" in plan.patterns:
            _describe_result(known, *output[1:])
        save(ctx, *[known[name] for name in plan.saved])
        ctx.names, ctx.plan = names, plan
        ctx.known = {
            name: known[name] if name in known else known[name.removesuffix("_shape")].shape
            for name in plan.kept
        }
        return output

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        found: dict[str, Tensor | None] = {}
        if grad is not None:
            known = dict(zip(plan.saved, ctx.saved_tensors, strict=True), **ctx.known)
            known["grad"] = grad if grad.layout is torch.strided else grad.to_dense()
            known["wanted"] = plan.wanted
            for x in plan.patterns:
                arrays = known[f"{x}pointers"], known[f"{x}indices"]
                facts = lasting(known[f"{x}facts"], arrays[1])
                known[f"{x}pattern"] = Pattern(*arrays, tuple(known[f"{x}shape"]), facts)
            with backward_context():
                for (arguments, function, _), needs in plan.formulas:
                    result = function(*[known[name] for name in needs])
                    results = result if len(arguments) > 1 else (result,)
                    found.update(zip(arguments, results, strict=True))
        return None, None, *map(found.get, ctx.names)


def _describe_result(known: dict[str, Any], pointers: Tensor, indices: Tensor) -> None:
    """A returned pattern has the first operand's form and rows, and the last one's columns."""
    first, last = ("a_", "b_") if "a_shape" in known else ("", "")
    known["result_pointers"] = None if known[f"{first}pointers"] is None else pointers
    known["result_indices"], known["result_facts"] = indices, COALESCED
    known["result_shape"] = (*known[f"{first}shape"][:1], *known[f"{last}shape"][1:])


def _plan(formulas: list[Formula], wanted: set[str], tensors: set[str]) -> _Plan:
    chosen = [
        (formula, tuple(inspect.signature(formula.function).parameters))
        for formula in formulas
        if wanted.intersection(formula.arguments)
    ]
    needs = sorted({name for _, names in chosen for name in names} - {"grad", "wanted"})
    patterns = [name.removesuffix("pattern") for name in needs if name.endswith("pattern")]
    saved = [name for name in needs if name in tensors]
    kept = [name for name in needs if name not in tensors and not name.endswith("pattern")]
    saved += [prefix + array for prefix in patterns for array in ("pointers", "indices")]
    kept += [prefix + constant for prefix in patterns for constant in ("shape", "facts")]
    return _Plan(chosen, wanted, saved, kept, patterns)


def _recorder(name: str, formulas: list[Formula]) -> Callable[..., Any]:
    schema = parameters(f"sparsefix::{name}")
    names = [parameter.name for parameter in schema]
    tensors = {parameter.name for parameter in schema if parameter.is_tensor}
    defaults = tuple(parameter.default for parameter in schema)
    slots = sorted({names.index(x) for formula in formulas for x in formula.arguments})
    switches = sorted({names.index(x) for formula in formulas for x in formula.when})
    function: Any = type(f"Sparsefix{name}", (_Primitive,), {})

    @functools.cache
    def plan(wanted: tuple[int, ...], settings: tuple[bool, ...]) -> tuple[list[str], _Plan]:
        when = {names[slot]: setting for slot, setting in zip(switches, settings, strict=True)}
        applicable = [formula for formula in formulas if formula.when == when]
        return names, _plan(applicable, {names[slot] for slot in wanted}, tensors)

    def record(kernel: Callable[..., Any], *args: Any) -> Any:
        wanted = tuple([slot for slot in slots if args[slot].requires_grad])
        # In forward mode, `apply` refuses a tangent that would otherwise be lost.
        if (wanted and torch.is_grad_enabled()) or is_in_forward_mode():
            settings = tuple([args[slot] for slot in switches])
            return function.apply(kernel, plan(wanted, settings), *args, *defaults[len(args) :])
        with without_autograd():
            return kernel(*args)

    return record


def register(formulas: dict[str, list[Formula]]) -> None:
    for name, own in formulas.items():
        RECORDERS[name] = _recorder(name, own)
        kernel = functools.partial(RECORDERS[name], quickest(f"sparsefix::{name}"))
        LIBRARY.register(name, "Autograd", kernel)
