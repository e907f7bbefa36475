"""The autograd node that every custom gradient uses, and the rules that it runs.

A new gradient needs no class::

    def _forward(ctx, values, factor):
        save(ctx, factor)
        return values * factor

    def _backward(ctx, grad, factor):
        return (grad * factor,)

    scaled = record(Rule(_forward, _backward), values, factor)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import saved_hooks
from .._torch.state import hide_from_compiler, without_autograd
from .._torch.subclass import without_torch_function
from .saving import shielded


class Rule(NamedTuple):
    """How to compute a result and its gradients. Both functions get the node as `ctx`."""

    # forward(ctx, *arguments) returns a tensor, or a tuple in which only the first has a gradient.
    forward: Callable[..., Any]
    # backward(ctx, grad, *saved tensors) returns the gradients of the leading arguments; the rest
    # get None. It is not called without a gradient, and the gradient of a dense result is dense.
    backward: Callable[..., Sequence[Tensor | None]]
    # Whether `backward` builds a graph of its own. Others skip autograd's layers when they can.
    calls_autograd: bool = False


class Sparsefix(torch.autograd.Function):
    """Runs the rule that is its last argument."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.rule = rule = args[-1]
        ctx.set_materialize_grads(False)
        out = rule.forward(ctx, *args[:-1])
        ctx.is_dense = type(out) is tuple or out.layout is torch.strided
        ctx.saves = bool(ctx.to_save)  # if not, the node can run twice, as PyTorch's own can
        return out

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        found: Sequence[Tensor | None] = ()
        if grad is not None:
            if ctx.is_dense and grad.layout is not torch.strided:
                grad = grad.to_dense()
            # This comes first, since a checkpoint runs the program's code for it.
            saved = ctx.saved_tensors if ctx.saves else ()
            is_recorded = torch.is_grad_enabled() or ctx.rule.calls_autograd
            # As in PyTorch's formulas, no subclass's `__torch_function__` sees these calls.
            with shielded() if is_recorded else without_autograd(), without_torch_function():
                found = ctx.rule.backward(ctx, grad, *saved)
        return *found, *(None,) * (len(ctx.needs_input_grad) - len(found))


def record(rule: Rule, *args: Any) -> Any:
    """Return ``rule.forward(ctx, *args)``, with a node in the autograd graph if it needs one."""
    if saved_hooks() is None:
        return Sparsefix.apply(*args, rule)
    with shielded():
        return Sparsefix.apply(*args, rule)
