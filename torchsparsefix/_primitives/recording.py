"""Puts a differentiable primitive into the autograd graph.

`torch.library.register_autograd` does the same, but costs several times a small kernel's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .schemas import LIBRARY

Arguments = Sequence[Any]
Gradients = dict[int, Tensor]
Formula = Callable[[Arguments, Arguments, Sequence[bool], Tensor], Gradients]

# By primitive. `gradients.py` fills it with formulas, which call the primitives in their turn.
FORMULAS: dict[str, Formula] = {}

_VALUE_ARGUMENTS = ("values", "a_values", "b_values", "dense", "x", "y")
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_below_autograd = torch._C._AutoDispatchBelowAutograd


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd records what is done with `tensor`. Inside a backend kernel it does not."""
    return tensor.requires_grad and torch.is_grad_enabled() and not _is_excluded(_AUTOGRAD)


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """As `save_for_backward`. A sparse tensor may be built on arrays from inference mode."""
    ctx.save_for_backward(
        *[x.clone() if x is not None and x.is_inference() else x for x in tensors]
    )
    ctx.set_materialize_grads(False)


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_dense()


def with_dense_gradient(result: Any) -> Any:
    """A dense result may be handed a sparse gradient, as by an embedding lookup in it.

    A primitive sees to that itself; the dense calls that may follow one do not.
    """
    if not isinstance(result, Tensor) or result.layout is not torch.strided:
        return result
    node = result.grad_fn
    if node is None or type(node).__name__.startswith("Sparsefix"):
        return result
    return _DenseGradient.apply(result)


def differentiable(name: str) -> Callable[..., Any]:
    """Registers the primitive's autograd kernel, and returns the quickest way to call it."""
    primitive = getattr(torch.ops.sparsefix, name).default
    arguments = primitive._schema.arguments
    value_slots = [i for i, x in enumerate(arguments) if x.name in _VALUE_ARGUMENTS]
    tensor_slots = [i for i, x in enumerate(arguments) if "Tensor" in str(x.type)]

    def forward(ctx: Any, *args: Any) -> Any:
        with _below_autograd():
            output = primitive._op(*args)
        # Of the results only a returned pattern is kept, so the values may be changed in place.
        pattern = output[1:] if isinstance(output, tuple) else ()
        save(ctx, *[args[slot] for slot in tensor_slots], *pattern)
        ctx.constants = constants = list(args)
        for slot in tensor_slots:
            constants[slot] = None
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        args, saved = list(ctx.constants), ctx.saved_tensors
        for slot, tensor in zip(tensor_slots, saved, strict=False):
            args[slot] = tensor
        pattern = saved[len(tensor_slots) :]
        grad = grads[0]
        if grad is not None and grad.layout is not torch.strided:
            grad = grad.to_dense()
        found = {} if grad is None else FORMULAS[name](args, pattern, ctx.needs_input_grad, grad)
        return tuple(map(found.get, range(len(args))))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Sparsefix{name}", (torch.autograd.Function,), methods)

    def record(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            return function.apply(*args)  # which refuses a tangent, rather than lose it
        if torch.is_grad_enabled():
            for slot in value_slots:
                if args[slot].requires_grad:
                    return function.apply(*args)
        with _below_autograd():
            return primitive._op(*args)

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
            return primitive(*args)
        return primitive._op(*args) if _is_excluded(_AUTOGRAD) else record(*args)

    LIBRARY.impl(name, record, "Autograd")
    return call
